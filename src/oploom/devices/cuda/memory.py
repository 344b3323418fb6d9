"""A card's allocations, which plans know only by address."""

import bisect
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from oploom.devices.cuda.gpu import Gpu
from oploom.errors import DeviceError, OutOfMemoryError
from oploom.tensor import Array, DType, TensorType

# Two copies of this size take turns, one on its way while the next is filled.
_PIECE_BYTES = 32 << 20
_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def torch_dtype(dtype: DType) -> torch.dtype:
    """Booleans, chars and unsigned words become integers of their size."""
    if dtype.kind in "buS":
        return _BY_SIZE[dtype.itemsize]
    return getattr(torch, dtype.name)


@contextmanager
def explained(gpu: Gpu) -> Iterator[None]:
    """Work on the card, with an error of our own when its memory runs out."""
    try:
        # Whatever the caller's mode was when a tensor was made, this one may change it.
        with gpu.active(), torch.inference_mode():
            yield
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"{gpu.place} is out of memory: {gpu.free_bytes() / 1e9:.2f} of its "
            f"{gpu.total_bytes / 1e9:.2f} GB are free. Lower cache_tokens or context, use "
            'quant="int4", or share the layers with a map such as {"cuda": 3, "cpu": 1}.'
        ) from error


class Memory:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._blocks: dict[int, torch.Tensor] = {}
        self._starts: list[int] = []
        self._lock = threading.RLock()  # The garbage collector may free inside any call.

    def allocate(self, size: int) -> int:
        with explained(self._gpu):
            block = torch.empty(max(size, 1), dtype=torch.uint8, device=self._gpu.place)
        with self._lock:
            self._blocks[block.data_ptr()] = block
            self._starts = sorted(self._blocks)
        return block.data_ptr()

    def free(self, address: int) -> None:
        with self._lock:
            if self._blocks.pop(address, None) is None:
                raise DeviceError(f"{self._gpu.place} has no allocation at {address:#x}.")
            self._starts = sorted(self._blocks)

    def bytes_at(self, address: int, size: int) -> torch.Tensor:
        starts = self._starts
        start = starts[bisect.bisect(starts, address) - 1] if starts else 0
        block = self._blocks.get(start)
        if block is None or not start <= address <= address + size <= start + len(block):
            raise DeviceError(f"{self._gpu.place} has no {size} bytes at {address:#x}.")
        return block[address - start : address - start + size]

    def view(self, address: int, described: TensorType) -> torch.Tensor:
        """The largest tensor of a type, with its strides."""
        dtype = torch_dtype(described.dtype)
        shape = described.shape if described.capacity else described.max_shape
        if not described.nbytes:
            return torch.empty(shape, dtype=dtype, device=self._gpu.place)
        elements = self.bytes_at(address, described.nbytes).view(dtype)
        return elements.as_strided(shape, described.strides)

    def copy_from_host(self, address: int, data: Array) -> None:
        with explained(self._gpu):
            pieces = self.bytes_at(address, data.nbytes).split(_PIECE_BYTES)
            for number, piece in enumerate(pieces):
                staged = self._gpu.pinned(len(piece))
                staged.numpy()[:] = data[number * _PIECE_BYTES :][: len(piece)]
                self._gpu.wait()
                piece.copy_(staged, non_blocking=True)

    def copy_to_host(self, data: Array, address: int) -> None:
        with explained(self._gpu):
            for start in range(0, data.nbytes, _PIECE_BYTES):
                piece = data[start : start + _PIECE_BYTES]
                staged = self._gpu.pinned(len(piece))
                staged.copy_(self.bytes_at(address + start, len(piece)), non_blocking=True)
                self._gpu.wait()
                np.copyto(piece, staged.numpy())

    def copy(self, target: int, source: int, size: int) -> None:
        with explained(self._gpu):
            self.bytes_at(target, size).copy_(self.bytes_at(source, size))
