"""The choice of a token from a row of logits, in a few passes and with no sort."""

from collections.abc import Iterator
from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import loop, repeat, vectors, when
from oploom.devices.cpu.jit.maths import (
    LOG2_E,
    any_lane,
    ceil_div,
    exp2,
    fold,
    log,
    max_lanes,
    round_up,
    sum_lanes,
)
from oploom.devices.cpu.jit.memory import Pointer, Scratch, Var
from oploom.devices.cpu.jit.values import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    LANES,
    U16,
    U32,
    Index,
    Value,
    constant,
    lane_numbers,
    lanes_below,
    maximum,
    minimum,
    select,
    traced,
)
from oploom.devices.cpu.kernel import Kernel, Operand
from oploom.devices.cpu.kernels.ranking import keep_largest
from oploom.devices.cpu.targets import Target
from oploom.ops.sampling import COLDEST, FAILED, LATEST, Choice, scramble

_INFINITY = float("inf")
_LIGHTEST = 2.0**-126


@dataclass(frozen=True)
class SampleRows(Kernel):
    """The operands are those of Sample. A task makes one choice."""

    def task_count(self, *operands: Operand) -> Index:
        return operands[1].length

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        logits, choices, words, tokens = operands
        choice = choices.row(index)
        row = _Row(logits.row_size, choice, words, scratch)
        tokens.data[index] = FAILED
        with when((choice[Choice.ROW] >= 0) & (choice[Choice.ROW] < logits.length.to(F64))):
            is_sound = row.load(logits.row(choice[Choice.ROW].to(I64)))
            row.add_biases()
            row.penalize()
            best, is_sound = row.best(is_sound)
            is_greedy = ~(choice[Choice.TEMPERATURE] > 0)
            with when(is_sound & is_greedy):
                tokens.data[index] = row.find(best)
            with when(is_sound & ~is_greedy):
                tokens.data[index] = row.draw(row.weigh(best))


