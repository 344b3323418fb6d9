"""The findings, in each of the forms that they can take."""

from dataclasses import asdict
from typing import Any

from oploom.inspection.dot import as_dot
from oploom.inspection.findings import Call, Findings
from oploom.inspection.roofline import speed_of
from oploom.inspection.svg import as_svg
from oploom.inspection.text import as_text
from oploom.inspection.trace import as_trace


class Report(Findings):
    """Made by `oploom.inspect`. With `fold`, a node that repeats in many layers is shown once."""

    def text(self, *, fold: bool = True) -> str:
        return as_text(self, fold)

    def svg(self, *, fold: bool = True) -> str:
        """A picture that needs no other file or program."""
        return as_svg(self, fold)

    def dot(self, *, fold: bool = True) -> str:
        """The same graph, for Graphviz."""
        return as_dot(self, fold)

    def trace(self) -> dict[str, Any]:
        """Saved as JSON, it opens in Perfetto."""
        return as_trace(self)

    def as_dict(self) -> dict[str, Any]:
        """Everything, unfolded, ready for JSON."""
        return asdict(self) | {"calls": [self._call_as_dict(call) for call in self.calls]}

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Report of {self.title}>"

    def _call_as_dict(self, call: Call) -> dict[str, Any]:
        costs = [
            asdict(cost) | asdict(speed_of(self, call, [at])) for at, cost in enumerate(call.costs)
        ]
        return asdict(call) | {"costs": costs}
