"""The devices that plans run on, by name. Each is imported when it is first asked for."""

from collections.abc import Callable, Mapping
from typing import Any

from oploom.devices import cuda
from oploom.errors import DeviceError
from oploom.host.plugins import load_plugins
from oploom.runtime import Device, Executor
from oploom.runtime.numpy_device import NumpyDevice
from oploom.runtime.placement import split_name

_factories: dict[str, Callable[[], Device]] = {"cuda": cuda.make_device, "reference": NumpyDevice}
# A tensor belongs to one instance, so a name always gives the same.
_instances: dict[str, Device] = {}


def register_device(device: Any) -> Any:
    """Make a Device subclass, or one instance, available by its `type`. It works as a decorator."""
    is_instance = isinstance(device, Device)
    if not is_instance and not (isinstance(device, type) and issubclass(device, Device)):
        raise DeviceError(f"register_device takes a Device or a subclass, not {device!r}.")
    kind = getattr(device, "type", None)
    if not isinstance(kind, str) or not kind or ":" in kind or kind in ("auto", "cpu", "reference"):
        raise DeviceError(f"A device needs a type of its own, a word with no colon, not {kind!r}.")
    _factories[kind] = (lambda: device) if is_instance else device
    for name in [name for name, known in _instances.items() if known.type == kind]:
        del _instances[name]
    return device


def find_device(device: str | Device, threads: int | None = None) -> Device:
    load_plugins()
    if isinstance(device, Device):
        return device
    kind, ids = split_name(device)
    if kind == "auto" and cuda.is_usable():
        return find_device("cuda")
    if kind in ("auto", "cpu"):
        from oploom.devices.cpu import CpuDevice

        return CpuDevice(threads)
    if kind not in _factories:
        names = ", ".join(["auto", "cpu", *_factories])
        raise DeviceError(f"Unknown device {device!r}. Choose from: {names}.")
    if device not in _instances:
        made = _factories[kind]()
        made.ids = ids or made.ids
        _instances[device] = _instances.setdefault(made.name, made)
    found = _instances[device]
    found.ids = ids or found.ids  # One registered instance serves every name of its type.
    return found


def executor_for(device: Any, threads: int | None = None) -> Executor:
    """The device, or those of a map, then the CPU and NumPy for the operators that they lack."""
    if threads is not None and (type(threads) is not int or threads < 1):
        raise DeviceError(f"threads must be a whole number from 1 up, not {threads!r}.")
    if isinstance(device, Executor):
        return device
    names = list(device) if isinstance(device, Mapping) else [device]
    devices = [find_device(name, threads) for name in names or ["auto"]]
    if len({each.name for each in devices}) < len(devices):
        raise DeviceError(f"The device map {device!r} names one device twice.")
    shares = device.values() if isinstance(device, Mapping) else ()
    device_map = dict(zip(devices, shares, strict=False))
    if (types := {each.type for each in devices}) != {"reference"}:
        devices += [
            find_device(name, threads) for name in ("cpu", "reference") if name not in types
        ]
    return Executor(devices, device_map)