class _Row:
    """The scores of one choice, which `weigh` turns into weights."""

    def __init__(self, size: int, choice: Pointer, words: Operand, scratch: Scratch) -> None:
        self._size, self._padded = size, round_up(size, LANES)
        self._choice, self._words = choice, words
        self._scores = scratch.take(F32, self._padded)
        self._spare = scratch.take(I64, size)

    def load(self, logits: Pointer) -> Value:
        """Copy the logits under the mask, and say whether none is NaN."""
        start, end = self._span(Choice.MASK)
        is_masked = end - start >= ceil_div(self._size, 32)
        mask, lane_bits = (self._words.data + start).view(U16), constant(1, I32) << lane_numbers()
        has_nan = Var(constant(0, BOOL, LANES))
        for at, count in vectors(self._size):
            x = select(lanes_below(count), logits.load(at, count), -_INFINITY)
            has_nan.value |= x.ne(x)
            self._scores.store(at, x)
        with when(is_masked), loop(0, self._padded, LANES) as at:
            is_allowed = (mask[at // LANES].to(I32) & lane_bits).ne(0)
            self._scores.store(at, select(is_allowed, self._scores.load(at), -_INFINITY))
        return ~any_lane(has_nan.value)

    def add_biases(self) -> None:
        for at, token in self._tokens(Choice.BIASES, step=2):
            self._scores[token] += self._words.data.view(F32)[at + 1]

    def penalize(self) -> None:
        counts = self._spare
        for _, token in self._tokens(Choice.HISTORY):
            counts[token] = 0
        for _, token in self._tokens(Choice.REPLY):
            counts[token] += 1
        factor = self._real(Choice.REPETITION_PENALTY)
        presence, frequency = map(self._real, (Choice.PRESENCE_PENALTY, Choice.FREQUENCY_PENALTY))
        for _, token in self._tokens(Choice.HISTORY):
            score, count = self._scores[token], counts[token]
            repeated = select(score < 0, score * factor, score / factor)
            lowered = repeated - select(count > 0, presence, 0.0) - frequency * count.to(F32)
            # A negative count marks a token that has had its penalty.
            self._scores[token], counts[token] = select(count < 0, score, lowered), -1

    def best(self, is_sound: Value) -> tuple[Value, Value]:
        """The highest score, and whether the row can still be chosen from."""
        peak, has_nan = Var(constant(-_INFINITY, F32, LANES)), Var(constant(0, BOOL, LANES))
        for _, x in self._vectors():
            peak.value = maximum(x, peak.value)
            has_nan.value |= x.ne(x)
        best = max_lanes(peak.value)
        return best, is_sound & ~any_lane(has_nan.value) & (abs(best) < _INFINITY)

    def find(self, score: Value) -> Value:
        """The first token with a score that the row is known to hold."""
        at = Var(0)
        with repeat(lambda: ~any_lane(self._scores.load(at.value).eq(score))):
            at.value += LANES
        return _first(self._scores.load(at.value).eq(score), at.value)

    def weigh(self, best: Value) -> Value:
        """Apply the temperature and top-k. Give the total weight."""
        least, top_k = Var(-_INFINITY), self._choice[Choice.TOP_K]
        with when((top_k >= 1) & (top_k < self._size)):
            least.value = keep_largest(self._scores, self._size, self._spare, top_k.to(I64))
        factor = LOG2_E / maximum(self._real(Choice.TEMPERATURE), COLDEST)
        total = Var(constant(0, F32, LANES))
        for at, x in self._vectors():
            weight = select(x >= least.value, exp2((x - best) * factor, at_most_zero=True), 0.0)
            self._scores.store(at, weight)
            total.value += weight
        return sum_lanes(total.value)

    def draw(self, total: Value) -> Value:
        """Where the nucleus ends is never worked out.

        If the race's winner lies outside it, so do all lighter tokens, and the rest race again.
        """
        top_p = self._real(Choice.TOP_P)
        # All lighter tokens together fall short of the weight that top-p cuts.
        negligible = (1 - top_p) * total * (0.5 / self._size)
        least = maximum(self._real(Choice.MIN_P), maximum(negligible, _LIGHTEST))
        lightest, winner = Var(minimum(least, 1.0)), Var(constant(FAILED, I32))
        is_outside = Var(constant(1, BOOL))
        with repeat(lambda: is_outside.value):
            winner.value = self._race(lightest.value)
            weight, heavier = self._scores[winner.value], Var(constant(0, F32, LANES))
            with when(top_p < 1):
                for _, x in self._vectors():
                    heavier.value += select(x > weight, x, 0.0)
            above = sum_lanes(heavier.value)
            is_outside.value = (above > 0) & (above >= top_p * total)
            lightest.value = (weight.view(I32) + 1).view(F32)
        return winner.value

    def _race(self, lightest: Value) -> Value:
        key = [self._choice[Choice.KEY + i].to(I64).to(U32) for i in range(2)]
        fastest, winner = Var(0.0), Var(constant(0, I32))
        for at, weight in self._vectors():
            with when(any_lane(weight >= lightest)):
                bits = scramble((lane_numbers() + at.to(I32)).view(U32), key)
                uniform = minimum(((bits >> 1).view(I32).to(F32) + 0.5) * 2.0**-31, LATEST)
                # A token's time is at least `uniform`, which spares nearly all the logarithm.
                may_lead = (weight >= lightest) & (weight > fastest.value * uniform)
                with when(any_lane(may_lead)):
                    speeds = select(may_lead, weight / -log(1 - uniform.to(F64)).to(F32), 0.0)
                    speed = max_lanes(speeds)
                    with when(speed > fastest.value):
                        fastest.value, winner.value = speed, _first(speeds.eq(speed), at)
        return winner.value

    def _vectors(self) -> Iterator[tuple[Value, Value]]:
        with loop(0, self._padded, LANES) as at:
            yield at, self._scores.load(at)

    def _tokens(self, column: Choice, step: int = 1) -> Iterator[tuple[Value, Value]]:
        """Emit a loop over the words of a span that are token ids, with the offset of each."""
        start, end = self._span(column)
        with loop(start, end - (step - 1), step) as at:
            token = self._words.index(at)
            with when((token >= 0) & (token < self._size)):
                yield at, token

    def _span(self, column: Choice) -> tuple[Value, Value]:
        length = self._words.length.to(F64)
        start, end = (minimum(maximum(self._choice[column + i], 0), length) for i in range(2))
        return start.to(I64), end.to(I64)

    def _real(self, column: Choice) -> Value:
        return self._choice[column].to(F32)


def _first(lanes: Value, at: Index) -> Value:
    return fold(select(lanes, lane_numbers(), LANES), minimum) + traced(at).to(I32)
