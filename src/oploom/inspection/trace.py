"""The findings in Chrome's trace-event format, which Perfetto opens.

Each call is a track of nested slices: the call, its layers, their nodes, their kernels. Kernels run
one after another, so their median times are laid end to end.
"""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from oploom.inspection.findings import Call, Findings
from oploom.inspection.roofline import speed_of

Event = dict[str, Any]

# Slices must nest exactly. Eighths are whole nanoseconds, and their sums have no rounding error.
_TICKS_PER_MICROSECOND = 8


def as_trace(findings: Findings) -> dict[str, Any]:
    events = [{"ph": "M", "name": "process_name", "tid": 0, "args": {"name": findings.title}}]
    for track, call in enumerate(findings.calls, start=2):
        name = {"ph": "M", "name": "thread_name", "args": {"name": call.name}}
        events += [event | {"tid": track} for event in (name, *_slices(findings, call))]
    return {"traceEvents": [event | {"pid": 1} for event in events], "displayTimeUnit": "ns"}


def _slices(findings: Findings, call: Call) -> Iterator[Event]:
    """Each slice comes before those inside it."""
    starts = list(itertools.accumulate((cost.seconds for cost in call.costs), initial=0.0))
    yield _slice("call", call.name, 0, starts[-1], call.sizes)
    for layer, run in itertools.groupby(enumerate(findings.nodes), lambda each: each[1].layer):
        vertices = dict(run)
        if layer is not None:
            start, end = starts[min(vertices)], starts[max(vertices) + 1]
            yield _slice("layer", f"layer {layer}", start, end, {})
        for at, vertex in vertices.items():
            about = {"node": vertex.name, "device": vertex.device, "outputs": list(vertex.outputs)}
            speed = asdict(speed_of(findings, call, [at]))
            known = {name: value for name, value in speed.items() if value is not None}
            yield _slice("node", vertex.operator, starts[at], starts[at + 1], about | known)
            kernels = call.costs[at].kernels
            edges = [*itertools.accumulate((k.seconds for k in kernels[:-1]), initial=starts[at])]
            for kernel, start, end in zip(
                kernels, edges, [*edges[1:], starts[at + 1]], strict=True
            ):
                yield _slice("kernel", kernel.name, start, end, {})


def _slice(category: str, name: str, start: float, end: float, arguments: Event) -> Event:
    start, end = (
        round(seconds * 1e6 * _TICKS_PER_MICROSECOND) / _TICKS_PER_MICROSECOND
        for seconds in (start, end)
    )
    timing = {"ph": "X", "ts": start, "dur": end - start}
    return {"name": name, "cat": category, **timing, "args": dict(arguments)}
