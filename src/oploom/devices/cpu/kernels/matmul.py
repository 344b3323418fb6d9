"""The matrix product of a linear layer, for any number of rows, with what follows it fused in."""

from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import loop, when
from oploom.devices.cpu.jit.maths import ceil_div, silu
from oploom.devices.cpu.jit.memory import Pointer, Scratch
from oploom.devices.cpu.jit.values import F32, LANES, Index, Value, constant, fma, minimum
from oploom.devices.cpu.kernel import Kernel, Operand
from oploom.devices.cpu.kernels.linear_layout import BLOCK_ROWS, PANEL, Columns, Depth
from oploom.devices.cpu.kernels.tiles import MAX_STRIPS, Bytes, tiles
from oploom.devices.cpu.targets import Target


@dataclass(frozen=True)
class PackedMatmul(Kernel):
    """Inputs: packed activations, packed weights, and a residual if there is one.

    A task is one panel for one block of rows. Tasks of a panel are neighbours, so a thread reads
    its weights from memory once.
    """

    streams = 1

    depth: Depth
    columns: Columns
    biased: bool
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
        totals = scratch.take(F32, BLOCK_ROWS * PANEL)
        self._multiply(target, activations.row(block), rows, weights.row(panel), totals)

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
                    self._finish(sums, weights.row(panel), addend, out.data + at, count)

    def _rows(self, last_output: Operand) -> Value:
        return last_output.size // self.columns.widths[-1]

    def _multiply(
        self, target: Target, block: Pointer, rows: Value, panel: Pointer, totals: Pointer
    ) -> None:
        depth, products = self.depth, self.depth.products
        is_integer = isinstance(products, Bytes)
        with loop(0, rows * PANEL, LANES) as at:
            totals.store(at, constant(0, F32, LANES))
        for span, length in depth.spans():
            records, strips = depth.records(block, span), depth.strips(panel, span, length)

            def first_sum(row: Value, records=records) -> Value:
                return depth.first_sum(records[row])[0]

            for tile in tiles(products, target, rows, MAX_STRIPS):
                sums = tile.start(first_sum if type(products) is Bytes else None)
                tile.multiply(sums, records, strips, length // products.depth, depth.span_bytes)
                for row, column, total in tile.cells(sums):
                    cell = totals + row * PANEL + column
                    scale = depth.scale(records[row])[0] if is_integer else 1.0
                    cell.store(0, fma(total.to(F32), scale, cell.load()))

    def _finish(
        self, sums: Pointer, panel: Pointer, addend: Pointer | None, out: Pointer, width: int
    ) -> None:
        def result(column: int) -> Value:
            y = sums.load(column) * self.depth.scales(panel).load(column)
            return y + self.depth.biases(panel).load(column) if self.biased else y

        for column in range(0, width, LANES):
            count, y = min(LANES, width - column), result(column)
            if self.columns.gated:
                y = silu(y) * result(column + self.columns.per_panel)
            out.store(column, y if addend is None else y + addend.load(column, count), count)
