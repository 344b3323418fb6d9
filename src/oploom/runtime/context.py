"""What a kernel sees of the plan."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from oploom.ops import Operator
from oploom.runtime.slots import Slot
from oploom.tensor import Array, Size, TensorType


@dataclass(frozen=True, slots=True)
class NodeInfo:
    name: str
    operator: Operator
    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType]

    @property
    def op_type(self) -> str:
        return self.operator.name

    @property
    def attributes(self) -> dict[str, Any]:
        return {each.name: getattr(self.operator, each.name) for each in fields(self.operator)}


@dataclass(frozen=True, slots=True)
class KernelInfo:
    name: str
    type: str
    """The type of the device that runs it."""


@dataclass(frozen=True, slots=True)
class KernelContext:
    """The slots of one kernel. A producer's output and its consumers' input are the same slot.

    `lengths` has a slot for the leading axis of each tensor. An index out of range gives None.
    """

    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    node: NodeInfo | None = None
    kernel: KernelInfo | None = None
    lengths: Mapping[Size, Slot] = field(default_factory=dict)

    @property
    def num_inputs(self) -> int:
        return len(self.inputs)

    @property
    def num_outputs(self) -> int:
        return len(self.outputs)

    def input(self, index: int) -> Slot | None:
        return self.inputs[index] if 0 <= index < len(self.inputs) else None

    def output(self, index: int) -> Slot | None:
        return self.outputs[index] if 0 <= index < len(self.outputs) else None

    def input_string(self, index: int) -> str | None:
        """An input that holds text, as a string, as bytes or as a tensor of chars."""
        slot = self.input(index)
        if slot is None or slot.value is None:
            return None
        value = slot.value
        return value if isinstance(value, str) else np.asarray(value).tobytes().decode()

    def array(self, slot: Slot, described: TensorType) -> Array:
        """The tensor in `slot`, in the shape that it has for this node in this call."""
        shape = described.shape
        if described.dim:
            shape = (self.lengths[described.dim].value, *shape[1:])
        return np.asarray(slot.value).reshape(-1)[: math.prod(shape)].reshape(shape)


def leading_size(described: TensorType) -> Size:
    """The key of a tensor in `KernelContext.lengths`."""
    size: Size = described.shape[0] if described.shape else 1
    return size
