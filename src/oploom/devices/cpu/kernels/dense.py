"""Matrix products and attention over plain tensors."""

from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import loop, vectors, when
from oploom.devices.cpu.jit.maths import (
    LOG2_E,
    any_lane,
    ceil_div,
    exp2,
    max_lanes,
    round_up,
    sum_lanes,
)
from oploom.devices.cpu.jit.memory import Pointer, Scratch, Var
from oploom.devices.cpu.jit.values import (
    BOOL,
    F32,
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
from oploom.devices.cpu.kernel import Numbers, Operand, Parametric
from oploom.devices.cpu.kernels.block_product import FEW_ROWS, MOST_ROWS, BlockProduct, Rows
from oploom.devices.cpu.kernels.partials import LOWEST, Partial
from oploom.devices.cpu.kernels.scores import is_hidden
from oploom.devices.cpu.kernels.tiles import PANEL
from oploom.devices.cpu.targets import Target

_MOST_COLUMNS = 256
_MOST_COLUMNS_OF_FEW_ROWS = 2048
_ENOUGH_TASKS = 16
_SPAN = 256
_MOST_QUERIES = 96


def even_blocks(size: int, most: int, unit: int) -> int:
    """The length of the fewest blocks of about equal length that cover `size`."""
    return round_up(ceil_div(size, ceil_div(size, most)), unit) if size else unit


def product_blocks(matrices: int, rows: int, columns: int, transposed: bool) -> dict[str, int]:
    """Blocks as large as suits the cache, unless that leaves too few to share out."""
    row_block = even_blocks(rows, MOST_ROWS, 6)
    most = _MOST_COLUMNS_OF_FEW_ROWS if rows <= FEW_ROWS and not transposed else _MOST_COLUMNS
    others = matrices * ceil_div(rows, row_block)
    least = 256 if most > _MOST_COLUMNS else PANEL
    while most > least and others * ceil_div(columns, most) < _ENOUGH_TASKS:
        most //= 2
    return {"row_block": row_block, "column_block": even_blocks(columns, most, PANEL)}


@dataclass(frozen=True)
class MultiplyMatrices(Parametric):
    """Inputs: a, b, and a bias if there is one.

    Numbers: matrices, rows, depth, columns, alpha, the strides b_matrix and b_row, and the blocks.
    """

    transposed: bool

    def tasks(self, n: Numbers, *operands: Operand) -> Index:
        return n.matrices * ceil_div(n.rows, n.row_block) * ceil_div(n.columns, n.column_block)

    def work(
        self, n: Numbers, index: Value, scratch: Scratch, target: Target, *operands: Operand
    ) -> None:
        a, b, *bias, out = operands
        row_blocks, column_blocks = (
            ceil_div(n.rows, n.row_block),
            ceil_div(n.columns, n.column_block),
        )
        first_row, rest = index % row_blocks * n.row_block, index // row_blocks
        first_column, matrix = rest % column_blocks * n.column_block, rest // column_blocks
        rows = minimum(n.rows - first_row, n.row_block)
        columns = minimum(n.columns - first_column, n.column_block)

        totals = Rows(
            scratch.take(F32, MOST_ROWS * (_MOST_COLUMNS + LANES)), n.column_block + LANES
        )
        left = Rows(a.data, n.depth).corner(matrix * n.rows + first_row)
        right = Rows(b.data + matrix * n.b_matrix, n.b_row)
        right = right.corner(first_column) if self.transposed else right.corner(0, first_column)
        product = BlockProduct(scratch, target)
        product.run(left, right, totals, (rows, n.depth, columns), self.transposed)

        result = Rows(out.data, n.columns).corner(matrix * n.rows + first_row, first_column)
        with loop(rows) as row:
            for at, count in vectors(columns):
                y = totals[row].load(at) * n.real("alpha")
                result[row].store(
                    at, y + bias[0].data.load(first_column + at, count) if bias else y, count
                )


def query_block(rows: int) -> int:
    return even_blocks(rows, _MOST_QUERIES, 6)


@dataclass(frozen=True)
class Attend(Parametric):
    """Inputs: q, k, v, and a mask if there is one. The queries of a group of heads are one matrix.

    Numbers: kv_heads, rows, row_block, queries, keys, mask_rows (the rows that share a mask),
    scale, and the strides k_head, k_row, v_head and v_row.
    """

    key_size: int
    value_size: int

    def tasks(self, n: Numbers, *operands: Operand) -> Index:
        return n.kv_heads * ceil_div(n.rows, n.row_block)

    def work(
        self, n: Numbers, index: Value, scratch: Scratch, target: Target, *operands: Operand
    ) -> None:
        q, k, v, *masks, out = operands
        blocks, padded = ceil_div(n.rows, n.row_block), round_up(self.value_size, PANEL)
        head, first = index // blocks, index % blocks * n.row_block
        rows, first = minimum(n.rows - first, n.row_block), head * n.rows + first
        queries = Rows(q.data, self.key_size).corner(first)
        keys, values = (
            Rows(k.data + head * n.k_head, n.k_row),
            Rows(v.data + head * n.v_head, n.v_row),
        )

        product, mask_starts = BlockProduct(scratch, target), scratch.take(I64, _MOST_QUERIES)
        sizes = _SPAN + LANES, Partial.size(padded), Partial.size(padded)
        scores, latest, merged = (Rows(scratch.take(F32, _MOST_QUERIES * s), s) for s in sizes)
        with loop(rows) as row:
            Partial(merged[row], padded).clear()
            mask_row = (first + row) // n.mask_rows * n.queries + (first + row) % n.queries
            mask_starts[row] = mask_row * n.keys

        with loop(0, n.keys, _SPAN) as start:

            def mask_of(row: Value) -> Pointer | None:
                return masks[0].data + (mask_starts[row] + start) if masks else None

            count = minimum(n.keys - start, _SPAN)
            if masks:
                count = _last_seen(masks[0].data + start, mask_starts, rows, count)
            with when(count > 0):
                product.run(queries, keys.corner(start), scores, (rows, self.key_size, count), True)
                with loop(rows) as row:
                    _soften(
                        scores[row],
                        count,
                        n.real("scale"),
                        mask_of(row),
                        Partial(latest[row], padded),
                    )
                product.run(
                    scores, values.corner(start), latest, (rows, count, self.value_size), False
                )
                with loop(rows) as row:
                    if mask := mask_of(row):
                        self._mend(latest[row], scores[row], values.corner(start), mask, count)
                    Partial(merged[row], padded).merge(Partial(latest[row], padded))

        with loop(rows) as row:
            result = out.data + (first + row) * self.value_size
            Partial(merged[row], padded).finish(result, self.value_size)

    def _mend(
        self, sums: Pointer, weights: Pointer, values: Rows, mask: Pointer, keys: Value
    ) -> None:
        """Zero times a hidden NaN or infinity is not zero, so such a row is summed without them."""
        poison = Var(constant(0, F32, LANES))
        for at, count in vectors(self.value_size):
            poison.value += sums.load(at, count)
        with when(any_lane((poison.value * 0).ne(0))):
            for at, count in vectors(self.value_size):
                total = Var(constant(0, F32, LANES))
                with loop(keys) as key, when(mask[key].eq(0)):
                    total.value += values[key].load(at, count) * weights[key]
                sums.store(at, total.value)


def _last_seen(mask: Pointer, starts: Pointer, rows: Value, keys: Value) -> Value:
    """How many of the keys matter to any row, in whole vectors. It halves causal attention."""
    needed = Var(0)
    for at, count in vectors(keys):
        seen = Var(constant(0, BOOL, LANES))
        with loop(rows) as row:
            seen.value |= ~is_hidden(mask + starts[row], at, count)
        needed.value = select(any_lane(seen.value & lanes_below(count)), at + count, needed.value)
    return needed.value


def _soften(scores: Pointer, keys: Value, scale: Value, mask: Pointer | None, to: Partial) -> None:
    """Turn scores into weights, relative to the largest."""
    peak, weight = Var(constant(LOWEST, F32, LANES)), Var(constant(0, F32, LANES))
    for at, count in vectors(keys):
        seen = (
            lanes_below(count) if mask is None else lanes_below(count) & ~is_hidden(mask, at, count)
        )
        x = select(seen, scores.load(at) * (scale * LOG2_E), -float("inf"))
        scores.store(at, x)
        peak.value = maximum(x, peak.value)
    top = max_lanes(peak.value)
    with loop(0, keys, LANES) as at:
        p = exp2(scores.load(at) - top, at_most_zero=True)
        scores.store(at, p)
        weight.value += p
    to.peak[0], to.weight[0] = top, sum_lanes(weight.value)
