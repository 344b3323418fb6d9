"""Runs operators and graphs."""

from collections.abc import Mapping
from typing import Any

from oploom.devices import executor_for
from oploom.graph import Operation
from oploom.runtime import Device, Executor, Plan
from oploom.tensor import Dim


def compile(
    operation: Operation,
    device: str | Device | Executor = "auto",
    constants: Mapping[str, Any] | None = None,
    quant: str = "none",
    *,
    dims: Mapping[str, Dim] | None = None,
    fusion: bool = True,
    threads: int | None = None,
) -> Plan:
    """A plan for repeated calls, which take the inputs that are not constants.

    Args:
        constants: inputs bound by name, so that weights are quantized and packed once.
        quant: "int8" quantizes the constant weights of linear layers.
        dims: inputs whose leading axis varies from call to call, up to a limit.
    """
    executor = executor_for(device, threads)
    return Plan(operation, executor, constants=constants, quant=quant, dims=dims, fusion=fusion)


def run(operation: Operation, *inputs: Any, device: str | Device | Executor = "auto") -> Any:
    """Run once on arrays or tensors. Gives a Tensor, or a tuple if there are several outputs."""
    return compile(operation, device)(*inputs)
