"""Checks indices before any kernel uses them as addresses."""

from dataclasses import dataclass

import numpy as np

from oploom.errors import TensorError
from oploom.graph import Node, Program, Value
from oploom.ops import GatherRows, Operator
from oploom.tensor import UINT8, Array, Size, Tensor, TensorType


@dataclass(frozen=True)
class CheckIndices(Operator):
    """Raise unless each index is a row of `extent`, a tensor that has rows but no elements."""

    output_count = 0
    subject: str
    row_step: int

    def run(self, indices: Array, extent: Array) -> tuple[()]:
        indices = indices[:: self.row_step]
        # Seen as unsigned, a negative index is a huge one.
        if indices.size and indices.view(f"u{indices.itemsize}").max() >= len(extent):
            wrong = indices[(indices < 0) | (indices >= len(extent))][0]
            raise TensorError(
                f"{self.subject} holds {wrong}; it must be at least 0 and below {len(extent)}."
            )
        return ()


def guard_indices(program: Program) -> set[Value]:
    """Check as early as can be, so that a bad input changes nothing. Give what is checked."""
    last_write: dict[Value, Node] = {}
    checks: dict[Node | None, dict[tuple[Value, Size, int], Node]] = {}

    def is_picked_from_checked(indices: Value, limit: Size) -> bool:
        """A check in mid-plan would make a GPU stop and wait for the host."""
        maker = last_write.get(indices.storage)
        if maker is None or type(maker.op) is not GatherRows:
            return False
        source = maker.inputs[0]
        return source.storage not in last_write and (source, limit, 1) in checks.get(None, {})

    for node in program.nodes:
        for position, limit in node.op.index_limits(*node.input_types).items():
            indices = node.inputs[position]
            if is_picked_from_checked(indices, limit):
                continue
            due = checks.setdefault(last_write.get(indices.storage), {})
            if (key := (indices, limit, node.op.index_row_step)) not in due:
                due[key] = _check(node, indices, limit)
        last_write.update((value.storage, node) for value in node.outputs)
    nodes = list(checks.get(None, {}).values())
    for node in program.nodes:
        nodes += [node, *checks.get(node, {}).values()]
    program.nodes = nodes
    return {indices.storage for due in checks.values() for indices, _, _ in due}


def _check(user: Node, indices: Value, limit: Size) -> Node:
    extent = TensorType((limit, 0), UINT8)
    rows = Value("extent", extent, data=Tensor(np.empty(extent.max_shape, UINT8)))
    check = CheckIndices(
        f"At node {user.name!r}: the input {indices.name!r} of {user.op.name}",
        user.op.index_row_step,
    )
    return Node(f"check {indices.name}", check, [indices, rows], [], user.layer)
