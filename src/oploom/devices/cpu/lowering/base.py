"""What an entry of the CPU's table is, and helpers that give kernels their operands."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from oploom.devices.cpu.kernel import Kernel, Parametric
from oploom.devices.cpu.targets import Target
from oploom.graph import Node, Value
from oploom.runtime import Implementation
from oploom.tensor import UINT8, Tensor, TensorType


@dataclass(frozen=True, slots=True)
class Settings:
    target: Target
    quant: str


@dataclass(frozen=True, slots=True)
class Lowering(Implementation):
    lower: Callable[[Node, Settings], list[Node]] = field(kw_only=True)


def one_kernel(choose: Callable[[Any, Node], Node | Kernel], **options: Any) -> Lowering:
    """`choose(operator, node)` gives the node to run, or a kernel for the node's own operands."""

    def lower(node: Node, settings: Settings) -> list[Node]:
        chosen = choose(node.op, node)
        return [chosen if isinstance(chosen, Node) else replace(node, op=chosen)]

    return Lowering(lower=lower, **options)


def flat(value: Value) -> Value:
    """With one axis, so that the kernel is not specialised to the others."""
    if value.type.dim:
        return value
    # Kernels take their size from this, so room after the last row must not count.
    shape = value.type.shape if value.type.is_contiguous else value.type.max_shape
    return value.view(value.type.with_shape(math.prod(shape)))


def on_flat(node: Node, kernel: Kernel) -> Node:
    inputs, outputs = ([flat(value) for value in side] for side in (node.inputs, node.outputs))
    return replace(node, op=kernel, inputs=inputs, outputs=outputs)


def with_numbers(node: Node, kernel: Parametric, numbers: Mapping[str, float]) -> Node:
    data = Tensor(np.array(list(numbers.values()), np.float64))
    lowered = on_flat(node, replace(kernel, names=tuple(numbers)))
    return replace(lowered, inputs=[Value(str(numbers), data.type, data=data), *lowered.inputs])


def has_small_masks(masks: Sequence[TensorType]) -> bool:
    return all(mask.dtype.itemsize <= 8 for mask in masks)


def as_mask(value: Value) -> Value:
    """Booleans are bytes in memory."""
    is_boolean = value.type.dtype.kind == "b"
    return value.view(TensorType(value.type.shape, UINT8)) if is_boolean else value
