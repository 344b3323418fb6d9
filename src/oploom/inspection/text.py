"""The findings as tables."""

from collections import Counter
from collections.abc import Iterator

from rich.filesize import decimal

from oploom.inspection import wording
from oploom.inspection.findings import Call, Findings, Vertex
from oploom.inspection.folding import Row, rows_of
from oploom.inspection.roofline import speed_of


def as_text(findings: Findings, fold: bool) -> str:
    rows = rows_of(findings.nodes, fold)
    speeds = [speed_of(findings, call, row.positions) for call in findings.calls for row in rows]
    notes = [wording.WIDER_NOTE] * any(map(wording.is_understated, speeds))
    sections = [
        [findings.title],
        _fusion(findings),
        _placement(findings),
        _memory(findings),
        *(_times(findings, call, rows) for call in findings.calls),
        [wording.limits_note(findings), *notes],
    ]
    return "\n\n".join("\n".join(map(wording.printable, lines)) for lines in sections) + "\n"


def _fusion(findings: Findings) -> Iterator[str]:
    before, after = (
        Counter(vertex.operator for vertex in side) for side in (findings.written, findings.nodes)
    )
    yield (
        f"Nodes: {_node_count(findings.written)} as written, "
        f"{_node_count(findings.nodes)} in each call after fusion. "
        f"Kernels that ran once, for constants: {findings.setup_kernels}."
    )
    rows = [[name, str(before[name] or "-"), str(after[name] or "-")] for name in before | after]
    yield from _table(["operator", "written", "run"], rows, text_columns=1)


def _placement(findings: Findings) -> Iterator[str]:
    rows = []
    for device in dict.fromkeys(vertex.device for vertex in findings.nodes):
        own = [vertex for vertex in findings.nodes if vertex.device == device]
        layers = wording.ranges(vertex.layer for vertex in own if vertex.layer is not None)
        rows.append([str(device), layers, str(_node_count(own))])
    return _table(["device", "layers", "nodes"], rows, text_columns=2)


def _memory(findings: Findings) -> Iterator[str]:
    memory = findings.memory
    sizes = {
        "packed weights": memory.packed_weights,
        "constants used as stored": memory.other_constants,
        "KV cache for each token": memory.kv_cache_per_token,
        "KV cache and other state, reserved": memory.state,
    }
    rows = [[name, decimal(size)] for name, size in sizes.items() if size]
    rows.append(["workspace", decimal(memory.workspace)])
    rows.append(["  if none of it were reused", decimal(memory.workspace_without_reuse)])
    return _table(["memory", "size"], rows, text_columns=1)


def _times(findings: Findings, call: Call, rows: list[Row]) -> Iterator[str]:
    is_spread = len({row.first.device for row in rows}) > 1

    def cells(row: Row) -> list[str]:
        speed, vertex = speed_of(findings, call, row.positions), row.first
        return [
            vertex.operator,
            row.name,
            wording.ranges(row.layers),
            str(vertex.device) if is_spread else "",
            wording.duration(speed.seconds / len(row.positions)),
            wording.duration(speed.seconds),
            wording.part_of_call(speed, call),
            wording.rate(speed),
            wording.share_of_limit(speed),
        ]

    yield f"{wording.call_heading(call)}; its kernels: {wording.duration(call.kernel_seconds)}"
    headings = ["operator", "node", "layers", "device", "each", "all", "part", "speed", "limit"]
    yield from _table(headings, [cells(row) for row in rows], text_columns=4)


def _node_count(vertices: list[Vertex]) -> int:
    return sum(vertex.node_count for vertex in vertices)


def _table(headings: list[str], rows: list[list[str]], text_columns: int) -> Iterator[str]:
    lines = [[wording.printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    filled = [at for at in range(len(headings)) if any(row[at] for row in rows)]
    for line in lines:
        yield "  ".join(
            line[at].ljust(widths[at]) if at < text_columns else line[at].rjust(widths[at])
            for at in filled
        ).rstrip()
