"""The graph as an SVG picture: a column as written, and one as it runs, with bars for time.

Nodes stand in the order that they run. An edge that skips some takes a lane on their left.
"""

from typing import Any
from xml.etree import ElementTree

from oploom.inspection import captions, wording
from oploom.inspection.findings import Call, Findings
from oploom.inspection.folding import Row, rows_of
from oploom.inspection.roofline import speed_of

_MARGIN, _TOP = 24, 112
_BOX_HEIGHT, _PITCH, _PADDING = 40, 60, 8
_LANE = 10
_BAR_WIDTH, _BARS_WIDTH = 240, 290
# Text is monospaced, so that its width is known without a font at hand.
_FONT = "Menlo, Consolas, 'DejaVu Sans Mono', monospace"
_FONT_SIZE, _CHARACTER = 12, 7.3
_LONGEST_TEXT = 40
_INK, _FAINT, _BAR = "#1f2933", "#616e7c", "#3b82f6"

_EDGES_NOTE = "A stack repeats in each of its layers. A dashed edge leads to the next layer."


def as_svg(findings: Findings, fold: bool) -> str:
    written, running = rows_of(findings.written, fold), rows_of(findings.nodes, fold)
    canvas = _Canvas()
    canvas.text(_MARGIN, 32, findings.title, font_weight="bold")
    canvas.text(_MARGIN, 52, wording.limits_note(findings), fill=_FAINT)
    right = _draw_column(canvas, findings, written, _MARGIN, "As written")
    right = _draw_column(canvas, findings, running, right + 2 * _MARGIN, "As it runs")
    for number, call in enumerate(findings.calls):
        _draw_bars(canvas, findings, call, running, right + _MARGIN + number * _BARS_WIDTH)
    bottom = _top(max(len(written), len(running)))
    canvas.text(_MARGIN, bottom + 8, _EDGES_NOTE, fill=_FAINT)
    canvas.text(_MARGIN, bottom + 26, wording.WIDER_NOTE, fill=_FAINT)
    return canvas.finish(right + _MARGIN + len(findings.calls) * _BARS_WIDTH, bottom + 2 * _MARGIN)


