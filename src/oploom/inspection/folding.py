"""Folds the vertices that repeat from layer to layer into one row."""

import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from oploom.inspection.findings import Vertex


@dataclass(frozen=True, slots=True)
class Row:
    first: Vertex
    name: str
    positions: list[int]
    layers: list[int]
    sources: list[int]
    """The rows that it reads. One that is not above it belongs to the layer before."""


def rows_of(vertices: list[Vertex], fold: bool) -> list[Row]:
    """Vertices share a row if each is its layer's nth with one operator, types and device."""
    members: dict[Hashable, list[int]] = {}
    seen: Counter[Hashable] = Counter()
    for position, vertex in enumerate(vertices):
        kind = vertex.operator, vertex.inputs, vertex.outputs, vertex.device
        seen[kind, vertex.layer] += 1
        key = (kind, seen[kind, vertex.layer]) if fold and vertex.layer is not None else position
        members.setdefault(key, []).append(position)
    row_of = {at: row for row, positions in enumerate(members.values()) for at in positions}

    def row(positions: list[int]) -> Row:
        alike = [vertices[at] for at in positions]
        name = _shared_name([vertex.name for vertex in alike])
        layers = [vertex.layer for vertex in alike if vertex.layer is not None]
        sources = sorted({row_of[source] for vertex in alike for source in vertex.sources})
        return Row(alike[0], name, positions, layers, sources)

    return [row(positions) for positions in members.values()]


def _shared_name(names: list[str]) -> str:
    """With a star for each number that varies."""
    if len({re.sub(r"\d+", "0", name) for name in names}) > 1:
        return f"{names[0]}, ..."
    columns = zip(*(re.split(r"(\d+)", name) for name in names), strict=True)
    return "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)
