"""What the pictures say of a row, and its colour."""

from oploom.inspection import wording
from oploom.inspection.findings import Findings
from oploom.inspection.folding import Row

_UNPLACED = "#f1f3f5"
_DEVICE_COLOURS = ("#dbeafe", "#fde9c8", "#d9f2df", "#f3ddf5", "#fbdcdc", "#d5f3f3")


def repeats(row: Row) -> str:
    if len(row.layers) > 1:
        return f"layers {wording.ranges(row.layers)}"
    return f"layer {row.layers[0]}" if row.layers else ""


def place(row: Row) -> str:
    return ", ".join(filter(None, [repeats(row), row.first.device]))


def result(row: Row) -> str:
    first, *rest = row.first.outputs or [""]
    return f"{first} +{len(rest)}" if rest else first


def colour(findings: Findings, row: Row) -> str:
    if row.first.device is None:
        return _UNPLACED
    devices = list(dict.fromkeys(vertex.device for vertex in findings.nodes))
    return _DEVICE_COLOURS[devices.index(row.first.device) % len(_DEVICE_COLOURS)]
