"""Lays the intermediates of a program out in one buffer."""

from dataclasses import dataclass

from oploom.graph.program import Program, Uses, Value
from oploom.tensor import Allocator

ALIGNMENT = 64


@dataclass(frozen=True, slots=True)
class Workspace:
    offsets: dict[Value, int]
    size: int


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan_workspace(program: Program, home: Allocator | None = None) -> Workspace:
    """Give each intermediate in one memory the lowest offset that is free while it lives."""
    uses = Uses(program)
    last_use = {v.storage: uses.position[node] for node in program.nodes for v in node.operands}
    offsets: dict[Value, int] = {}
    live: dict[Value, range] = {}
    size, batch = 0, None
    for position, node in enumerate(program.nodes):
        if node.batch is None or node.batch is not batch:
            live = {value: extent for value, extent in live.items() if last_use[value] >= position}
        batch = node.batch
        for value in (output.storage for output in node.outputs):
            if uses.writer.get(value) is node and value not in uses.results and value.home is home:
                live[value] = _first_gap(list(live.values()), aligned(value.type.nbytes))
                offsets[value] = live[value].start
                size = max(size, live[value].stop)
    return Workspace(offsets, size)


def _first_gap(taken: list[range], size: int) -> range:
    start = 0
    for extent in sorted(taken, key=lambda extent: extent.start):
        if extent.start - start >= size:
            break
        start = max(start, extent.stop)
    return range(start, start + size)
