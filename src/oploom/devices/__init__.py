"""The devices that plans run on. Each is imported when it is first asked for."""

from collections.abc import Callable

from oploom.errors import DeviceError
from oploom.runtime import Device, Executor
from oploom.runtime.numpy_device import NumpyDevice


def _cpu(threads: int | None) -> Device:
    from oploom.devices.cpu import CpuDevice

    return CpuDevice(threads)


_FACTORIES: dict[str, Callable[[int | None], Device]] = {
    "auto": _cpu,
    "cpu": _cpu,
    "reference": lambda threads: NumpyDevice(),
}


def executor_for(device: str | Device | Executor, threads: int | None = None) -> Executor:
    """The device first, then NumPy for the operators that it lacks."""
    if isinstance(device, Executor):
        return device
    if not isinstance(device, Device):
        if not isinstance(device, str) or device not in _FACTORIES:
            raise DeviceError(f"Unknown device {device!r}. Choose from: {', '.join(_FACTORIES)}.")
        device = _FACTORIES[device](threads)
    return Executor([device] if isinstance(device, NumpyDevice) else [device, NumpyDevice()])
