"""The matrix product of a linear layer whose weights are quantized blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from oploom.devices.cpu.jit.flow import loop, when
from oploom.devices.cpu.jit.memory import CACHE_LINE, Pointer, Scratch
from oploom.devices.cpu.jit.values import I32, LANES, Index, Value, select, traced
from oploom.devices.cpu.kernels.block_layout import (
    SPAN_STEPS,
    BlockStrip,
    PackedStep,
    UnpackedStep,
)
from oploom.devices.cpu.kernels.block_rows import STEP
from oploom.devices.cpu.kernels.groups import STEP_BYTES, Columns
from oploom.devices.cpu.kernels.linear_layout import GROUPS_SPAN
from oploom.devices.cpu.kernels.lookahead import Lookahead
from oploom.devices.cpu.kernels.matmul import PackedMatmul
from oploom.devices.cpu.kernels.tiles import MAX_STRIPS, PANEL, Matrix, Tile, tiles
from oploom.devices.cpu.targets import Target


@dataclass(frozen=True)
class BlockMatmul(PackedMatmul):
    """One tile of rows unpacks weights in registers. More share each span of them in scratch.

    The arithmetic is the same either way, and so are the results' bits.
    """

    strip: BlockStrip

    def _multiply(
        self,
        target: Target,
        scratch: Scratch,
        block: Pointer,
        rows: Value,
        strips: Matrix,
        totals: Pointer,
    ) -> None:
        strip, products = self.strip, self.strip.products
        height, width = products.height(target), products.at_once(target)
        span_words = SPAN_STEPS * UnpackedStep.vectors(strip) * LANES
        copies = Matrix(scratch.take(I32, width * span_words), span_words * I32.itemsize)
        span_bytes = strip.element_bytes(GROUPS_SPAN)
        distance = select(rows.eq(1), strip.factor_bytes + 6 * CACHE_LINE, span_bytes)

        for span, length in strip.depth.spans():
            records, spans = strip.depth.records(block, span), strip.elements(strips, span)
            ahead = Lookahead(spans.__getitem__, distance, readings=rows)
            add = partial(self._add_span, records, totals, length // STEP, ahead)

            def packed(number: Index, step: Value, spans: Matrix = spans) -> PackedStep:
                return PackedStep(strip, target, spans[number], step)

            def copied(number: Index, step: Value) -> UnpackedStep:
                return UnpackedStep(strip, copies[number], step)

            if strip.encoding.codes.bits == 8:
                for tile in tiles(products, target, rows, MAX_STRIPS):
                    add(tile, packed, 0)
                continue
            for count in range(1, height + 1):
                together = products.width(target, count)
                with when(rows.eq(count)), loop(0, MAX_STRIPS, together) as first:
                    add(Tile(products, target, traced(0), count, first, together, True), packed, 0)
            with when(rows > height), loop(0, MAX_STRIPS, width) as first:
                with loop(width) as number, loop(length // STEP) as step:
                    copied(number, step).fill(packed(first + number, step))
                for tile in tiles(products, target, rows, width):
                    add(tile, copied, first)

    def _add_span(
        self,
        records: Matrix,
        totals: Pointer,
        steps: Index,
        ahead: Lookahead,
        tile: Tile,
        source: Callable[[Index, Value], Columns],
        first_strip: Index,
    ) -> None:
        corner = totals + (tile.row * PANEL + (first_strip + tile.strip) * LANES)
        step_bytes = self.strip.element_bytes(GROUPS_SPAN) // SPAN_STEPS
        with loop(steps) as step:
            ahead.keep_up(step, tile.strips * step_bytes, tile.rows)
            first = records.shifted(tile.row, step * STEP_BYTES)
            columns = [source(tile.strip + s, step) for s in range(tile.strips)]
            rows = [first[r] for r in range(tile.rows)]
            self.strip.products.accumulate(tile.target, rows, columns, corner)
