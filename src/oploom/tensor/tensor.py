"""A buffer with a shape, a dtype and a layout."""

from __future__ import annotations

import ctypes
import enum
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from oploom.errors import DeviceError, TensorError
from oploom.tensor import dlpack
from oploom.tensor.dtypes import BFLOAT16, CHAR, FLOAT32, UINT8, Array, DType, as_dtype
from oploom.tensor.memory import Allocator, DeviceMemory, named_device
from oploom.tensor.types import TensorType

_word_at = ctypes.c_size_t.from_address
_HEADER_BYTES = object.__basicsize__


class Layout(enum.Enum):
    """What the axes of a tensor mean. Setting a tensor's layout only relabels it."""

    PLAIN = "plain"
    NCHW = "nchw"
    NHWC = "nhwc"


class _Filler:
    """A constructor on the class. On a tensor, it replaces that tensor's contents."""

    def __init__(self, make: Any) -> None:
        self._make = make

    def __get__(self, tensor: Tensor | None, owner: type) -> Callable[..., Tensor]:
        def method(data: Any, shape: Sequence[int] | None = None, dtype: Any = None) -> Tensor:
            made: Tensor = self._make(data, shape, dtype)
            return made if tensor is None else tensor.become(made)

        method.__doc__ = self._make.__doc__
        return method


