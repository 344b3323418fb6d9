"""Passes that join nodes, so that a device can keep their intermediates in registers or cache.

A rule looks at one node. It returns the node that takes its place and the others that this absorbs.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from oploom.graph.program import Node, Program, Uses, Value
from oploom.ops import Add, Linear, Multiply, Operator, RMSNorm, Rope, Silu
from oploom.ops.fused import FusedLinear, LinearInputs, Rotated
from oploom.ops.paged import Paged

Match: TypeAlias = tuple[Node, list[Node]] | None
Rule: TypeAlias = Callable[[Node, Uses], Match]


def fuse(program: Program, is_runnable: Callable[[Node], bool]) -> None:
    """Apply every rule wherever it matches and some device can run the result."""
    for rule in _RULES:
        uses = Uses(program)
        fate: dict[Node, Node | None] = {}
        for node in program.nodes:
            if node not in fate and (match := rule(node, uses)):
                fused, absorbed = match
                is_free = all(uses.is_movable(each) and each not in fate for each in absorbed)
                if is_free and is_runnable(fused):
                    fate |= {node: fused, **dict.fromkeys(absorbed)}
        program.nodes = [kept for node in program.nodes if (kept := fate.get(node, node))]


def _lone_linear(node: Node, uses: Uses) -> Match:
    if type(node.op) is not Linear:
        return None
    return replace(node, op=FusedLinear(biased=len(node.inputs) == 3)), []


def _gate(node: Node, uses: Uses) -> Match:
    """Silu(Linear(x)) * Linear(x)."""
    if type(node.op) is not Multiply:
        return None
    for activated, factor in (node.inputs, node.inputs[::-1]):
        silu = _feeder(activated, Silu, node, uses)
        gate = silu and _feeder(silu.inputs[0], FusedLinear, silu, uses)
        up = _feeder(factor, FusedLinear, node, uses)
        if silu and gate and up and _are_siblings(gate, up):
            op, inputs = _side_by_side([gate, up])
            return Node(node.name, replace(op, gated=True), inputs, node.outputs), [silu, gate, up]
    return None


def _residual(node: Node, uses: Uses) -> Match:
    """Linear(x) + y."""
    if type(node.op) is not Add or node.inputs[0].type != node.inputs[1].type:
        return None
    for product, other in (node.inputs[::-1], node.inputs):
        linear = _feeder(product, FusedLinear, node, uses)
        if linear and _is_plain(linear) and other.storage is not product:
            op = replace(_linear(linear)[0], residual=True)
            return Node(linear.name, op, [*linear.inputs, other], node.outputs), [linear]
    return None


def _siblings(node: Node, uses: Uses) -> Match:
    """Several Linears of one input, such as those for queries, keys and values."""
    if not _is_plain(node) or not uses.is_movable(node):
        return None
    readers = uses.readers[node.inputs[0].storage]
    later = [
        other
        for other in readers[readers.index(node) + 1 :]
        # It moves up to this node, so its weights must exist from the start.
        if _are_siblings(node, other)
        and not any(value.storage in uses.writer for value in other.inputs[1:])
    ]
    if not later:
        return None
    parts = [node, *later]
    op, inputs = _side_by_side(parts)
    return Node(node.name, op, inputs, [part.outputs[0] for part in parts]), later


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
    return Node(node.name, replace(op, norm_eps=norm.op.eps), inputs, node.outputs), [norm]


def _rotation(node: Node, uses: Uses) -> Match:
    """Rope on the way into the cache or into attention."""
    if not isinstance(node.op, Paged):
        return None
    cache, turned, *rest = node.inputs
    rope = _feeder(turned, Rope, node, uses)
    if not rope or any(value.storage is turned for value in rest):
        return None
    x, angles = rope.inputs
    return Node(node.name, Rotated(node.op), [cache, x, *rest, angles], node.outputs), [rope]


_RULES: list[Rule] = [_lone_linear, _gate, _residual, _siblings, _norm, _rotation]


def _feeder(value: Value, kind: type[Operator], reader: Node, uses: Uses) -> Node | None:
    """The node of that kind which makes `value` for `reader` alone."""
    node = uses.writer.get(value)
    return node if node and type(node.op) is kind and uses.is_private(value, reader) else None


def _linear(node: Node) -> tuple[FusedLinear, LinearInputs[Value]]:
    assert isinstance(node.op, FusedLinear)
    return node.op, node.op.roles(node.inputs)


def _is_plain(node: Node) -> bool:
    return node.op in (FusedLinear(), FusedLinear(biased=True))


def _are_siblings(first: Node, second: Node) -> bool:
    if not _is_plain(first) or first.op != second.op or first.inputs[0] is not second.inputs[0]:
        return False
    # Weights that share a kernel are packed together, at one time and in one format.
    return all(
        a.type.dtype == b.type.dtype and (a.storage.data is None) == (b.storage.data is None)
        for a, b in zip(first.inputs[1:], second.inputs[1:], strict=True)
    )


def _side_by_side(parts: list[Node]) -> tuple[FusedLinear, list[Value]]:
    op, roles = _linear(parts[0])
    weights = [part.inputs[1] for part in parts]
    biases = [bias for part in parts for bias in part.inputs[2:]]
    return replace(op, parts=len(parts)), replace(roles, weights=weights, biases=biases).flat()
