"""Checks indices before any kernel uses them as addresses."""

from dataclasses import dataclass

import numpy as np

from oploom.errors import TensorError
from oploom.graph import Node, Program, Value
from oploom.ops import Operator
from oploom.tensor import UINT8, Array, Size, TensorType


@dataclass(frozen=True)
class CheckIndices(Operator):
    """Raise unless each index is a row of `extent`, a tensor that has rows but no elements."""

    output_count = 0
    subject: str

    def run(self, indices: Array, extent: Array) -> tuple[()]:
        # Seen as unsigned, a negative index is a huge one.
        if indices.size and indices.view(f"u{indices.itemsize}").max() >= len(extent):
            wrong = indices[(indices < 0) | (indices >= len(extent))][0]
            raise TensorError(
                f"{self.subject} holds {wrong}; it must be at least 0 and below {len(extent)}."
            )
        return ()


def guard_indices(program: Program) -> None:
    """Add each check once and as early as it can run, so a bad input changes nothing."""
    last_write: dict[Value, Node] = {}
    checks: dict[Node | None, dict[tuple[Value, Size], Node]] = {}
    for node in program.nodes:
        for position, limit in node.op.index_limits(*node.input_types).items():
            indices = node.inputs[position]
            due = checks.setdefault(last_write.get(indices.storage), {})
            if (indices, limit) not in due:
                due[indices, limit] = _check(node, indices, limit)
        last_write.update((value.storage, node) for value in node.outputs)
    nodes = list(checks.get(None, {}).values())
    for node in program.nodes:
        nodes += [node, *checks.get(node, {}).values()]
    program.nodes = nodes


def _check(user: Node, indices: Value, limit: Size) -> Node:
    extent = TensorType((limit, 0), UINT8)
    rows = Value("extent", extent, data=np.empty(extent.max_shape, UINT8))
    check = CheckIndices(f"The input {indices.name!r} of {user.op.name}")
    return Node(f"check {indices.name}", check, [indices, rows], [])
