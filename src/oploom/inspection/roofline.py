"""Sets a node's speed beside the limit that bounds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from oploom.inspection.findings import Call, Findings, Work


@dataclass(frozen=True, slots=True)
class Speed:
    """Of one or more vertices together. What is not known is None."""

    seconds: float
    gops: float | None = None
    gb_per_s: float | None = None
    bound: Literal["int8", "read"] | None = None
    """The limit at which the work would take longer."""
    share_of_limit: float | None = None
    is_int8: bool = False
    """Wider arithmetic cannot reach the int8 limit, so its share of that understates it."""


def speed_of(findings: Findings, call: Call, positions: Sequence[int]) -> Speed:
    seconds = sum(call.costs[at].seconds for at in positions)
    work = Work.total([call.costs[at].work for at in positions])
    if not work or not work.bytes or seconds <= 0:
        return Speed(seconds)
    gops, gb_per_s = work.operations / seconds / 1e9, work.bytes / seconds / 1e9
    limits = findings.limits
    if not limits or any(findings.nodes[at].device != "cpu" for at in positions):
        return Speed(seconds, gops, gb_per_s, is_int8=work.is_int8)
    of_int8, of_read = gops / limits.int8_gops, gb_per_s / limits.read_gb_per_s
    bound: Literal["int8", "read"] = "int8" if of_int8 > of_read else "read"
    return Speed(seconds, gops, gb_per_s, bound, max(of_int8, of_read), work.is_int8)
