"""Runs operators and graphs."""

import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from oploom.devices import executor_for
from oploom.ops import Operator
from oploom.runtime import Plan
from oploom.tensor import Dim


def compile(
    operation: Any,
    device: Any = "auto",
    constants: Mapping[str, Any] | None = None,
    quant: str = "none",
    *,
    dims: Mapping[str, Dim] | None = None,
    fusion: bool = True,
    threads: int | None = None,
) -> Plan:
    """A plan for repeated calls, which take the inputs that are not constants.

    Args:
        device: a name, a Device, an Executor, or a map from names to shares of the layers.
        constants: inputs bound by name, so that weights are quantized and packed once.
        quant: "int8" or "int4" quantizes the constant weights of linear layers.
        dims: inputs whose leading axis varies from call to call, up to a limit.
    """
    executor = executor_for(device, threads)
    return Plan(operation, executor, constants=constants, quant=quant, dims=dims, fusion=fusion)


def run(operation: Any, *inputs: Any, device: Any = "auto") -> Any:
    """Run once on arrays, tensors or lists of them.

    Gives a Tensor, a TensorList, or a tuple if there are several outputs. An in-place operator
    changes its first input, and gives that.
    """
    if device in ("auto", "cpu") and type(operation).__module__.startswith("oploom.ops."):
        return kept_plan(operation, device, os.environ.get("OPLOOM_CPU_TARGET"))(*inputs)
    with compile(operation, device) as plan:
        return plan(*inputs)


@lru_cache(maxsize=32)
def kept_plan(operator: Operator, device: str, target: str | None) -> Plan:
    """Built-in operators are immutable values, so a loop of `run` need not plan each anew."""
    return Plan(operator, executor_for(device), largest_kept=1 << 18)
