"""A contiguous buffer with a shape, a dtype and a layout."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from oploom.errors import TensorError
from oploom.tensor.dtypes import UINT8, Array, DType, as_dtype
from oploom.tensor.types import TensorType

_word_at = ctypes.c_size_t.from_address


class Layout(enum.Enum):
    """What the axes of a tensor mean. Setting a tensor's layout only relabels it."""

    PLAIN = "plain"
    NCHW = "nchw"
    NHWC = "nhwc"


class Tensor:
    """Values in host memory. `numpy.asarray(tensor)` does not copy."""

    __slots__ = ("_array", "layout")

    def __init__(self, array: Array, layout: Layout = Layout.PLAIN) -> None:
        if not array.flags.c_contiguous:
            raise TensorError("Only contiguous data can be shared; use Tensor.copy.")
        self._array = array
        self.layout = layout

    @classmethod
    def share(cls, data: Any, shape: Sequence[int] | None = None, dtype: Any = None) -> Tensor:
        """Alias an array or a buffer, and keep it alive."""
        return cls(_interpret(_as_array(data), shape, dtype))

    @classmethod
    def copy(cls, data: Any, shape: Sequence[int] | None = None, dtype: Any = None) -> Tensor:
        """Own an independent copy of an array or a buffer."""
        return cls(_interpret(_as_array(data).copy(order="C"), shape, dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = self._array.dtype
        return dtype

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    @property
    def data_ptr(self) -> int:
        return address_of(self._array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Tensor({self.type})"


def address_of(array: Array) -> int:
    """Five times as fast as `array.ctypes.data`. NumPy's ABI puts it first after the header."""
    return _word_at(id(array) + object.__basicsize__).value


def _as_array(data: Any) -> Array:
    if isinstance(data, bytes):
        return np.frombuffer(data, UINT8)
    if data is None:
        raise TensorError("A tensor needs data, got None.")
    try:
        return np.asarray(data)
    except (TypeError, ValueError) as error:
        raise TensorError(f"Cannot make a tensor of this {type(data).__name__}: {error}") from None


def _interpret(array: Array, shape: Sequence[int] | None, dtype: Any) -> Array:
    """The bytes of `array` under another shape or dtype."""
    own_dtype = as_dtype(array.dtype)
    if (shape is None and dtype is None) or not array.flags.c_contiguous:
        return array
    element = own_dtype if dtype is None else as_dtype(dtype)
    if shape is None:
        same_width = element.itemsize == own_dtype.itemsize
        shape = array.shape if same_width else (array.nbytes // element.itemsize,)
    wanted = TensorType(tuple(map(int, shape)), element)
    if array.nbytes < wanted.nbytes:
        raise TensorError(f"{wanted} takes {wanted.nbytes} bytes; the buffer has {array.nbytes}.")
    return array.reshape(-1).view(UINT8)[: wanted.nbytes].view(element).reshape(shape)
