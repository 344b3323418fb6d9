"""Adds operators, and their kernels, to the runtime."""

from collections.abc import Callable, Mapping
from typing import Any

from oploom.devices import find_device
from oploom.errors import GraphError
from oploom.graph.builder import PARAMETER_TYPES
from oploom.ops import Operator


def register_operator(
    kind: type[Operator],
    *,
    cpu: Callable[[Any], Any] | None = None,
    kernels: Mapping[str, Any] | None = None,
    parameters: type | None = None,
) -> type[Operator]:
    """Give an operator kernels or a parameter type. With neither, it runs through its NumPy body.

    Args:
        cpu: gives the Kernel for an instance of the operator. It joins the native plan.
        kernels: for each device's name, a function of a KernelContext, or an Implementation.
        parameters: a class whose instances may stand for the operator. Their attributes become the
            operator's keywords.
    """
    if not (isinstance(kind, type) and issubclass(kind, Operator)):
        raise GraphError(f"register_operator takes a subclass of Operator, not {kind!r}.")
    entries = dict(kernels or {})
    if cpu is not None:
        from oploom.devices.cpu.lowering import one_kernel

        entries["cpu"] = one_kernel(lambda op, node: cpu(op), can_run=_defers_to_operator)
    for name, entry in entries.items():
        device = find_device(name)
        # The CPU has an instance for each plan, so its table is the class's.
        holder: Any = device if "operators" in vars(device) else type(device)
        holder.operators = {**device.operators, kind.key(): entry}
    if parameters is not None:
        PARAMETER_TYPES[parameters] = lambda given: kind(**_attributes(given))
    return kind


def _defers_to_operator(node: Any) -> bool:
    return bool(node.op.can_run(*node.input_types))


def _attributes(given: Any) -> dict[str, Any]:
    slots = getattr(given, "_fields", None) or getattr(given, "__slots__", ())
    return {name: getattr(given, name) for name in slots} | getattr(given, "__dict__", {})
