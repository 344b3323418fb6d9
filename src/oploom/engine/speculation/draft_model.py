"""Guesses made by a smaller model with the same vocabulary."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter

from oploom.engine.reply import Reply
from oploom.engine.runner import Runner
from oploom.engine.sampling import Choices
from oploom.engine.scheduler import Chunk, Sequence
from oploom.engine.speculation.costs import StepCosts
from oploom.engine.speculation.tally import Tally
from oploom.ops.sampling import FAILED

_LEVELS = 10
# While it is not used, its record and its cost fade, so that now and then it gets another try.
_FADING = 0.995


@dataclass(eq=False)
class Draft:
    """A reply as the small model sees it. `sequence` has the reply's own list of tokens."""

    reply: Reply
    sequence: Sequence
    start: int = 0
    """The position of the first guess."""
    guesses: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    tallies: list[Tally] = field(default_factory=list)


class DraftModel:
    """It reads a reply only when it is asked to guess, so it costs nothing under load."""

    def __init__(self, runner: Runner, target: Runner) -> None:
        self.record = Tally(0.7, 6, 0.98)
        self._runner = runner
        self._vocab_size = min(runner.vocab_size, target.vocab_size)
        self._state = runner.new_state()
        self._costs = StepCosts(runner.limits.outputs)
        self._size = runner.weight_bytes / target.weight_bytes
        self._drafts: dict[Reply, Draft] = {}
        self._by_confidence = [Tally((i + 0.5) / _LEVELS, 8, 0.99) for i in range(_LEVELS)]

    def seconds(self, tokens: int, target: StepCosts) -> float:
        # The first step may compile kernels and read weights from disk, so it is not the measure.
        self._costs.unit = self._costs.unit or self._size * target.unit
        return self._costs.seconds(tokens)

    def open(self, reply: Reply) -> Draft:
        """The reply's draft, with no guesses. Earlier ones are scored, and kept if right."""
        if (draft := self._drafts.get(reply)) is None:
            draft = self._drafts[reply] = Draft(reply, Sequence(reply.tokens, 0))
        self._settle(draft)
        draft.start = len(reply.tokens)
        draft.sequence.wanted = draft.start - 1
        return draft

    def unread(self, draft: Draft) -> int:
        sequence = draft.sequence
        return draft.start - (sequence.computed or self._state.reusable(sequence))

    def rest(self) -> None:
        self.record.fade(_FADING)
        self._costs.unit *= _FADING

    def forget(self, reply: Reply, is_sound: bool = True) -> None:
        if draft := self._drafts.pop(reply, None):
            self._settle(draft)
            self._state.detach(draft.sequence, is_sound)

    def deepen(self, drafts: list[Draft]) -> list[Draft]:
        """Add a guess to each draft that can take one, and give those."""
        chunks = {draft: chunk for draft in drafts for chunk in self._next_chunk(draft)}
        if not chunks:
            return []
        started, choices = perf_counter(), Choices()
        for row, draft in enumerate(chunks):
            # It runs the same race as the reply, so they agree as often as can be.
            draft.reply.sampler.add_choices(choices, row, draft.guesses, (), len(draft.guesses))
        logits = self._runner.step(list(chunks.values()))
        tokens = self._runner.choose(logits, choices)
        for draft, chunk in chunks.items():
            if not draft.guesses:
                self._state.advance(draft.sequence, len(chunk.tokens))
        if FAILED in tokens:
            self.record.record(False)
            return []

        entries = self._runner.scorer.score(logits, tokens, 0)
        for draft, entry in zip(chunks, entries, strict=True):
            if entry.token_id < self._vocab_size:
                level = min(int(math.exp(entry.logprob) * _LEVELS), _LEVELS - 1)
                draft.tallies.append(tally := self._by_confidence[level])
                draft.chances.append(tally.rate * (draft.chances[-1] if draft.chances else 1))
                draft.guesses.append(entry.token_id)
        count = sum(len(chunk.tokens) for chunk in chunks.values())
        self._costs.observe(len(chunks), count, perf_counter() - started)
        pairs = zip(chunks, tokens, strict=True)
        return [draft for draft, token in pairs if token < self._vocab_size]

    def _next_chunk(self, draft: Draft) -> Iterator[Chunk]:
        sequence, length = draft.sequence, draft.start + len(draft.guesses)
        if length > self._runner.context or not self._has_room(sequence, length):
            return
        if draft.guesses:
            yield Chunk(draft.guesses[-1:], length - 1, sequence.pages, 1)
        elif max(sequence.tokens[sequence.computed :]) < self._vocab_size:
            limits = self._runner.limits
            # All but the last few tokens go in steps of their own, so that any batch fits.
            while sequence.remaining > limits.tokens // limits.outputs:
                tokens = sequence.tokens[sequence.computed : -1][: limits.tokens]
                self._runner.step([Chunk(tokens, sequence.computed, sequence.pages, 0)])
                self._state.advance(sequence, len(tokens))
            yield Chunk(sequence.tokens[sequence.computed :], sequence.computed, sequence.pages, 1)

    def _has_room(self, sequence: Sequence, length: int) -> bool:
        if not sequence.pages:
            if not self._state.attach(sequence, spare=0):
                return False
            self._runner.copy_pages(self._state.copies)
        return self._state.reserve(sequence, length)

    def _settle(self, draft: Draft) -> None:
        actual, right = draft.sequence.tokens[draft.start :], 0
        for guess, tally, token in zip(draft.guesses, draft.tallies, actual, strict=False):
            tally.record(guess == token)
            self.record.record(guess == token)
            if guess != token:
                break
            right += 1
        # The last guess was never read, and the last token must be read to give the next guess.
        if (kept := min(right, len(draft.guesses) - 1, len(actual) - 1)) > 0:
            self._state.advance(draft.sequence, kept)
        draft.guesses, draft.chances, draft.tallies = [], [], []
