"""Passes that join nodes, so that a device can keep their intermediates in registers or cache.

A rule looks at one node. It returns the node that takes its place and the others that this absorbs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from oploom.errors import GraphError
from oploom.graph.program import Node, Program, Uses, Value
from oploom.graph.signatures import check_input_count
from oploom.ops import Add, AddTo, Linear, Multiply, MulTo, Operator, RMSNorm, Rope, Silu, Swiglu
from oploom.ops.fused import FusedLinear, LinearInputs, Rotated, as_fused
from oploom.ops.paged import Paged

Match: TypeAlias = tuple[Node, list[Node]] | None
Rule: TypeAlias = Callable[[Node, Uses], Match]


_added_rules: list[Rule] = []


def register_fusion(chain: Sequence[type[Operator]], fused: Callable[..., Operator | None]) -> None:
    """Replace a chain of operators, each of which alone reads the result of the one before.

    `fused` gets the chain's operators, and gives one for all, or None to leave them. Its inputs are
    those of the first, then the other inputs of each later one, in order.
    """
    if not all(isinstance(kind, type) and issubclass(kind, Operator) for kind in chain):
        raise GraphError(f"A chain lists subclasses of Operator, not {chain!r}.")
    if len(chain) < 2 or any(kind.in_place or kind.output_count != 1 for kind in chain):
        raise GraphError("A chain has two or more operators, each with one output, not in place.")

    def rule(node: Node, uses: Uses) -> Match:
        nodes = [node]
        if type(node.op) is not chain[-1]:
            return None
        for kind in reversed(chain[:-1]):
            if not (feeder := _feeder(nodes[0].inputs[0], kind, nodes[0], uses)):
                return None
            nodes.insert(0, feeder)
        inputs = [nodes[0].inputs[0], *(value for each in nodes for value in each.inputs[1:])]
        is_hidden = not any(uses.writer.get(value.storage) in nodes for value in inputs)
        op = fused(*(each.op for each in nodes)) if is_hidden else None
        if op is None:
            return None
        if not isinstance(op, Operator):
            raise GraphError(f"A fusion rule must give an operator or None, not {op!r}.")
        check_input_count(op, len(inputs))
        result = Node.infer(node.name, op, inputs, node.layer)
        if op.in_place or [v.type for v in result.outputs] != [v.type for v in node.outputs]:
            raise GraphError(f"{op.name} does not give the outputs of the chain that it replaces.")
        return replace(result, outputs=node.outputs), nodes[:-1]

    _added_rules.append(rule)


def fuse(program: Program, is_runnable: Callable[[Node, list[Node]], bool]) -> None:
    """Apply every rule where it matches, if `is_runnable(fused node, those that it replaces)`."""
    for rule in [*_added_rules, *_RULES]:
        uses = Uses(program)
        fate: dict[Node, Node | None] = {}
        for node in program.nodes:
            if node not in fate and node.batch is None and (match := rule(node, uses)):
                fused, absorbed = match
                is_free = all(uses.can_move(each, node) and each not in fate for each in absorbed)
                if is_free and is_runnable(fused, [node, *absorbed]):
                    fate |= {node: fused, **dict.fromkeys(absorbed)}
        program.nodes = [kept for node in program.nodes if (kept := fate.get(node, node))]


def _lone_linear(node: Node, uses: Uses) -> Match:
    if type(node.op) is not Linear:
        return None
    return replace(node, op=as_fused(node.op, len(node.inputs))), []


def _gate(node: Node, uses: Uses) -> Match:
    """Silu(Linear(x)) * Linear(x)."""
    if type(node.op) not in (Multiply, MulTo):
        return None
    for activated, factor in (node.inputs, node.inputs[::-1]):
        silu = _feeder(activated, Silu, node, uses)
        gate = silu and _feeder(silu.inputs[0], FusedLinear, silu, uses)
        up = _feeder(factor, FusedLinear, node, uses)
        if silu and gate and up and _are_siblings(gate, up):
            op, inputs = _side_by_side([gate, up])
            return replace(node, name=gate.name, op=replace(op, gated=True), inputs=inputs), [
                silu,
                gate,
                up,
            ]
    return None


def _swiglu(node: Node, uses: Uses) -> Match:
    """Swiglu(Linear(x))."""
    linear = type(node.op) is Swiglu and _feeder(node.inputs[0], FusedLinear, node, uses)
    if not linear or not _is_plain(linear):
        return None
    return replace(linear, op=replace(_linear(linear)[0], gated=True), outputs=node.outputs), [
        linear
    ]


def _residual(node: Node, uses: Uses) -> Match:
    """Linear(x) + y."""
    if node.op not in (Add(), AddTo()) or node.inputs[0].type != node.inputs[1].type:
        return None
    for product, other in (node.inputs[::-1], node.inputs):
        linear = _feeder(product, FusedLinear, node, uses)
        if linear and _is_plain(linear) and other.storage is not product:
            op = replace(_linear(linear)[0], residual=True)
            return replace(node, name=linear.name, op=op, inputs=[*linear.inputs, other]), [linear]
    return None


def _siblings(node: Node, uses: Uses) -> Match:
    """Several Linears of one input, such as those for queries, keys and values."""
    if not _is_plain(node):
        return None

    def is_made_later(value: Value) -> bool:
        writer = uses.writer.get(value.storage)
        return writer is not None and uses.position[writer] >= uses.position[node]

    readers = uses.readers[node.inputs[0].storage]
    later = [
        other
        for other in readers[readers.index(node) + 1 :]
        if _are_siblings(node, other)
        and uses.can_move(other, node)
        and not any(is_made_later(value) for value in other.inputs[1:])
    ]
    if not later:
        return None
    parts = [node, *later]
    op, inputs = _side_by_side(parts)
    return replace(node, op=op, inputs=inputs, outputs=[part.outputs[0] for part in parts]), later


def _norm(node: Node, uses: Uses) -> Match:
    """Linear(RMSNorm(x))."""
    if not isinstance(node.op, FusedLinear):
        return None
    op, roles = _linear(node)
    norm = _feeder(roles.x, RMSNorm, node, uses)
    if not norm or any(value.storage is roles.x for value in node.inputs[1:]):
        return None
    assert isinstance(norm.op, RMSNorm)
    inputs = replace(roles, x=norm.inputs[0], norm=norm.inputs[1:]).flat()
    return replace(node, op=replace(op, norm_eps=norm.op.eps), inputs=inputs), [norm]


def _rotation(node: Node, uses: Uses) -> Match:
    """Rope on the way into the cache or into attention."""
    if not isinstance(node.op, Paged):
        return None
    cache, turned, *rest = node.inputs
    rope = _feeder(turned, Rope, node, uses)
    if not rope or any(value.storage is turned for value in rest):
        return None
    x, angles = rope.inputs
    return replace(node, op=Rotated(node.op), inputs=[cache, x, *rest, angles]), [rope]


_RULES: list[Rule] = [_lone_linear, _gate, _swiglu, _residual, _siblings, _norm, _rotation]


def _feeder(value: Value, kind: type[Operator], reader: Node, uses: Uses) -> Node | None:
    """The node of that kind which makes `value` for `reader` alone."""
    node = uses.feeder(value, reader)
    return node if node and type(node.op) is kind else None


def _linear(node: Node) -> tuple[FusedLinear, LinearInputs[Value]]:
    assert isinstance(node.op, FusedLinear)
    return node.op, node.op.roles(node.inputs)


def _is_plain(node: Node) -> bool:
    return node.op in (FusedLinear(), FusedLinear(biased=True))


def _are_siblings(first: Node, second: Node) -> bool:
    if not _is_plain(first) or first.op != second.op or first.inputs[0] is not second.inputs[0]:
        return False
    # Weights that share a kernel are packed together, at one time and in one format.
    return [*map(_form, first.inputs[1:])] == [*map(_form, second.inputs[1:])]


def _form(weight: Value) -> tuple[object, ...]:
    decoder = weight.decoded_by
    channels = [each.data and each.data.data_ptr for each in decoder.inputs[1:]] if decoder else []
    return weight.type.dtype, weight.is_constant, decoder and decoder.op, *channels


def _side_by_side(parts: list[Node]) -> tuple[FusedLinear, list[Value]]:
    op, roles = _linear(parts[0])
    weights = [part.inputs[1] for part in parts]
    biases = [bias for part in parts for bias in part.inputs[2:]]
    return replace(op, parts=len(parts)), replace(roles, weights=weights, biases=biases).flat()
