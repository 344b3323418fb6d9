"""How figures and names are spelled, in text and in pictures."""

import itertools
from collections.abc import Iterable

from oploom.inspection.findings import Call, Findings
from oploom.inspection.roofline import Speed

WIDER_NOTE = "* Its arithmetic is wider than int8, so it cannot reach the int8 limit."


def printable(text: str) -> str:
    """Names come from users, and neither a terminal nor XML can be given control characters."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def ranges(numbers: Iterable[int]) -> str:
    """Such as "0-3,7"."""
    spans = []
    for _, run in itertools.groupby(enumerate(sorted(set(numbers))), lambda at: at[1] - at[0]):
        first, *rest = (number for _, number in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(spans)


def rate(speed: Speed) -> str:
    if speed.gops and speed.bound != "read":
        return f"{speed.gops:,.1f} GOPS"
    return f"{speed.gb_per_s:,.1f} GB/s" if speed.gb_per_s else ""


def share_of_limit(speed: Speed) -> str:
    if speed.share_of_limit is None:
        return ""
    return f"{speed.share_of_limit:.0%} of {speed.bound}{'*' * is_understated(speed)}"


def is_understated(speed: Speed) -> bool:
    return speed.bound == "int8" and not speed.is_int8


def part_of_call(speed: Speed, call: Call) -> str:
    return f"{speed.seconds / call.kernel_seconds:.1%}" if call.kernel_seconds else ""


def call_heading(call: Call) -> str:
    sizes = ", ".join(f"{name} {size}" for name, size in call.sizes.items())
    return f"{call.name}{f' ({sizes})' if sizes else ''}: {duration(call.seconds)}"


def limits_note(findings: Findings) -> str:
    note = f"Times are medians of {findings.rounds}."
    if limits := findings.limits:
        note += f" Limits: int8 {limits.int8_gops:,.0f} GOPS, read {limits.read_gb_per_s:.1f} GB/s."
        note += " Data in a CPU cache can pass the read limit."
    return note
