"""The work that every contender is timed on."""

from dataclasses import dataclass
from typing import Literal

WARM_UP_TOKENS = 32


@dataclass(frozen=True)
class Workload:
    """A prompt of `tokens` tokens read at once, or `tokens` steps of one token for each stream."""

    kind: Literal["prefill", "decode", "batch"]
    tokens: int
    streams: int = 1
    untimed_prompt_tokens: int = 4

    @property
    def total_tokens(self) -> int:
        return self.tokens * self.streams

    def __str__(self) -> str:
        if self.kind == "batch":
            return f"{self.streams} at once"
        return f"{self.kind} {self.tokens}"
