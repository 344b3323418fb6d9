"""Causal attention over the paged cache.

Keys are taken in spans at fixed positions. Each span gives a query a partial result that depends on
nothing else, and the partials are merged from first to last. So it makes no difference to the bits
whether one task merges them as it goes, as for a prompt, or each span is a task, as in decoding.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import loop, repeat, when
from oploom.devices.cpu.jit.maths import (
    LOG2_E,
    ceil_div,
    exp2,
    max_lanes,
    reciprocal_or_zero,
    scale_to_int,
    sum_lanes,
)
from oploom.devices.cpu.jit.memory import CACHE_LINE, Pointer, Scratch, Var
from oploom.devices.cpu.jit.values import (
    F32,
    I16,
    I64,
    LANES,
    Index,
    Value,
    constant,
    lanes_below,
    maximum,
    minimum,
    select,
)
from oploom.devices.cpu.kernel import STREAMS, Kernel, Operand
from oploom.devices.cpu.kernels.kv_pages import (
    LARGEST_SHORT,
    LARGEST_VALUE,
    HeadEncoder,
    PageFormat,
)
from oploom.devices.cpu.kernels.lookahead import Lookahead
from oploom.devices.cpu.kernels.partials import LOWEST, Partial
from oploom.devices.cpu.kernels.tiles import Matrix, Shorts, tiles
from oploom.devices.cpu.targets import Target
from oploom.ops import PAGE_TOKENS
from oploom.tensor import TensorType

SPAN = 4 * PAGE_TOKENS
SPLIT_TOKENS = 16
"""Up to this many tokens are too few to keep every thread busy, unless each span is a task."""

_TASK_QUERIES = 24
_MERGES_PER_TASK = 256


def partials_type(q: TensorType, page_table: TensorType) -> TensorType:
    """[spans, tokens, heads, partial]: a short context touches only its start."""
    tokens, heads, size = q.max_shape
    spans = ceil_div(page_table.shape[1] * PAGE_TOKENS, SPAN)
    return TensorType(
        (spans, min(tokens, SPLIT_TOKENS), heads, Partial.size(PageFormat(size).padded)), F32
    )


@dataclass(frozen=True)
class AttendPages(Kernel):
    """Inputs: those of PagedAttention, then any angles. Outputs: the result, and the partials.

    There is a task for each token and cache head. That of the first token of a run, a few tokens
    of one sequence, does the work of all, so that they share each load of keys and values.
    """

    scale: float

    def task_count(self, *operands: Operand) -> Index:
        cache, q, positions = operands[:3]
        return q.length * cache.row_shape[0] * _spans_to_split(positions)

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        cache, q, positions, sequences = operands[:4]
        tokens, split_spans = q.length, _spans_to_split(positions)
        row, rest = index % tokens, index // tokens
        run_limit = max(1, _TASK_QUERIES * cache.row_shape[0] // q.row_shape[0])
        sequence = sequences.index(row)
        continues = sequences.index(maximum(row - 1, 0)).eq(sequence) & (row % run_limit > 0)
        with when(~continues):
            end, limit = Var(row + 1), minimum(row - row % run_limit + run_limit, tokens)

            def is_in_run() -> Value:
                following = sequences.index(minimum(end.value, tokens - 1))
                return (end.value < limit) & following.eq(sequence)

            with repeat(is_in_run):
                end.value += 1
            run = _Run(operands, scratch, target, rest // split_spans, row, end.value, run_limit)
            run.attend(self.scale, rest % split_spans, split_spans > 1)


class _Run:
    """The queries of consecutive tokens that share one head of the cache."""

    def __init__(
        self,
        operands: tuple[Operand, ...],
        scratch: Scratch,
        target: Target,
        kv_head: Value,
        first_row: Value,
        end_row: Value,
        most_rows: int,
    ) -> None:
        cache, q, positions, sequences, page_table, *angles, out, partials = operands
        self.cache, self.q, self.positions, self.page_table = cache, q, positions, page_table
        self.angles, self.out, self.partials = angles[0] if angles else None, out, partials
        self.target, self.kv_head, self.first_row, self.end_row = (
            target,
            kv_head,
            first_row,
            end_row,
        )
        self.first_entry = sequences.index(first_row) * page_table.row_size
        self.page = page = PageFormat(q.row_shape[1])
        self.group = q.row_shape[0] // cache.row_shape[0]
        self.count = (end_row - first_row) * self.group

        def rows_of(size: int) -> Matrix:
            return Matrix(scratch.take(F32, most_rows * self.group * size), size * F32.itemsize)

        self.encoder = HeadEncoder(page, scratch)
        self.codes, self.scales = rows_of(page.padded // 2), rows_of(2)
        # A row holds scores, which still lack the query's scale, and later its int16 weights.
        self.scores = rows_of(SPAN + CACHE_LINE // F32.itemsize)
        self.latest, self.merged = (
            rows_of(Partial.size(page.padded)),
            rows_of(Partial.size(page.padded)),
        )
        self.value_scales = scratch.take(F32, SPAN)
        self.streams = scratch.take(I64, STREAMS)

    def attend(self, scale: float, own_span: Value, is_split: Value) -> None:
        keys = Var(0)
        with loop(self.first_row, self.end_row) as row:
            keys.value = maximum(keys.value, self.positions.index(row) + 1)
        for query, row, head in self._queries():
            x, codes = self.q.row(row) + head * self.page.head_size, self.codes[query].view(I16)
            length = self.encoder.by_length(x, self.angles, row, codes)
            self._scales(query)[0] = length * (scale * LOG2_E)
            self._partial(self.merged, query).clear()

        stop = select(is_split, minimum(keys.value, (own_span + 1) * SPAN), keys.value)
        with loop(own_span * SPAN, stop, SPAN) as start:
            count = minimum(keys.value - start, SPAN)
            self._score(start, count)
            for query, row, _ in self._queries():
                self._soften(query, self.positions.index(row) + 1 - start, count)
            self._weigh(start, count, keys.value)
            for query, row, head in self._queries():
                with when(self.positions.index(row) >= start):
                    self._hand_over(query, _stored(self.partials, own_span, row, head), is_split)

        with when(~is_split):
            for query, row, head in self._queries():
                out = self.out.row(row) + head * self.page.head_size
                self._partial(self.merged, query).finish(out, self.page.head_size)

    def _score(self, start: Value, count: Value) -> None:
        page = self.page
        ahead = self._lookahead(start, start + count, page.key_bytes)
        for offset, head in self._pages(start, count):
            for at in range(0, 2 * PAGE_TOKENS, LANES):
                page.key_scales(head).prefetch(at)
            for tile in tiles(Shorts(), self.target, self.count, PAGE_TOKENS // LANES):
                sums, fetch = tile.start(), ahead if tile.is_last else None
                tile.multiply(sums, self.codes, page.keys(head), page.padded // 2, fetch)
                for query, column, total in tile.cells(sums):
                    scaled = total.to(F32) * page.key_scales(head).load(column)
                    self.scores[query].view(F32).store(offset + column, scaled)
            for at in range(0, PAGE_TOKENS, LANES):
                self.value_scales.store(offset + at, page.value_scales(head).load(at))

    def _soften(self, query: Value, visible: Value, count: Value) -> None:
        """Turn a query's scores into int16 weights that include the values' scales."""
        scores, latest = self.scores[query].view(F32), self._partial(self.latest, query)
        visible = maximum(minimum(visible, SPAN), 0)
        query_scale = self._scales(query)[0]

        peak = Var(constant(LOWEST, F32, LANES))
        for at, seen in _visible_vectors(visible):
            peak.value = maximum(peak.value, _hide(scores.load(at), seen, LOWEST))
        top = max_lanes(peak.value)

        weight, scaled, largest = (Var(constant(0, F32, LANES)) for _ in range(3))
        for at, seen in _visible_vectors(visible):
            p = exp2((scores.load(at) - top) * query_scale, at_most_zero=True, rough=True)
            x = _hide(p * self.value_scales.load(at), seen, 0.0)
            scores.store(at, x)
            weight.value += _hide(p, seen, 0.0)
            scaled.value += x
            largest.value = maximum(largest.value, x)

        # Each weight must fit int16, and their products with the values int32.
        step = maximum(
            max_lanes(largest.value) * (1 / LARGEST_SHORT),
            sum_lanes(scaled.value) * (1 / (2**31 // LARGEST_VALUE - SPAN)),
        )
        factor, end = reciprocal_or_zero(step), ceil_div(visible, LANES) * LANES
        with loop(0, end, LANES) as at:
            scores.view(I16).store(at, scale_to_int(scores.load(at), factor).to(I16))
        with loop(end, count, LANES) as at:
            scores.view(I16).store(at, constant(0, I16, LANES))
        latest.peak[0], latest.weight[0] = top * query_scale, sum_lanes(weight.value)
        self._scales(query)[1] = step

    def _weigh(self, start: Value, count: Value, keys: Value) -> None:
        """Sum the values, and meanwhile fetch the keys of the next span."""
        ahead = self._lookahead(start + SPAN, keys, 0)
        for tile in tiles(Shorts(), self.target, self.count, self.page.padded // LANES):
            sums, fetch = tile.start(), ahead if tile.is_last else None
            for offset, head in self._pages(start, count):
                weights = self.scores.shifted(offset=offset * I16.itemsize)
                steps = ceil_div(minimum(count - offset, PAGE_TOKENS), 2)
                tile.multiply(sums, weights, self.page.values(head), steps, fetch)
            for query, column, total in tile.cells(sums):
                self.latest[query].view(F32).store(column, total.to(F32) * self._scales(query)[1])

    def _lookahead(self, start: Value, end: Value, offset: int) -> Lookahead:
        """Each page of a span is a stream."""
        for i in range(STREAMS):
            self.streams[i] = self._head(minimum(start + i * PAGE_TOKENS, end - 1)).address
        return Lookahead(lambda stream: Pointer.at(self.streams[stream]), offset)

    def _hand_over(self, query: Value, stored: Pointer, is_split: Value) -> None:
        latest = self._partial(self.latest, query)
        with when(is_split), loop(0, Partial.size(self.page.padded), LANES) as at:
            stored.store(at, latest.values.load(at))
        with when(~is_split):
            self._partial(self.merged, query).merge(latest)

    def _queries(self) -> Iterator[tuple[Value, Value, Value]]:
        """Emit a loop over the queries, with the number, the row and the head of each."""
        with loop(self.first_row, self.end_row) as row, loop(self.group) as member:
            query = (row - self.first_row) * self.group + member
            yield query, row, self.kv_head * self.group + member

    def _pages(self, start: Value, count: Value) -> Iterator[tuple[Value, Pointer]]:
        with loop(0, count, PAGE_TOKENS) as offset:
            yield offset, self._head(start + offset)

    def _head(self, position: Value) -> Pointer:
        number = self.page_table.index(self.first_entry + position // PAGE_TOKENS)
        return self.page.locate(self.cache, number, self.kv_head)

    def _partial(self, rows: Matrix, query: Value) -> Partial:
        return Partial(rows[query].view(F32), self.page.padded)

    def _scales(self, query: Value) -> Pointer:
        """That of the query, then that of its weights."""
        return self.scales[query].view(F32)


@dataclass(frozen=True)
class MergeSpans(Kernel):
    """Finishes what AttendPages has split. Inputs: its two outputs, and the positions."""

    def task_count(self, *operands: Operand) -> Index:
        out, _, positions, _ = operands
        spans = _spans_to_split(positions)
        return select(spans > 1, ceil_div(out.length * out.row_shape[0], self._grain(spans)), 0)

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        out, partials, positions, _ = operands
        heads, size = out.row_shape
        page, grain = PageFormat(size), self._grain(_spans_to_split(positions))
        merged = Partial(scratch.take(F32, Partial.size(page.padded)), page.padded)
        with loop(index * grain, minimum((index + 1) * grain, out.length * heads)) as item:
            row, head = item // heads, item % heads
            merged.clear()
            with loop(positions.index(row) // SPAN + 1) as span:
                merged.merge(Partial(_stored(partials, span, row, head), page.padded))
            merged.finish(out.data + item * size, size)

    def _grain(self, spans: Value) -> Value:
        return maximum(_MERGES_PER_TASK // spans, 1)


def _spans_to_split(positions: Operand) -> Value:
    """How many tasks share the keys of one query."""
    last = Var(0)
    with when(positions.length <= SPLIT_TOKENS), loop(positions.length) as row:
        last.value = maximum(last.value, positions.index(row))
    return last.value // SPAN + 1


def _stored(partials: Operand, span: Value, row: Value, head: Value) -> Pointer:
    _, heads, size = partials.row_shape
    return partials.row(span) + (row * heads + head) * size


def _hide(x: Value, seen: Value | None, instead: float) -> Value:
    """The rest of a page may hold anything that an earlier request left there."""
    return x if seen is None else select(seen, x, instead)


def _visible_vectors(visible: Value) -> Iterator[tuple[Value, Value | None]]:
    """The offset of each vector with visible keys, and a mask for the one that has others too."""
    whole = visible - visible % LANES
    with loop(0, whole, LANES) as at:
        yield at, None
    with when(whole < visible):
        yield whole, lanes_below(visible - whole)
