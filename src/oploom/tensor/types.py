"""What is known of a tensor before it has values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from oploom.errors import TensorError
from oploom.tensor.dtypes import DType, as_dtype


@dataclass(frozen=True, slots=True)
class Dim:
    """A leading axis whose length, at most `limit`, is known only when a plan is called."""

    name: str
    limit: int

    def __post_init__(self) -> None:
        if not isinstance(self.limit, Integral) or self.limit < 1:
            raise TensorError(f"The Dim {self} needs a limit of 1 or more, not {self.limit!r}.")
        object.__setattr__(self, "limit", int(self.limit))

    def __repr__(self) -> str:
        return self.name


Size: TypeAlias = int | Dim
# Entries are ints, except that the first may be a Dim.
Shape: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class TensorType:
    """A shape and a dtype. With a `capacity`, it is the corner of a larger block of that shape."""

    shape: Shape
    dtype: DType
    capacity: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, np.dtype):
            object.__setattr__(self, "dtype", as_dtype(self.dtype))
        if type(self.shape) is tuple and all(type(n) is int and n >= 0 for n in self.fixed_shape):
            return
        if isinstance(self.shape, list):
            object.__setattr__(self, "shape", tuple(self.shape))
        if not isinstance(self.shape, tuple) or not all(
            isinstance(size, Integral) and size >= 0 for size in self.fixed_shape
        ):
            raise TensorError(
                f"{self.shape} is not a shape: sizes are integers of 0 or more, "
                "and only the first may vary."
            )
        sizes = (size if isinstance(size, Dim) else int(size) for size in self.shape)
        object.__setattr__(self, "shape", tuple(sizes))

    def __repr__(self) -> str:
        room = f" with room for {list(self.capacity)}" if self.capacity else ""
        return f"{self.dtype}[{', '.join(map(repr, self.shape))}]{room}"

    @property
    def dim(self) -> Dim | None:
        """The leading axis, if its length varies."""
        return self.shape[0] if self.shape and isinstance(self.shape[0], Dim) else None

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """The axes whose length does not vary."""
        return self.shape[1:] if self.dim else self.shape

    @property
    def max_shape(self) -> tuple[int, ...]:
        """The shape of its memory."""
        return self.capacity or ((self.dim.limit, *self.shape[1:]) if self.dim else self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return tuple(math.prod(self.max_shape[axis + 1 :]) for axis in range(len(self.shape)))

    @property
    def is_contiguous(self) -> bool:
        return self.capacity is None or self.capacity[1:] == self.shape[1:]

    @property
    def dense(self) -> TensorType:
        return TensorType(self.shape, self.dtype) if self.capacity else self

    @property
    def nbytes(self) -> int:
        """The most bytes that a tensor of this type takes."""
        return math.prod(self.max_shape) * self.dtype.itemsize

    def with_shape(self, *shape: Size) -> TensorType:
        return TensorType(shape, self.dtype)


def as_types(given: Any) -> list[TensorType]:
    """What a shape function gave: TensorTypes or (shape, dtype) pairs, however nested."""
    if isinstance(given, TensorType):
        return [given]
    if not isinstance(given, list | tuple):
        raise TensorError(f"{given!r} is neither a TensorType nor a pair of a shape and a dtype.")
    if len(given) == 2 and not isinstance(given[1], TensorType | list | tuple):
        return [TensorType(*given)]
    return [each for part in given for each in as_types(part)]
