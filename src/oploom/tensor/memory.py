"""Memory that belongs to a device."""

from __future__ import annotations

import importlib
import weakref
from typing import Any, Protocol

from oploom.tensor.dtypes import Array


class Allocator(Protocol):
    """The part of a device that tensors use. Addresses are integers, to which offsets add."""

    has_host_memory: bool

    @property
    def name(self) -> str: ...

    def allocate_bytes(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def copy_from_host(self, address: int, data: Array) -> None: ...

    def copy_to_host(self, data: Array, address: int) -> None: ...

    def copy_within(self, target: int, source: int, size: int) -> None: ...


class DeviceMemory:
    """Bytes on a device, which are freed when neither this nor a part of it is in use."""

    __slots__ = ("__weakref__", "_whole", "address", "device", "nbytes")

    def __init__(
        self, device: Allocator, nbytes: int, whole: DeviceMemory | None = None, offset: int = 0
    ) -> None:
        self.device, self.nbytes, self._whole = device, nbytes, whole
        self.address: int = whole.address + offset if whole else device.allocate_bytes(nbytes)
        if whole is None:
            weakref.finalize(self, device.free, self.address)


def named_device(device: Any) -> Any:
    """A device, given itself or its name."""
    # Devices are built on tensors, so their registry can only be looked up when it is needed.
    return importlib.import_module("oploom.devices").find_device(device)
