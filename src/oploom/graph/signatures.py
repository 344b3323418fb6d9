"""The inputs of an operator, read from the signature of its `infer_shape`."""

import inspect
from collections.abc import Callable
from functools import cache

from oploom.errors import GraphError
from oploom.ops import Operator


def input_names(operator: Operator, count: int) -> tuple[str, ...]:
    """The names of the first `count` inputs."""
    names = _signature(type(operator).infer_shape)[0]
    return (*names, *(f"input{i}" for i in range(len(names), count)))[:count]


def check_input_count(operator: Operator, count: int, error: type[Exception] = GraphError) -> None:
    names, required, variadic = _signature(type(operator).infer_shape)
    if count < max(required, 1) or (count > len(names) and not variadic):
        expected = ", ".join(names) or "at least one"
        raise error(f"{operator.name} takes the inputs ({expected}), got {count}.")


@cache
def _signature(infer_shape: Callable[..., object]) -> tuple[tuple[str, ...], int, bool]:
    _, *parameters = inspect.signature(infer_shape).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = sum(p.default is p.empty for p in named)
    variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return tuple(p.name for p in named), required, variadic
