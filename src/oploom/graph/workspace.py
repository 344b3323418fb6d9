"""Lays the intermediates of a program out in one buffer."""

from dataclasses import dataclass

from oploom.graph.program import Program, Uses, Value

ALIGNMENT = 64


@dataclass(frozen=True, slots=True)
class Workspace:
    offsets: dict[Value, int]
    size: int


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan_workspace(program: Program) -> Workspace:
    """Give each intermediate the lowest free offset, from its writer to its last reader."""
    uses = Uses(program)
    last_use = {value.storage: node for node in program.nodes for value in node.operands}
    offsets: dict[Value, int] = {}
    live: dict[Value, range] = {}
    size = 0
    for node in program.nodes:
        for value in node.outputs:
            if uses.writer.get(value) is node and value not in uses.results:
                live[value] = _first_gap(list(live.values()), aligned(value.type.nbytes))
                offsets[value] = live[value].start
                size = max(size, live[value].stop)
        live = {value: extent for value, extent in live.items() if last_use[value] is not node}
    return Workspace(offsets, size)


def _first_gap(taken: list[range], size: int) -> range:
    start = 0
    for extent in sorted(taken, key=lambda extent: extent.start):
        if extent.start - start >= size:
            break
        start = max(start, extent.stop)
    return range(start, start + size)
