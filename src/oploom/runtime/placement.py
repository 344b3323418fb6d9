"""Chooses a device for each node."""

import itertools
import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from numbers import Real
from typing import Any

from oploom.errors import DeviceError
from oploom.graph import Node
from oploom.runtime.device import Device
from oploom.tensor import named_device

_LAST = ("cpu", "reference")


class Placer:
    """Devices, or their names, in order of priority. The CPU always follows those of other types.

    `device_map` shares out the layers of a graph by weight, in its order.
    """

    def __init__(
        self, devices: Iterable[Device | str], device_map: Mapping[Any, float] | None = None
    ) -> None:
        given = list(devices)
        found: list[Device] = [named_device(device) for device in given]
        self._named_types = {split_name(each)[0] for each in given if isinstance(each, str)}
        self.devices = sorted(found, key=lambda device: device.type in _LAST)
        if not self.devices:
            raise DeviceError("An executor needs at least one device.")
        self._shares: list[tuple[Device, Fraction]] = []
        for name, weight in (device_map or {}).items():
            is_number = isinstance(weight, Real) and not isinstance(weight, bool)
            if not is_number or not 0 <= float(weight) < math.inf:
                raise DeviceError(f"The weight of {name} must be 0 or more, not {weight!r}.")
            self._shares.append((self._find(name), Fraction(str(weight))))
        if self._shares and not any(weight for _, weight in self._shares):
            raise DeviceError("A device map needs a weight above 0.")

    @property
    def mapped(self) -> list[Device]:
        """The devices that the map gives layers to."""
        return [device for device, weight in self._shares if weight]

    def prefer(self, name: Device | str) -> None:
        """Put a device first. A name such as "cuda:1" also chooses its ids."""
        device = self._find(name)
        self.devices = [device, *(other for other in self.devices if other is not device)]

    def offering(self, quant: str) -> Device:
        """The first device that has a weight format. Those that lack it keep weights as stored."""
        for device in self.devices:
            if quant in device.quants:
                return device
        offered = dict.fromkeys(repr(each) for device in self.devices for each in device.quants)
        raise DeviceError(f"On {self._names}, quant is {' or '.join(offered)}, not {quant!r}.")

    def for_layer(self, layer: int | None, layers: int) -> list[Device]:
        """The devices in the order that a layer tries them."""
        if layer is None or not self._shares:
            return self.devices
        devices, weights = zip(*self._shares, strict=True)
        ends = list(itertools.accumulate(weights))
        reached = (end * layers >= (layer + 1) * ends[-1] for end in ends)
        first = next(itertools.compress(devices, reached), devices[-1])
        return [first, *(other for other in self.devices if other is not first)]

    def first_to_accept(self, nodes: list[Node], layers: int = 0) -> Device | None:
        is_pinned = _is_pinned(nodes)
        for device in self.for_layer(nodes[0].layer if nodes else None, layers):
            if (device.type in _LAST or not is_pinned) and all(map(device.can_run, nodes)):
                return device
        return None

    def place(self, nodes: list[Node], layers: int = 0) -> Device:
        """The first device that accepts all the nodes."""
        if device := self.first_to_accept(nodes, layers):
            return device
        node = next((each for each in nodes if not self.first_to_accept([each])), nodes[0])
        pinned = ", pinned to the host" if _is_pinned(nodes) else ""
        raise DeviceError(
            f"At node {node.name!r}: no device ({self._names}) can run {node.op.name} "
            f"on {node.input_types}{pinned}."
        )

    @property
    def _names(self) -> str:
        return ", ".join(device.name for device in self.devices)

    def _find(self, name: Device | str) -> Device:
        if isinstance(name, Device) and name in self.devices:
            return name
        kind, ids = split_name(name.name if isinstance(name, Device) else name)
        of_kind = [device for device in self.devices if device.type == kind]
        if not of_kind or isinstance(name, Device):
            raise DeviceError(f"The executor has no device {name!r}, only {self._names}.")
        for device in of_kind:
            if not ids or list(device.ids) == ids:
                return device
        old = of_kind[0]
        is_mapped = any(old is device for device, _ in self._shares)
        # Others share a device that was given by name, so its ids must stay as they are.
        new: Device = named_device(name) if kind in self._named_types else old
        if new is old and is_mapped:
            raise DeviceError(f"The device map has {old.name}, so {name} needs its own instance.")
        new.ids, at = ids, self.devices.index(old)
        self.devices[at : at + 1] = [old, new] if is_mapped else [new]
        return new


def _is_pinned(nodes: list[Node]) -> bool:
    return any(value.storage.is_pinned for node in nodes for value in node.operands)


def split_name(name: str) -> tuple[str, list[int]]:
    """ "cuda:0,1" is the type "cuda" with the ids 0 and 1."""
    kind, colon, ids = str(name).partition(":")
    if colon and not all(each.isdecimal() for each in ids.split(",")):
        raise DeviceError(f"{name!r} is not a device name, such as 'cpu' or 'cuda:1'.")
    return kind, [int(each) for each in ids.split(",") if each]
