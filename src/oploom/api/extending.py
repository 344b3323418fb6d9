"""Adds operators, and their kernels, to the runtime."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from oploom.api.operators import kept_plan
from oploom.devices import find_device
from oploom.devices.cpu import CpuDevice
from oploom.devices.cpu.kernel import Kernel
from oploom.devices.cpu.lowering import one_kernel
from oploom.errors import DeviceError, GraphError
from oploom.graph import Node
from oploom.graph.builder import PARAMETER_TYPES
from oploom.ops import Operator
from oploom.runtime import Device, Implementation
from oploom.runtime.numpy_device import NUMPY_BODY

_latest: dict[str, type[Operator]] = {}


def register_operator(
    kind: type[Operator],
    *,
    cpu: Callable[[Any], Kernel] | None = None,
    kernels: Mapping[str | Device, Any] | None = None,
    parameters: type | None = None,
) -> type[Operator]:
    """Add an operator to the devices' tables. Without a CPU kernel, the CPU runs its NumPy body.

    Args:
        cpu: gives the Kernel for an instance of the operator. It joins the native plan.
        kernels: for each device or its name, a function of a KernelContext, or an Implementation.
        parameters: a class whose instances may stand for the operator. Their attributes become the
            operator's keywords.
    """
    if not (isinstance(kind, type) and issubclass(kind, Operator)):
        raise GraphError(f"register_operator takes a subclass of Operator, not {kind!r}.")
    entries = dict(kernels or {})
    if cpu is not None:
        entries["cpu"] = one_kernel(lambda op, node: _checked(cpu(op), op))
    elif kind.run is not Operator.run and not _has_cpu_entry(kind):
        entries.setdefault("cpu", NUMPY_BODY)
    additions = [(_table_holder(name), _only_for(kind, entry)) for name, entry in entries.items()]
    for holder, entry in additions:
        holder.operators = {**holder.operators, kind.key(): entry}
    _latest[kind.key()] = kind
    if parameters is not None:
        PARAMETER_TYPES[parameters] = lambda given: _configured(kind, given)
    kept_plan.cache_clear()
    return kind


def _has_cpu_entry(kind: type[Operator]) -> bool:
    """Not so if the entry is for an earlier definition, as in a notebook."""
    return kind.key() in CpuDevice.operators and _latest.get(kind.key(), kind) is kind


def _table_holder(device: str | Device) -> Any:
    """A name stands for every instance of its class, such as the CPU that each plan has."""
    if device == "cpu":
        return CpuDevice
    found = find_device(device)
    return found if found is device or "operators" in vars(found) else type(found)


def _only_for(kind: type[Operator], given: Any) -> Implementation:
    """Tables go by name, and another package's operator may have the same."""
    entry = Implementation(given) if callable(given) else given
    if not isinstance(entry, Implementation):
        raise DeviceError(f"A kernel is a function or an Implementation, not {given!r}.")

    def can_run(node: Node) -> bool:
        types = (each.dense for each in node.input_types)
        return type(node.op) is kind and node.op.can_run(*types) and entry.can_run(node)

    return replace(entry, can_run=can_run)


def _checked(kernel: object, op: Operator) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise DeviceError(f"The cpu function of {op.name} must give a Kernel, not {kernel!r}.")
    return kernel


def _configured(kind: type[Operator], given: Any) -> Operator:
    slots = getattr(given, "_fields", None) or getattr(given, "__slots__", ())
    keywords = {name: getattr(given, name) for name in slots} | getattr(given, "__dict__", {})
    try:
        return kind(**keywords)
    except TypeError as error:
        raise GraphError(f"{given!r} does not configure {kind.__name__}: {error}") from None