class _Canvas:
    def __init__(self) -> None:
        self._root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
        self._root.attrib |= {"font-family": _FONT, "font-size": str(_FONT_SIZE), "fill": _INK}
        self._text_end = 0
        self.add("rect", width="100%", height="100%", fill="white")
        size = {"markerWidth": 7, "markerHeight": 6, "markerUnits": "userSpaceOnUse"}
        arrow = self.add("marker", id="arrow", refX=7, refY=3, orient="auto", **size)
        ElementTree.SubElement(arrow, "path", d="M0 0L7 3L0 6z", fill=_FAINT)

    def add(self, tag: str, **attributes: Any) -> ElementTree.Element:
        named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        return ElementTree.SubElement(self._root, tag, named)

    def text(self, x: int, y: int, content: str, **attributes: Any) -> None:
        self.add("text", x=x, y=y, **attributes).text = shown = wording.printable(content)
        if "text_anchor" not in attributes:
            self._text_end = max(self._text_end, x + _width(shown))

    def edge(self, path: str, **attributes: Any) -> None:
        self.add("path", d=path, fill="none", stroke=_FAINT, marker_end="url(#arrow)", **attributes)

    def finish(self, width: int, height: int) -> str:
        width = max(width, self._text_end + _MARGIN)
        size = {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
        self._root.attrib |= size
        ElementTree.indent(self._root)
        return ElementTree.tostring(self._root, encoding="unicode") + "\n"


def _draw_column(canvas: _Canvas, findings: Findings, rows: list[Row], x: int, title: str) -> int:
    """Give its right edge."""
    edges = [(source, target) for target, row in enumerate(rows) for source in row.sources]
    lanes = _lanes([(source, target) for source, target in edges if target != source + 1])
    left = x + _LANE * (max(lanes.values(), default=0) + 2)
    lines = [f"{start}   {end}" for row in rows for start, end in _lines(row)]
    width = max(map(_width, lines), default=_width(title)) + 2 * _PADDING

    canvas.text(left, _TOP - 16, title, font_weight="bold")
    for number, row in enumerate(rows):
        _draw_box(canvas, row, left, _top(number), width, captions.colour(findings, row))
    for source, target in edges:
        if (lane := lanes.get((source, target))) is None:
            canvas.edge(f"M{left + width // 2} {_top(source) + _BOX_HEIGHT}V{_top(target)}")
        else:
            start, end = _top(source) + _BOX_HEIGHT - 10, _top(target) + 10
            path = f"M{left} {start}H{left - _LANE * (lane + 2)}V{end}H{left}"
            canvas.edge(path, stroke_dasharray="4 3" if target <= source else "none")
    return left + width


def _draw_box(canvas: _Canvas, row: Row, x: int, y: int, width: int, fill: str) -> None:
    for offset in (4, 0) if len(row.positions) > 1 else (0,):
        size = {"width": width, "height": _BOX_HEIGHT, "rx": 5}
        box = canvas.add("rect", x=x + offset, y=y + offset, fill=fill, stroke=_FAINT, **size)
    types = f"{', '.join(row.first.inputs)} -> {', '.join(row.first.outputs)}"
    ElementTree.SubElement(box, "title").text = wording.printable(f"{row.name}: {types}")
    for baseline, weight, (start, end) in zip(
        (16, 32), ("bold", "normal"), _lines(row), strict=True
    ):
        canvas.text(x + _PADDING, y + baseline, start, font_weight=weight)
        canvas.text(x + width - _PADDING, y + baseline, end, fill=_FAINT, text_anchor="end")


def _draw_bars(canvas: _Canvas, findings: Findings, call: Call, rows: list[Row], x: int) -> None:
    speeds = [speed_of(findings, call, row.positions) for row in rows]
    longest = max((speed.seconds for speed in speeds), default=0) or 1
    heading = f"{call.name}: {wording.duration(call.seconds)}"
    canvas.text(x, _TOP - 16, heading, font_weight="bold")
    for number, speed in enumerate(speeds):
        y, width = _top(number), max(1, round(_BAR_WIDTH * speed.seconds / longest))
        canvas.add("rect", x=x, y=y + 2, width=width, height=8, fill=_BAR)
        time = wording.duration(speed.seconds), wording.part_of_call(speed, call)
        canvas.text(x, y + 24, ", ".join(filter(None, time)))
        achieved = wording.rate(speed), wording.share_of_limit(speed)
        canvas.text(x, y + 38, ", ".join(filter(None, achieved)), fill=_FAINT)


def _lanes(edges: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """Edges that leave a row in one direction share a lane. Short ones keep to the inside."""
    bundles: dict[tuple[int, bool], list[int]] = {}
    for source, target in edges:
        bundles.setdefault((source, target > source), []).append(target)

    def span(bundle: tuple[int, bool]) -> range:
        # In half rows: an edge leaves from the lower half of a box, and enters the upper.
        ends = [2 * bundle[0] + 1, *(2 * target for target in bundles[bundle])]
        return range(min(ends), max(ends) + 1)

    taken: list[set[int]] = [set() for _ in bundles]
    lanes: dict[tuple[int, int], int] = {}
    for bundle in sorted(bundles, key=lambda bundle: len(span(bundle))):
        lane = next(at for at, used in enumerate(taken) if used.isdisjoint(span(bundle)))
        taken[lane].update(span(bundle))
        lanes |= {(bundle[0], target): lane for target in bundles[bundle]}
    return lanes


def _lines(row: Row) -> list[tuple[str, str]]:
    """The start and the end of each line of its box."""
    pairs = (row.first.operator, captions.place(row)), (row.name, captions.result(row))
    return [(_shortened(start), _shortened(end)) for start, end in pairs]


def _shortened(text: str) -> str:
    text = wording.printable(text)
    return text if len(text) <= _LONGEST_TEXT else f"...{text[3 - _LONGEST_TEXT :]}"


def _width(text: str) -> int:
    return round(len(text) * _CHARACTER)


def _top(row: int) -> int:
    return _TOP + row * _PITCH
