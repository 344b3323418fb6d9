"""Operators that move elements: each is a copy between two strided windows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from oploom import ops
from oploom.devices.cpu.kernels.copying import Axis, plan_copy
from oploom.devices.cpu.lowering.base import Lowering, Settings, one_kernel, with_numbers
from oploom.graph import Node, Value
from oploom.tensor import Dim, Shape


@dataclass(frozen=True)
class _Window:
    value: Value
    strides: Sequence[int]
    start: int


def _at(value: Value, corner: dict[int, int] | None = None) -> _Window:
    """From the given index on each named axis."""
    strides = value.type.strides
    return _Window(value, strides, sum(strides[axis] * i for axis, i in (corner or {}).items()))


def _copy(node: Node, shape: Shape, source: _Window, target: _Window, keeps: bool = False) -> Node:
    """With `keeps`, what the target already holds counts, so it is an input too."""
    varies = bool(shape) and isinstance(shape[0], Dim)
    sizes = [0, *shape[1:]] if varies else shape
    axes = [Axis(*each) for each in zip(sizes, source.strides, target.strides, strict=True)]
    kernel, numbers = plan_copy(axes, varies)
    numbers |= {"source_start": source.start, "target_start": target.start}
    inputs = [target.value, source.value] if keeps else [source.value]
    return with_numbers(replace(node, inputs=inputs, outputs=[target.value]), kernel, numbers)


def split(op: Any, node: Node) -> Node:
    [x], [out] = node.inputs, node.outputs
    return _copy(node, out.type.shape, _at(x, {op.axis: op.bounds(x.type.shape).start}), _at(out))


def _whole(op: Any, node: Node) -> Node:
    source, out = node.inputs[-1], node.outputs[0]
    return _copy(node, out.type.shape, _at(source), _at(out), keeps=op.in_place)


def _concat(node: Node, settings: Settings) -> list[Node]:
    assert isinstance(node.op, ops.Concat)
    axis, out, together = node.op.axis, node.outputs[0], replace(node, batch=object())
    copies, start = [], 0
    for part in node.inputs:
        copies.append(_copy(together, part.type.shape, _at(part), _at(out, {axis: start})))
        start += part.type.shape[axis]
    return copies


def _append(op: ops.CatDirect, node: Node) -> Node:
    a, b = node.inputs
    return _copy(node, b.type.shape, _at(b), _at(a, {op.axis: a.type.shape[op.axis]}), keeps=True)


def _copy_cache(node: Node, settings: Settings) -> list[Node]:
    op, (dst, src) = node.op, node.inputs
    assert isinstance(op, ops.CopyKVCache)
    before = _set_aside(node, src) if src.storage is dst.storage else []
    source = _at(before[0].outputs[0].view(src.type.dense) if before else src, {0: op.src_start})
    target = _at(dst, {0: op.dst_start, 1: op.offset})
    return [*before, _copy(node, (op.count, *src.type.shape[1:]), source, target, keeps=True)]


def _permute(node: Node, settings: Settings) -> list[Node]:
    op, [x], [out] = node.op, node.inputs, node.outputs
    assert isinstance(op, ops.PermuteSelf)
    moved = [axis % len(op.axes) for axis in op.axes if x.type.shape[axis] != 1]
    if x.type.is_contiguous and moved == sorted(moved):
        return []
    [before] = _set_aside(node, x)
    strides = [x.type.dense.strides[axis] for axis in op.axes]
    source = _Window(before.outputs[0], strides, 0)
    return [before, _copy(node, out.type.shape, source, _at(out), keeps=True)]


def _set_aside(node: Node, x: Value) -> list[Node]:
    return [_whole(ops.Copy(), Node.infer(node.name, ops.Copy(), [x]))]


_ANY: dict[str, Any] = {
    "can_run": lambda node: node.input_types[0].dtype.itemsize <= 8,
    "takes_strides": lambda node, position: True,
}

TABLE = {
    "CatDirect": one_kernel(_append, **_ANY),
    "Concat": Lowering(lower=_concat, **_ANY),
    "Copy": one_kernel(_whole, **_ANY),
    "CopyKVCache": Lowering(lower=_copy_cache, **_ANY),
    "Overwrite": one_kernel(_whole, **_ANY),
    "PermuteSelf": Lowering(lower=_permute, **_ANY),
    "Split": one_kernel(split, **_ANY),
}
