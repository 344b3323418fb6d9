"""What a kernel sees of the plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Self

import numpy as np

from oploom.errors import TensorError
from oploom.ops import Operator
from oploom.runtime.slots import Slot, close_all
from oploom.tensor import Size, Tensor, TensorType


@dataclass(frozen=True, slots=True)
class NodeInfo:
    name: str
    operator: Operator
    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType]
    layer: int | None = None
    batch: object = None

    @property
    def op_type(self) -> str:
        return self.operator.name

    @property
    def attributes(self) -> dict[str, Any]:
        op = self.operator
        names = [each.name for each in fields(op)] if is_dataclass(op) else vars(op)
        return {name: getattr(op, name) for name in names}


@dataclass(frozen=True, slots=True)
class KernelInfo:
    name: str
    type: str
    """The type of the device that runs it."""


@dataclass(frozen=True, slots=True)
class KernelContext:
    """The slots of one kernel. A producer's output and its consumers' input are the same slot.

    `lengths` has a slot for the leading axis of each tensor. `state` is the kernel's own, to keep
    something from one call to the next. An index out of range gives None.
    """

    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    node: NodeInfo | None = None
    kernel: KernelInfo | None = None
    lengths: Mapping[Size, Slot] = field(default_factory=dict)
    state: Slot = field(default_factory=Slot)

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

    def input_value(self, index: int, mutable: bool = False) -> Any:
        """What an input holds. A host tensor comes as an array, read-only unless `mutable`."""
        value = self._value(self.inputs, self.node.inputs if self.node else None, index)
        if isinstance(value, np.ndarray) and not mutable:
            value = value.view()
            value.flags.writeable = False
        return value

    def output_value(self, index: int) -> Any:
        """What an output holds. A host tensor comes as an array to fill."""
        return self._value(self.outputs, self.node.outputs if self.node else None, index)

    def input_string(self, index: int) -> str | None:
        """An input that holds text, as a string, as bytes or as a tensor of chars."""
        value = self.input_value(index)
        if value is None or isinstance(value, str):
            return value
        if isinstance(value, Tensor):
            value = value.copied_to(None).numpy()
        if isinstance(value, np.ndarray):
            value = value.tobytes() if value.itemsize == 1 else None
        try:
            return str(value, "utf-8")
        except (TypeError, UnicodeError):
            where = f" of node {self.node.name!r}" if self.node else ""
            raise TensorError(f"Input {index}{where} does not hold UTF-8 text.") from None

    def type_now(self, described: TensorType) -> TensorType:
        """With the length that a Dim has in this call."""
        if described.dim is None:
            return described
        return described.with_shape(self.lengths[described.dim].value, *described.fixed_shape)

    def close(self) -> None:
        """Run the deleters of its slots, the last one set first."""
        close_all([*self.inputs, *self.outputs, self.state])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _value(self, slots: Sequence[Slot], types: Sequence[TensorType] | None, index: int) -> Any:
        value = slots[index].value if 0 <= index < len(slots) else None
        if not isinstance(value, Tensor):
            return value
        # Views share the slot of their storage, so the shape is the node's.
        tensor = value.described_as(self.type_now(types[index])) if types else value
        return tensor if tensor.device else tensor.numpy()


def leading_size(described: TensorType) -> Size:
    """The key of a tensor in `KernelContext.lengths`."""
    size: Size = described.shape[0] if described.shape else 1
    return size
