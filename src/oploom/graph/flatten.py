"""From a graph and the types of its inputs to a program."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from oploom.errors import GraphError, TensorError
from oploom.graph.builder import Call, Graph, View
from oploom.graph.program import Node, Value
from oploom.graph.signatures import check_input_count
from oploom.ops import Operator
from oploom.ops.batch import Batch
from oploom.tensor import Dim, TensorType, as_types

Argument: TypeAlias = Value | list[Any] | None
"""What a name stands for: a tensor, a list of them, or an optional input that is absent."""


def flatten(graph: Graph, inputs: Sequence[Argument]) -> tuple[list[Node], dict[str, Argument]]:
    """Inline nested graphs and batches, and infer every type.

    Give the nodes, and what each of the graph's own names stands for at the end.
    """
    nodes: list[Node] = []
    return nodes, _Inliner(nodes, "", None).inline(graph, inputs)


def leaves(nested: Any) -> Iterator[Any]:
    """The tensors in an argument, or in lists of arguments."""
    if isinstance(nested, list | tuple):
        for each in nested:
            yield from leaves(each)
    elif nested is not None:
        yield nested


class _Inliner:
    def __init__(self, nodes: list[Node], prefix: str, layer: int | None) -> None:
        self._nodes, self._prefix, self._layer = nodes, prefix, layer

    def inline(self, graph: Graph, inputs: Sequence[Argument]) -> dict[str, Argument]:
        named = dict(zip(graph.inputs, inputs, strict=True))
        for step in graph.steps:
            if isinstance(step, View):
                named[step.name] = _view(named[step.source], step, self._prefix + step.name)
            else:
                named |= self._call(step, [named[name] for name in step.inputs])
        if graph.shape_function is not None:
            try:
                promised = as_types(graph.shape_function(*map(_types, inputs)))
            except (TypeError, AttributeError, TensorError) as error:
                raise GraphError(
                    f"The shape function of {graph.name} failed: {error} It gets a TensorType for "
                    "each input, and gives one, or a (shape, dtype), for each output."
                ) from error
            actual = list(leaves([_types(named[name]) for name in graph.outputs]))
            if promised != actual:
                raise GraphError(
                    f"The shape function of {graph.name} gives {promised}, but its nodes {actual}."
                )
        return named

    def _call(self, call: Call, inputs: list[Argument]) -> dict[str, Argument]:
        """What the names that it writes stand for afterwards."""
        name, op = self._prefix + ",".join(call.outputs), call.operation
        layer = self._layer if call.layer is None else call.layer
        if isinstance(op, Graph):
            named = _Inliner(self._nodes, f"{name}/", layer).inline(op, inputs)
            # It may grow or permute an input without listing that among its outputs.
            passed = zip(call.inputs, op.inputs, inputs, strict=True)
            changed = {outer: named[inner] for outer, inner, was in passed if named[inner] != was}
            return changed | dict(zip(call.outputs, map(named.get, op.outputs), strict=True))
        batch = object() if isinstance(op, Batch) else None

        def apply(plain: Operator, *values: Any) -> Any:
            check_input_count(plain, len(values), TensorError)
            plain.require(all(isinstance(v, Value) for v in values), "tensors, not lists or None")
            node = Node.infer(name, plain, values, layer)
            node.batch = batch
            self._nodes.append(node)
            return node.outputs[0] if batch else node.outputs

        while inputs[1:] and inputs[-1] is None:
            inputs.pop()
        try:
            if isinstance(op, Batch):
                _require_independent(op, inputs)
                return {call.outputs[0]: op.expand(apply, lambda value: value.type.dense, *inputs)}
            results: list[Value] = apply(op, *inputs)
        except TensorError as error:
            raise TensorError(f"At node {name!r}: {error}") from None
        for value, output in zip(results[op.in_place :], call.outputs[op.in_place :], strict=True):
            value.name = self._prefix + output
        return dict(zip(call.outputs, results, strict=True))


def _require_independent(op: Batch, inputs: list[Argument]) -> None:
    op.require(inputs[0] is not None, "an input, not None")
    if op.in_place:
        storages = [value.storage for value in leaves(inputs)]
        changed = storages[: len(list(leaves(inputs[0])))]
        is_distinct = len(set(changed)) == len(changed) and not set(changed) & set(
            storages[len(changed) :]
        )
        op.require(is_distinct, "each tensor that it changes only once among its inputs")


def _types(argument: Argument) -> Any:
    if isinstance(argument, list):
        return [_types(each) for each in argument]
    return argument and argument.type.dense


def _view(source: Argument, view: View, name: str) -> Value:
    if not isinstance(source, Value) or not source.type.is_contiguous:
        raise GraphError(f"View {name!r} needs one contiguous tensor. Use ops.Copy to make one.")
    try:
        sizes = view.reshape(source.type.shape)
        shape = [size if isinstance(size, Dim) else operator.index(size) for size in sizes]
    except (TypeError, IndexError, ValueError, ArithmeticError) as error:
        raise GraphError(f"View {name!r} gives no shape for {source.type}: {error}") from error
    count = math.prod(source.type.fixed_shape)
    if shape.count(-1) == 1:
        known = -math.prod(size for size in shape if not isinstance(size, Dim))
        shape[shape.index(-1)] = count // known if known > 0 else 0
    try:
        reshaped = TensorType(tuple(shape), source.type.dtype)
    except TensorError as error:
        raise GraphError(f"View {name!r}: {error}") from None
    if reshaped.dim != source.type.dim or math.prod(reshaped.fixed_shape) != count:
        raise GraphError(
            f"View {name!r} changes the number of elements, from {source.type} to {reshaped}."
        )
    return Value(name, reshaped, base=source.storage)
