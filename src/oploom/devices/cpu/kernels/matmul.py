"""The matrix product of a linear layer, for any number of rows, with what follows it fused in."""

from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import loop, when
from oploom.devices.cpu.jit.maths import ceil_div, silu
from oploom.devices.cpu.jit.memory import CACHE_LINE, Pointer, Scratch
from oploom.devices.cpu.jit.values import F32, LANES, Index, Value, constant, fma, minimum, select
from oploom.devices.cpu.kernel import Kernel, Operand
from oploom.devices.cpu.kernels.linear_layout import BLOCK_ROWS, Columns, Strip
from oploom.devices.cpu.kernels.lookahead import Lookahead
from oploom.devices.cpu.kernels.tiles import MAX_STRIPS, PANEL, Bytes, Matrix, tiles
from oploom.devices.cpu.targets import Target


@dataclass(frozen=True)
class PackedMatmul(Kernel):
    """Inputs: packed activations, packed weights, and a residual if there is one.

    A task is one panel for one block of rows. Tasks of a panel are neighbours, so a thread reads
    its weights from memory once.
    """

    streams = 1

    strip: Strip
    columns: Columns
    residual: bool

    def task_count(self, *operands: Operand) -> Index:
        return self.columns.panels * ceil_div(self._rows(operands[-1]), BLOCK_ROWS)

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        activations, weights, *rest = operands
        residual = rest.pop(0).data if self.residual else None
        all_rows = self._rows(rest[-1])
        blocks = ceil_div(all_rows, BLOCK_ROWS)
        panel, block = index // blocks, index % blocks
        rows = minimum(all_rows - block * BLOCK_ROWS, BLOCK_ROWS)
        strips = self.strip.of_panel(weights, panel)
        totals = scratch.take(F32, BLOCK_ROWS * PANEL)
        with loop(0, rows * PANEL, LANES) as at:
            totals.store(at, constant(0, F32, LANES))
        self._multiply(target, scratch, activations.row(block), rows, strips, totals)

        step = self.columns.per_panel
        for out, (width, panels) in zip(rest, self.columns.outputs, strict=True):
            whole = panels.start + width // step
            for first, stop, count in (
                (panels.start, whole, step),
                (whole, panels.stop, width % step),
            ):
                if first == stop:
                    continue
                with when((panel >= first) & (panel < stop)), loop(rows) as row:
                    at = (block * BLOCK_ROWS + row) * width + (panel - panels.start) * step
                    addend = residual and residual + at
                    sums = totals + row * PANEL
                    self._finish(sums, strips, addend, out.data + at, count)

    def _rows(self, last_output: Operand) -> Value:
        return last_output.size // self.columns.widths[-1]

    def _multiply(
        self,
        target: Target,
        scratch: Scratch,
        block: Pointer,
        rows: Value,
        strips: Matrix,
        totals: Pointer,
    ) -> None:
        strip, depth, products = self.strip, self.strip.depth, self.strip.depth.products
        for span, length in depth.spans():
            records, elements = depth.records(block, span), strip.elements(strips, span)

            def first_sum(row: Value, records: Matrix = records) -> Value:
                return depth.first_sum(records[row])[0]

            ahead = Lookahead(elements.__getitem__, self._distance(rows), readings=rows)
            for tile in tiles(products, target, rows, MAX_STRIPS):
                sums = tile.start(first_sum if type(products) is Bytes else None)
                tile.multiply(sums, records, elements, length // products.depth, ahead, tile.rows)
                # Loaded once here: LLVM cannot tell that the stores below leave them alone.
                scales = [
                    strip.scales(strips[tile.strip + s], span).load() for s in range(tile.strips)
                ]
                for i, (row, column, total) in enumerate(tile.cells(sums)):
                    cell = totals + row * PANEL + column
                    if isinstance(products, Bytes):
                        scaled = total.to(F32) * scales[i % tile.strips]
                        cell.store(0, fma(scaled, depth.scale(records[row])[0], cell.load()))
                    else:
                        cell.store(0, total + cell.load())

    def _distance(self, rows: Value) -> Index:
        """One row reads the strips side by side and needs only a nudge. More take them in turn."""
        return select(rows.eq(1), 6 * CACHE_LINE, self.strip.element_bytes(self.strip.depth.span))

    def _finish(
        self, sums: Pointer, strips: Matrix, addend: Pointer | None, out: Pointer, width: int
    ) -> None:
        def result(column: int) -> Value:
            y = sums.load(column)
            return y + self.strip.biases(strips[column // LANES]).load() if self.strip.biased else y

        for column in range(0, width, LANES):
            count, y = min(LANES, width - column), result(column)
            if self.columns.gated:
                y = silu(y) * result(column + self.columns.per_panel)
            out.store(column, y if addend is None else y + addend.load(column, count), count)
