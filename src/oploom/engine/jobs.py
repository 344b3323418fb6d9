"""A sequence that somebody waits for."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from oploom.engine.scheduler import Sequence
from oploom.tensor import Array


@dataclass(slots=True)
class Timing:
    """Values of `time.perf_counter`."""

    queued: float | None = None
    first_token: float | None = None
    last_token: float | None = None


class Job(Sequence):
    """The engine's thread adds to `results` and ends the job. Its reader does the rest."""

    def __init__(self, tokens: list[int], wanted: int) -> None:
        super().__init__(tokens, wanted)
        self.results: deque[Any] = deque()
        self.timing = Timing()
        self.error: Exception | None = None
        self.is_done = False
        self.wake: Callable[[], object] | None = None
        """Set while a reader waits."""
        self.wakes_early = True
        """Whether that reader wants each result as it comes."""

    def read(self, logits: Array, position: int) -> None:
        """Take the logits after known tokens, from `position` on."""
        raise NotImplementedError

    def end(self, error: Exception | None = None) -> None:
        if not self.is_done:
            self.error, self.is_done = error, True
            self.notify()

    def notify(self) -> None:
        if (wake := self.wake) and (self.wakes_early or self.is_done):
            wake()


class Scoring(Job):
    """Gives the logits of its tokens from `wanted` on."""

    def read(self, logits: Array, position: int) -> None:
        self.results.extend(logits.copy())
