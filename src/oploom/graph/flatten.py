"""From a graph and the types of its inputs to a program."""

import math
import operator
from collections.abc import Sequence

from oploom.errors import GraphError, TensorError
from oploom.graph.builder import Call, Graph, View
from oploom.graph.program import Node, Program, Value
from oploom.tensor import Dim, TensorType


def flatten(graph: Graph, inputs: Sequence[Value]) -> Program:
    """Inline nested graphs and infer every type."""
    nodes: list[Node] = []
    outputs = _inline(graph, inputs, "", nodes)
    return Program([value for value in inputs if value.data is None], outputs, nodes)


def _inline(graph: Graph, inputs: Sequence[Value], prefix: str, nodes: list[Node]) -> list[Value]:
    values = dict(zip(graph.inputs, inputs, strict=True))
    for step in graph.steps:
        if isinstance(step, View):
            values[step.name] = _view(values[step.source], step, prefix + step.name)
        else:
            results = _call(step, [values[name] for name in step.inputs], prefix, nodes)
            values.update(zip(step.outputs, results, strict=True))
    outputs = [values[name] for name in graph.outputs]
    if graph.shape_function is not None:
        promised = graph.shape_function(*(value.type for value in inputs))
        promised = [promised] if isinstance(promised, TensorType) else list(promised)
        if promised != (actual := [value.type for value in outputs]):
            raise GraphError(
                f"The shape function of {graph.name} gives {promised}, but its nodes {actual}."
            )
    return outputs


def _call(call: Call, inputs: list[Value], prefix: str, nodes: list[Node]) -> list[Value]:
    name = prefix + ",".join(call.outputs)
    if isinstance(call.operation, Graph):
        return _inline(call.operation, inputs, f"{name}/", nodes)
    try:
        node = Node.infer(name, call.operation, inputs)
    except TensorError as error:
        raise TensorError(f"At node {name!r}: {error}") from None
    if len(node.outputs) != len(call.outputs):
        raise GraphError(f"At node {name!r}: {node.op.name} has {len(node.outputs)} outputs.")
    for value, output in zip(node.outputs, call.outputs, strict=True):
        if value not in inputs:
            value.name = prefix + output
    nodes.append(node)
    return node.outputs


def _view(source: Value, view: View, name: str) -> Value:
    try:
        sizes = view.reshape(source.type.shape)
        shape = [size if isinstance(size, Dim) else operator.index(size) for size in sizes]
    except (TypeError, IndexError) as error:
        raise GraphError(f"View {name!r} gives no shape for {source.type}: {error}") from error
    reshaped = source.type.with_shape(*shape)
    same_count = math.prod(reshaped.fixed_shape) == math.prod(source.type.fixed_shape)
    if reshaped.dim != source.type.dim or not same_count:
        raise GraphError(
            f"View {name!r} changes the number of elements, from {source.type} to {reshaped}."
        )
    return Value(name, reshaped, base=source.storage)
