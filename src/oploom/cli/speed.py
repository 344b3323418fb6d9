"""Times a reply as its reader sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oploom.api import Delta, Usage


@dataclass(frozen=True, slots=True)
class Speed:
    """Rates in tokens a second. A reply that ends at its first token has no decode rate."""

    usage: Usage
    prefill: float
    decode: float | None

    def __str__(self) -> str:
        cached = f" ({self.usage.cached_tokens} cached)" if self.usage.cached_tokens else ""
        line = (
            f"prompt: {self.usage.prompt_tokens} tokens{cached}, {self.prefill:.0f} tokens/s; "
            f"reply: {self.usage.completion_tokens} tokens"
        )
        return line if self.decode is None else f"{line}, {self.decode:.1f} tokens/s"


def read_timed(
    stream: Iterable[Delta], on_delta: Callable[[Delta], object] = lambda delta: None
) -> Speed:
    """Read a stream to its end."""
    started = perf_counter()
    arrivals = []
    for delta in stream:
        arrivals.append(perf_counter())
        on_delta(delta)
    assert delta.usage is not None
    # The first delta comes from the prefill, and each later one holds a decoded token.
    steps = len(arrivals) - 1
    return Speed(
        delta.usage,
        prefill=(delta.usage.prompt_tokens - delta.usage.cached_tokens) / (arrivals[0] - started),
        decode=steps / (arrivals[-1] - arrivals[0]) if steps else None,
    )
