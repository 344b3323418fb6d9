"""The work that every contender is timed on."""

from dataclasses import dataclass
from typing import Literal

WARM_UP_TOKENS = 32


@dataclass(frozen=True)
class Workload:
    """A prompt of `tokens` tokens read at once, or `tokens` steps of one token each."""

    kind: Literal["prefill", "decode"]
    tokens: int

    def __str__(self) -> str:
        return f"{self.kind} {self.tokens}"
