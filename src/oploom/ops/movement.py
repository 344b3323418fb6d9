"""Operators that move elements of any dtype without computing on them."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oploom.errors import TensorError
from oploom.ops.base import Operator
from oploom.tensor import Array, Shape, TensorType


@dataclass(frozen=True)
class Split(Operator):
    """A copy of start:end along an axis. Both bounds are clamped to the axis; none counts back."""

    start: int
    end: int
    axis: int = -1

    def bounds(self, shape: Shape) -> range:
        return range(shape[self.axis])[max(self.start, 0) : max(self.end, 0)]

    def infer_shape(self, x: TensorType) -> TensorType:
        axis = self.require_axis(x, self.axis)
        return x.with_shape(*_with_size(x.shape, axis, len(self.bounds(x.shape))))

    def run(self, x: Array) -> Array:
        return x.take(np.array(self.bounds(x.shape), np.intp), self.axis)


@dataclass(frozen=True)
class Concat(Operator):
    """Its inputs one after another along an axis."""

    axis: int = -1

    def infer_shape(self, *parts: TensorType) -> TensorType:
        axis = _joining_axis(self, self.axis, parts)
        length = sum(part.shape[axis] for part in parts)
        return parts[0].with_shape(*_with_size(parts[0].shape, axis, length))

    def run(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class CatDirect(Operator):
    """Append b to a along an axis, in the room that `Tensor.reserve` has made."""

    in_place = sees_capacity = True
    axis: int = -1

    def infer_shape(self, a: TensorType, b: TensorType) -> TensorType:
        is_bare = a.max_shape == (0,) and len(b.shape) > 1
        self.require(not is_bare, f"room for {b}. Call reserve on the empty tensor first")
        axis = _joining_axis(self, self.axis, [a, b])
        length, room = a.shape[axis] + b.shape[axis], a.max_shape[axis]
        self.require(
            length <= room,
            f"a capacity of {length} on axis {self.axis} to append {b} to {a}, but it is {room}. "
            "Call reserve on the tensor first",
        )
        shape = _with_size(a.shape, axis, length)
        return TensorType(shape, a.dtype, None if shape == a.max_shape else a.capacity)

    def run(self, a: Array, b: Array) -> Array:
        """The longer tensor, for the plan to write over `a` and its room."""
        return np.concatenate([a, b], self.axis)


@dataclass(frozen=True)
class CopyKVCache(Operator):
    """dst[dst_start + i, offset : offset + T] = src[src_start + i], for each i below `count`."""

    in_place = True
    dst_start: int
    src_start: int
    count: int
    offset: int

    def infer_shape(self, dst: TensorType, src: TensorType) -> TensorType:
        self.require_axes(3, dst=dst, src=src)
        self.require(
            (dst.dtype, dst.shape[2]) == (src.dtype, src.shape[2]),
            f"caches of one dtype and head size, got {dst} and {src}",
        )
        self.require(
            min(self.dst_start, self.src_start, self.count, self.offset) >= 0
            and self.dst_start + self.count <= dst.shape[0]
            and self.src_start + self.count <= src.shape[0]
            and self.offset + src.shape[1] <= dst.shape[1],
            f"a copy within the bounds of {dst} and {src}, got {self}",
        )
        return dst

    def run(self, dst: Array, src: Array) -> Array:
        window = dst[self.dst_start :, self.offset :][: self.count, : src.shape[1]]
        window[...] = src[self.src_start :][: self.count]
        return dst


@dataclass(frozen=True)
class PermuteSelf(Operator):
    """Reorder the axes within the tensor's own memory: new axis i is old axis axes[i]."""

    in_place = True
    axes: Sequence[int]

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "axes", tuple(map(operator.index, self.axes)))
        except TypeError:
            raise TensorError(f"PermuteSelf needs a list of axes, got {self.axes!r}.") from None

    def infer_shape(self, x: TensorType) -> TensorType:
        self.require_fixed(x=x)
        axes = [self.require_axis(x, axis) for axis in self.axes]
        self.require(
            sorted(axes) == list(range(len(x.shape))), f"each axis of {x} once, got {self.axes}"
        )
        return x.with_shape(*(x.shape[axis] for axis in axes))

    def run(self, x: Array) -> Array:
        """The reordered copy, for the plan to write over `x`."""
        return x.transpose(self.axes).copy()


@dataclass(frozen=True)
class Copy(Operator):
    """A contiguous copy."""

    def infer_shape(self, x: TensorType) -> TensorType:
        self.require_fixed(x=x)
        return x

    def run(self, x: Array) -> Array:
        return x.copy()


@dataclass(frozen=True)
class Overwrite(Operator):
    """a = b, for tensors of one type. The compiler adds it to put a changed Copy back."""

    in_place = True

    def run(self, a: Array, b: Array) -> Array:
        return b


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _joining_axis(op: Operator, axis: int, parts: Sequence[TensorType]) -> int:
    first = parts[0]
    at = op.require_axis(first, axis)
    for part in parts:
        op.require_fixed(tensors=part)
        op.require(
            (part.dtype, len(part.shape)) == (first.dtype, len(first.shape))
            and _with_size(part.shape, at, 0) == _with_size(first.shape, at, 0),
            f"tensors of one dtype that differ only along axis {axis}, got {first} and {part}",
        )
    return at
