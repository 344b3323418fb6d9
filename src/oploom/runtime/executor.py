"""Chooses a device for each node."""

from collections.abc import Iterable

from oploom.errors import DeviceError
from oploom.graph import Node
from oploom.runtime.device import Device


class Executor:
    """Devices in order of priority."""

    def __init__(self, devices: Iterable[Device]) -> None:
        self.devices = list(devices)
        if not self.devices:
            raise DeviceError("An executor needs at least one device.")

    def can_run(self, node: Node) -> bool:
        return any(device.can_run(node) for device in self.devices)

    def place(self, node: Node) -> Device:
        """The first device that accepts the node."""
        for device in self.devices:
            if device.can_run(node):
                return device
        names = ", ".join(device.name for device in self.devices)
        raise DeviceError(
            f"No device ({names}) can run {node.op.name} on {node.input_types}, "
            f"at node {node.name!r}."
        )
