"""The inputs of an operator, read from the signature of its `infer_shape`, or else its `run`."""

import inspect
from collections.abc import Callable
from functools import cache

from oploom.errors import GraphError
from oploom.ops import CatBatch, Copy, Operator, PerEntry, SplitBatch


def input_names(operator: Operator, count: int) -> tuple[str, ...]:
    """The names of the first `count` inputs."""
    names = _signature(_declaration(type(operator)))[0]
    return (*names, *(f"input{i}" for i in range(len(names), count)))[:count]


def check_input_count(operator: Operator, count: int, error: type[Exception] = GraphError) -> None:
    names, required, variadic = _signature(_declaration(type(operator)))
    if count < max(required, 1) or (count > len(names) and not variadic):
        expected = ", ".join(names) or "at least one"
        raise error(f"{operator.name} takes the inputs ({expected}), got {count}.")


def _declaration(kind: type[Operator]) -> Callable[..., object]:
    if issubclass(kind, PerEntry):
        return _declaration(kind.plain)
    if issubclass(kind, SplitBatch | CatBatch):
        return Copy.infer_shape  # Like it, they have the one input x.
    return kind.run if kind.infer_shape is Operator.infer_shape else kind.infer_shape


@cache
def _signature(method: Callable[..., object]) -> tuple[tuple[str, ...], int, bool]:
    _, *parameters = inspect.signature(method).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = sum(p.default is p.empty for p in named)
    variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return tuple(p.name for p in named), required, variadic
