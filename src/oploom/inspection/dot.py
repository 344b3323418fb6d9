"""The graph in Graphviz's language."""

from collections.abc import Iterator

from oploom.inspection import captions, wording
from oploom.inspection.findings import Findings
from oploom.inspection.folding import Row, rows_of
from oploom.inspection.roofline import speed_of

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def as_dot(findings: Findings, fold: bool) -> str:
    heading = _quoted(findings.title, wording.limits_note(findings), wording.WIDER_NOTE)
    lines = [
        "digraph plan {",
        f"  label={heading}; labelloc=t;",
        '  node [shape=box, style="rounded,filled"];',
        *_cluster(findings, "written", "As written", rows_of(findings.written, fold)),
        *_cluster(findings, "running", "As it runs", rows_of(findings.nodes, fold)),
        "}",
    ]
    return "\n".join(lines) + "\n"


def _cluster(findings: Findings, prefix: str, title: str, rows: list[Row]) -> Iterator[str]:
    yield f"  subgraph cluster_{prefix} {{"
    yield f"    label={_quoted(title)};"
    for number, row in enumerate(rows):
        about = row.first.operator, row.name, captions.result(row), captions.place(row)
        label = _quoted(*about, *(_times(findings, row) if row.first.device else ()))
        yield f'    {prefix}{number} [label={label}, fillcolor="{captions.colour(findings, row)}"];'
        for source in row.sources:
            to_next_layer = " [style=dashed, constraint=false]" if source >= number else ""
            yield f"    {prefix}{source} -> {prefix}{number}{to_next_layer};"
    yield "  }"


def _times(findings: Findings, row: Row) -> Iterator[str]:
    for call in findings.calls:
        speed = speed_of(findings, call, row.positions)
        figures = wording.duration(speed.seconds), wording.share_of_limit(speed)
        yield f"{call.name}: {', '.join(filter(None, figures))}"


def _quoted(*lines: str) -> str:
    escaped = "\\n".join(wording.printable(line).translate(_ESCAPES) for line in lines if line)
    return f'"{escaped}"'
