"""Decides which tokens of which sequences the next step computes. It knows only integers."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    wanted: int
    """The first position whose logits are still needed. Those before it may come from a cache."""
    computed: int = 0
    """How many of the tokens the layers' state holds."""
    reused: int | None = None
    """How many came from the cache when it was first admitted."""
    pages: list[int] = field(default_factory=list)
    shared: int = 0
    """How many of the computed tokens are on offer to other sequences."""

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed


@dataclass(slots=True)
class Chunk:
    """Tokens of one sequence from position `start` on. The last `outputs` of them get logits."""

    tokens: list[int]
    start: int
    pages: list[int]
    outputs: int


class LayerState(Protocol):
    """What the layers remember of each sequence. The scheduler knows no more of it than this."""

    def reusable(self, sequence: Sequence) -> int:
        """How many tokens `attach` would restore now."""

    def attach(self, sequence: Sequence, spare: int) -> bool:
        """Restore a cached prefix and make room for the rest, if `spare` others can still grow."""

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Make room for so many tokens, or change nothing."""

    def advance(self, sequence: Sequence, count: int) -> None:
        """Keep so many more of the tokens that a step computed. Any after them were bad guesses."""

    def detach(self, sequence: Sequence, is_sound: bool = True) -> None:
        """Free its room. What it computed stays cached, unless it is in doubt."""


@dataclass(frozen=True, slots=True)
class StepLimits:
    tokens: int
    outputs: int
    mixed_tokens: int
    """The most prompt tokens in a step that replies are waiting for."""


# Waiting a step for a neighbour's result pays once it spares this many tokens.
_WORTH_SHARING = 32

S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    """Sequences are admitted in order of arrival, and only the youngest is ever preempted.

    So the oldest advances in every step, provided that any one sequence fits in the state alone.
    """

    def __init__(self, state: LayerState, limits: StepLimits) -> None:
        # A queue that any member can leave at once, as thousands may be cancelled together.
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.running: list[S] = []
        self.preemptions = 0
        self._state = state
        self._limits = limits
        self._chunks: dict[S, Chunk] = {}
        self._tokens_left = self._outputs_left = 0

    @property
    def room(self) -> int:
        """For guesses, in the step that was last scheduled."""
        return min(self._tokens_left, self._outputs_left)

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S, is_sound: bool = True) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence in self.running:
            self.running.remove(sequence)
            self._state.detach(sequence, is_sound)

    def schedule(self) -> dict[S, Chunk]:
        """A token of every reply, then parts of prompts."""
        self._chunks = {}
        self._tokens_left, self._outputs_left = self._limits.tokens, self._limits.outputs
        preemptions, prefilling = self.preemptions, []
        for sequence in self.running:  # Preemption shortens the list from its end.
            if sequence.remaining > 1:
                prefilling.append(sequence)
            elif self._make_room(sequence):
                self._take(sequence)
        if not prefilling and not self.waiting:
            return self._chunks

        if self._chunks:
            self._tokens_left = min(self._tokens_left, self._limits.mixed_tokens)
        may_admit = self.preemptions == preemptions
        if prefilling and may_admit:
            # A short prompt need not wait for the end of a long one.
            half = self._tokens_left // 2
            while self.waiting and self._unknown(self._first()) <= self._tokens_left - half:
                if self._outputs_left <= self._limits.outputs // 2 or not self._admit():
                    break
        for sequence in prefilling:
            if sequence in self.running:
                self._take(sequence)
        while may_admit and self.waiting and self._tokens_left and self._outputs_left:
            may_admit = self._admit()
        return self._chunks

    def extend(self, sequence: S, guesses: list[int]) -> None:
        """Add guesses at what follows a chunk that ends its sequence, as far as there is room."""
        guesses = guesses[: self.room]
        if self._state.reserve(sequence, len(sequence.tokens) + len(guesses)):
            chunk = self._chunks[sequence]
            chunk.tokens += guesses
            chunk.outputs += len(guesses)
            self._tokens_left -= len(guesses)
            self._outputs_left -= len(guesses)

    def _take(self, sequence: S) -> None:
        start = sequence.computed
        first_output = max(start, sequence.wanted)
        end = min(
            len(sequence.tokens), start + self._tokens_left, first_output + self._outputs_left
        )
        if end > start:
            outputs = max(0, end - first_output)
            chunk = Chunk(sequence.tokens[start:end], start, sequence.pages, outputs)
            self._chunks[sequence] = chunk
            self._tokens_left -= end - start
            self._outputs_left -= outputs

    def _make_room(self, sequence: S) -> bool:
        while not self._state.reserve(sequence, len(sequence.tokens)):
            youngest = self.running.pop()
            self._state.detach(youngest)
            self.add(youngest)
            self.waiting.move_to_end(youngest, last=False)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _admit(self) -> bool:
        sequence = self._first()
        if len(self.running) >= self._limits.outputs or self._is_about_to_be_cached(sequence):
            return False
        if not self._state.attach(sequence, spare=len(self.running)):
            return False
        if sequence.reused is None:
            sequence.reused = sequence.computed
        self.running.append(sequence)
        del self.waiting[sequence]
        self._take(sequence)
        return True

    def _first(self) -> S:
        return next(iter(self.waiting))

    def _unknown(self, sequence: S) -> int:
        return len(sequence.tokens) - self._state.reusable(sequence)

    def _is_about_to_be_cached(self, sequence: S) -> bool:
        others = [other for other in self.running if other.remaining > 1]
        end = self._state.reusable(sequence) + _WORTH_SHARING if others else 0
        prefix = sequence.tokens[:end]
        return end <= sequence.wanted and any(other.tokens[:end] == prefix for other in others)
