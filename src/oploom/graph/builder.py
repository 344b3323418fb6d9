"""Graphs as users write them: operations over named tensors, with no shapes yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from oploom.errors import GraphError
from oploom.graph.signatures import check_input_count
from oploom.host.plugins import load_plugins
from oploom.ops import Operator
from oploom.tensor import Shape, TensorType

ShapeFunction: TypeAlias = Callable[..., TensorType | Sequence[TensorType]]


@dataclass(frozen=True)
class Call:
    operation: Operation
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layer: int | None = None


@dataclass(frozen=True)
class View:
    source: str
    reshape: Callable[[Shape], Sequence[Any]]
    name: str


@dataclass(frozen=True, eq=False)
class Graph:
    """An operation made of others. It takes any shapes that they take, and nests."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: tuple[Call | View, ...]
    shape_function: ShapeFunction | None = None

    def __repr__(self) -> str:
        return f"<Graph {self.name}: {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"


Operation: TypeAlias = Operator | Graph

PARAMETER_TYPES: dict[type, Callable[[Any], Operation]] = {}


def as_operation(given: Any) -> Operation:
    if isinstance(given, Operator | Graph):
        return given
    load_plugins()
    if type(given) not in PARAMETER_TYPES:
        raise GraphError(
            f"{given!r} is not an operator or a built graph, and its type, "
            f"{type(given).__name__}, is not registered as a parameter type."
        )
    return PARAMETER_TYPES[type(given)](given)


class GraphBuilder:
    """Collects operations in the order that they run. A call that fails changes nothing.

    `infer_shape`, if given, maps the types of the inputs to those of the outputs, and must agree
    with the nodes. A name in both `inputs` and `outputs` is one that the graph changes in place.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        infer_shape: ShapeFunction | None = None,
    ) -> None:
        self._name = name
        self._inputs = self._distinct(inputs)
        self._outputs = self._distinct(outputs)
        self._shape_function = infer_shape
        self._steps: list[Call | View] = []
        self._known = set(self._inputs)
        self._written: set[str] = set()

    def add(
        self,
        op: Any,
        inputs: Sequence[str],
        outputs: Sequence[str],
        layer: int | None = None,
    ) -> None:
        """Run an operator, a graph, or the operator that a registered parameter object configures.

        Output names that are new become intermediates. `layer` is what a device map goes by.
        """
        if layer is not None and (type(layer) is not int or layer < 0):
            raise self._error(f"a layer is a number from 0 up, not {layer!r}")
        call = Call(as_operation(op), self._names(inputs), self._distinct(outputs), layer)
        self._check_known(call.inputs)
        changed = self._changed_in_place(call)
        self._check_new([name for name in call.outputs if name not in changed])
        self._steps.append(call)
        self._known.update(call.outputs)
        self._written.update(call.outputs)

    def reshape(self, src: str, fn: Callable[[Shape], Sequence[Any]], view: str) -> None:
        """Name the elements of `src` in the shape `fn(its shape)`, without copying."""
        self._check_known(self._names([src]))
        self._check_new(self._names([view]))
        self._steps.append(View(src, fn, view))
        self._known.add(view)
        self._written.add(view)

    def build(self) -> Graph:
        for name in self._outputs:
            if name not in self._written:
                raise self._error(f"output {name!r} is never written")
        steps = tuple(self._steps)
        return Graph(self._name, self._inputs, self._outputs, steps, self._shape_function)

    def _changed_in_place(self, call: Call) -> set[str]:
        """Check the counts, and give the names that the call both reads and writes."""
        operation = call.operation
        if isinstance(operation, Graph):
            wanted = len(operation.inputs), len(operation.outputs)
            if (len(call.inputs), len(call.outputs)) != wanted:
                raise self._error(
                    f"{operation.name} has {wanted[0]} inputs and {wanted[1]} outputs, "
                    f"got {len(call.inputs)} and {len(call.outputs)}"
                )
            passed = dict(zip(operation.inputs, call.inputs, strict=True))
            pairs = zip(operation.outputs, call.outputs, strict=True)
            return {outer for inner, outer in pairs if passed.get(inner) == outer}
        check_input_count(operation, len(call.inputs))
        if len(call.outputs) != operation.output_count:
            raise self._error(
                f"{operation.name} has {operation.output_count} output(s), got {len(call.outputs)}"
            )
        if operation.in_place and call.outputs[0] != call.inputs[0]:
            raise self._error(
                f"{operation.name} changes {call.inputs[0]!r} in place, so that is its output, "
                f"not {call.outputs[0]!r}"
            )
        return {call.inputs[0]} if operation.in_place else set()

    def _check_known(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self._known:
                raise self._error(f"{name!r} is read, but is neither an input nor written yet")

    def _check_new(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self._known:
                raise self._error(f"{name!r} is already an input or written")

    def _names(self, names: Sequence[str]) -> tuple[str, ...]:
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise self._error(f"tensors are given as a list of names, not as {names!r}")
        return tuple(names)

    def _distinct(self, names: Sequence[str]) -> tuple[str, ...]:
        seen: set[str] = set()
        for name in self._names(names):
            if name in seen:
                raise self._error(f"{name!r} is declared twice")
            seen.add(name)
        return tuple(names)

    def _error(self, problem: str) -> GraphError:
        return GraphError(f"In graph {self._name}: {problem}.")
