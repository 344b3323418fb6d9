"""Passes that remove work whose result nobody sees."""

from dataclasses import replace

from oploom.graph.program import Node, Program, Uses, Value
from oploom.ops import GatherRows
from oploom.tensor import TensorType


def drop_unused(program: Program) -> None:
    """Remove the nodes that neither lead to an output nor change what the caller holds."""
    writer = Uses(program).writer
    needed = {value.storage for value in program.outputs}
    kept = []
    for node in reversed(program.nodes):
        if any(out.storage in needed or out.storage not in writer for out in node.outputs):
            needed.update(value.storage for value in node.inputs)
            kept.append(node)
    program.nodes = kept[::-1]


def gather_early(program: Program) -> None:
    """Move each GatherRows above the row-wise nodes that feed only it.

    In a decoder, the last layer then skips the tokens whose logits are not wanted.
    """
    for gather in [node for node in program.nodes if type(node.op) is GatherRows]:
        uses = Uses(program)
        source, rows = gather.inputs
        shrinks = rows.type.max_shape[0] <= source.type.max_shape[0]
        is_plain = source.base is None and uses.is_movable(gather)
        if shrinks and is_plain and rows.storage not in uses.writer:
            _move_above(program, gather, _row_wise_feeders(program, gather, uses))


def _row_wise_feeders(program: Program, gather: Node, uses: Uses) -> list[Node]:
    feeders: dict[Node, tuple[int, ...]] = {gather: (0,)}

    def is_read_by_rows(value: Value) -> bool:
        readers = uses.readers[value]
        return bool(readers) and all(
            each.type.shape[:1] == value.type.shape[:1] and position in feeders[reader]
            for reader in readers
            for position, each in enumerate(reader.inputs)
            if each.storage is value
        )

    for node in reversed(program.nodes[: uses.position[gather]]):
        output = node.outputs[0]
        if len(node.outputs) == 1 and output.storage not in uses.mutated:
            positions = node.op.row_inputs(*node.input_types)
            has_rows = bool(positions and output.type.shape) and uses.can_move(node, gather)
            if has_rows and uses.is_private(output, *feeders) and is_read_by_rows(output):
                feeders[node] = positions
    return list(feeders)[:0:-1]


def _move_above(program: Program, gather: Node, feeders: list[Node]) -> None:
    if not feeders:
        return
    (source, rows), [result] = gather.inputs, gather.outputs
    narrowed: dict[Value, Value] = {}
    moved: list[Node] = []

    def fewer_rows(value: Value) -> TensorType:
        return value.type.with_shape(rows.type.shape[0], *value.type.shape[1:])

    def narrow(value: Value, layer: int | None) -> Value:
        if any(value.storage in feeder.outputs for feeder in feeders):
            whole = narrowed[value.storage]
            return whole.view(fewer_rows(value)) if value.base else whole
        if value not in narrowed:
            moved.append(Node.infer(f"{value.name}[{rows.name}]", gather.op, [value, rows], layer))
            narrowed[value] = moved[-1].outputs[0]
        return narrowed[value]

    for node in feeders:
        positions, [output] = node.op.row_inputs(*node.input_types), node.outputs
        inputs = [narrow(v, node.layer) if i in positions else v for i, v in enumerate(node.inputs)]
        narrowed[output] = result if output is source else Value(output.name, fewer_rows(output))
        moved.append(replace(node, inputs=inputs, outputs=[narrowed[output]], batch=None))
    at = program.nodes.index(gather)
    before = [node for node in program.nodes[:at] if node not in feeders]
    program.nodes = [*before, *moved, *program.nodes[at + 1 :]]