class Tensor:
    """Values on the host or on a device. On the host, `numpy.asarray(tensor)` does not copy.

    One that is `pinned` stays on the host, and so do the operators that use it.
    """

    __slots__ = ("_layout", "_storage", "_type", "pinned")

    def __init__(
        self,
        storage: Array | DeviceMemory | None = None,
        layout: Layout = Layout.PLAIN,
        described: TensorType | None = None,
    ) -> None:
        if storage is None:
            storage = np.empty(0, FLOAT32)
        elif isinstance(storage, np.ndarray) and not storage.flags.c_contiguous:
            raise TensorError("Only contiguous data can be shared; use Tensor.copy.")
        self._storage = storage
        self._type = described  # None for a tensor that is just its array.
        self._layout = layout
        self.pinned = False

    @_Filler
    @staticmethod
    def share(data: Any, shape: Sequence[int] | None = None, dtype: Any = None) -> Tensor:
        """Alias an array, a buffer or anything with DLPack, and keep it alive."""
        return Tensor(_interpret(_values(data, dtype), shape, dtype))

    @_Filler
    @staticmethod
    def copy(data: Any, shape: Sequence[int] | None = None, dtype: Any = None) -> Tensor:
        """Own an independent copy. It never writes into a buffer that was shared before."""
        return Tensor(_interpret(_values(data, dtype).copy(order="C"), shape, dtype))

    @property
    def layout(self) -> Layout:
        return self._layout

    @layout.setter
    def layout(self, layout: Layout) -> None:
        if not isinstance(layout, Layout):
            raise TensorError(f"A layout is one of {', '.join(map(str, Layout))}, not {layout!r}.")
        self._layout = layout

    @property
    def type(self) -> TensorType:
        storage: Any = self._storage
        return self._type or TensorType(storage.shape, storage.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def capacity(self) -> tuple[int, ...]:
        """The shape up to which CatDirect can grow it."""
        return self.type.max_shape

    @property
    def nbytes(self) -> int:
        return self.type.dense.nbytes

    @property
    def memory_bytes(self) -> int:
        """With its reserved room."""
        return self._type.nbytes if self._type else self._storage.nbytes

    @property
    def device(self) -> Allocator | None:
        """The device whose memory holds it, or None for the host."""
        return self._storage.device if isinstance(self._storage, DeviceMemory) else None

    @property
    def data_ptr(self) -> int:
        storage = self._storage
        return storage.address if isinstance(storage, DeviceMemory) else address_of(storage)

    def numpy(self) -> Array:
        """Its values, without a copy."""
        if isinstance(self._storage, DeviceMemory):
            where = self._storage.device.name
            raise DeviceError(f"The tensor is on {where}. Move it with to('cpu') first.")
        if self._type is None:
            return self._storage
        block = self._type.max_shape
        whole = self._storage.reshape(-1)[: math.prod(block)].reshape(block)
        return whole[tuple(map(slice, self._type.shape))] if self._type.capacity else whole

    def reserve(self, capacity: int | Sequence[int], axis: int = -1) -> Self:
        """Grow its room to a shape, or to a length on one axis, keeping its values.

        A tensor with no elements takes the rank of a shape, and is then empty along `axis`.
        """
        shape, room = self.shape, list(self.capacity)
        is_shape = isinstance(capacity, Sequence)
        rank = len(capacity) if isinstance(capacity, Sequence) else len(shape)
        is_axis = isinstance(axis, int | np.integer) and -rank <= axis < rank
        if not is_axis or (rank != len(shape) and 0 not in shape):
            raise TensorError(f"Cannot reserve {capacity} on axis {axis} of {self.type}.")
        wanted = list(_sizes(capacity if is_shape else [capacity]))
        if not is_shape:
            wanted = [wanted[0] if i == axis % rank else 0 for i in range(rank)]
        if rank != len(shape):
            shape, room = tuple(0 if i == axis % rank else n for i, n in enumerate(wanted)), wanted
        grown = tuple(map(max, room, wanted))
        if grown != self.capacity:
            device = self.device
            described = TensorType(shape, self.dtype, None if grown == shape else grown)
            larger = Tensor(np.zeros(grown, self.dtype), described=described)
            larger.numpy()[...] = self.copied_to(None).numpy().reshape(shape)
            self.become(larger.copied_to(device) if device else larger)
        return self

    def to(self, device: Any) -> Self:
        """Move it, with its reserved room, to a device or its name. The old storage is let go."""
        allocator: Allocator = named_device(device)
        home = None if allocator.has_host_memory else allocator
        if home and self.pinned:
            raise DeviceError(f"The tensor is pinned to the host, so it cannot go to {home.name}.")
        return self if home is self.device else self.become(self.copied_to(home))

    def copied_to(self, home: Allocator | None) -> Tensor:
        """A copy in the memory of a device, or of the host."""
        copy = Tensor.empty(self.type, home)
        copy.fill_from(self)
        copy._layout = self._layout
        return copy

    @staticmethod
    def empty(described: TensorType, home: Allocator | None = None) -> Tensor:
        if home:
            return Tensor(DeviceMemory(home, described.nbytes), described=described)
        storage = np.empty(described.max_shape, described.dtype)
        return Tensor(storage, described=described if described.capacity else None)

    def fill_from(self, source: Tensor) -> None:
        """Copy the memory of a tensor of the same type, wherever the two are."""
        mine, theirs = self._storage, source._storage
        if self.device and self.device is source.device:
            return self.device.copy_within(self.data_ptr, source.data_ptr, self.type.nbytes)
        if isinstance(theirs, DeviceMemory):
            on_host = Tensor.empty(self.type) if self.device else self
            theirs.device.copy_to_host(on_host.host_bytes(), theirs.address)
            source = on_host
        if isinstance(mine, DeviceMemory):
            mine.device.copy_from_host(mine.address, source.host_bytes())
        elif source is not self:
            self.host_bytes()[:] = source.host_bytes()

    def described_as(self, described: TensorType) -> Tensor:
        """The start of its memory as another tensor of the same dtype."""
        return Tensor(self._storage, self._layout, described)

    def carve(self, offset: int, described: TensorType) -> Tensor:
        """A part of its memory, `offset` bytes in, as the largest tensor of a type."""
        whole, storage = described.with_shape(*described.max_shape), self._storage
        if isinstance(storage, DeviceMemory):
            return Tensor(
                DeviceMemory(storage.device, whole.nbytes, storage, offset), described=whole
            )
        return Tensor(_interpret(self.host_bytes()[offset:], whole.shape, whole.dtype))

    def become(self, other: Tensor) -> Self:
        """Take over another's storage and type."""
        self._storage, self._type = other._storage, other._type
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self.device or self.dtype == BFLOAT16:
            raise AttributeError("The array interface has neither devices nor bfloat16.")
        # A buffer rather than an address, so that arrays outlive a move or a `reserve`.
        return self.numpy().__array_interface__ | {"data": self.host_bytes().data}

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.export_array(self.numpy(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def __repr__(self) -> str:
        return f"Tensor({self.type}{f' on {self.device.name}' if self.device else ''})"

    def host_bytes(self) -> Array:
        """Its memory, reserved room included."""
        assert isinstance(self._storage, np.ndarray)
        return self._storage.reshape(-1).view(UINT8)[: self.type.nbytes]


def address_of(array: Array) -> int:
    """Much faster than `array.ctypes.data`. NumPy's ABI puts the address first after the header."""
    return _word_at(id(array) + _HEADER_BYTES).value


def as_array(data: Any) -> Array:
    """The values of an array, a host tensor, a buffer or nested lists, shared where possible."""
    if isinstance(data, bytes):
        return np.frombuffer(data, UINT8)
    if isinstance(data, str):
        return np.frombuffer(data.encode(), CHAR)
    if data is None:
        raise TensorError("A tensor needs data, got None.")
    if hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray | Tensor):
        # PyTorch will not export a tensor that it is recording gradients for.
        return dlpack.import_array(data.detach() if hasattr(data, "detach") else data)
    try:
        return np.asarray(data)
    except (TypeError, ValueError) as error:
        raise TensorError(f"Cannot make a tensor of this {type(data).__name__}: {error}") from None


def _values(data: Any, dtype: Any) -> Array:
    """Python's numbers have no bytes to relabel, so they are converted to the dtype."""
    if dtype is None or not isinstance(data, list | tuple | int | float):
        return as_array(data)
    element = as_dtype(dtype)
    try:
        return np.array(data, element)
    except (TypeError, ValueError, OverflowError) as error:
        raise TensorError(f"Cannot make {element} of this {type(data).__name__}: {error}") from None


def _sizes(shape: Any) -> tuple[int, ...]:
    try:
        return TensorType(tuple(map(operator.index, shape)), UINT8).shape
    except TypeError:
        raise TensorError(f"{shape!r} is not a shape.") from None


def _interpret(array: Array, shape: Sequence[int] | None, dtype: Any) -> Array:
    """The bytes of `array` under another shape or dtype."""
    own_dtype = as_dtype(array.dtype)
    if (shape is None and dtype is None) or not array.flags.c_contiguous:
        return array
    element = own_dtype if dtype is None else as_dtype(dtype)
    # Bytes and unsigned words are how raw data is held; anything else has values of its own.
    if element != own_dtype and not any(
        x.itemsize == 1 or x.kind == "u" for x in (element, own_dtype)
    ):
        raise TensorError(
            f"A dtype only relabels bytes, which would garble {own_dtype} as {element}. "
            "Convert the data with astype first."
        )
    if shape is None:
        if array.nbytes % element.itemsize:
            raise TensorError(f"{array.nbytes} bytes are not a whole number of {element}.")
        same_width = element.itemsize == own_dtype.itemsize
        shape = array.shape if same_width else (array.nbytes // element.itemsize,)
    wanted = TensorType(_sizes(shape), element)
    if array.nbytes < wanted.nbytes:
        raise TensorError(f"{wanted} takes {wanted.nbytes} bytes; the buffer has {array.nbytes}.")
    return array.reshape(-1).view(UINT8)[: wanted.nbytes].view(element).reshape(wanted.shape)
