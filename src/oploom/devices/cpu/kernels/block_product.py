"""The product of two float matrices that were not packed beforehand."""

from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import loop, vectors, when
from oploom.devices.cpu.jit.maths import fold, round_up, transpose
from oploom.devices.cpu.jit.memory import Pointer, Scratch, Var
from oploom.devices.cpu.jit.values import (
    F32,
    LANES,
    Index,
    Value,
    constant,
    fma,
    minimum,
    shuffle,
    traced,
)
from oploom.devices.cpu.kernels.tiles import MAX_STRIPS, PANEL, Floats, Matrix, tiles
from oploom.devices.cpu.targets import Target

MOST_ROWS = 192
FEW_ROWS = 4
"""Up to so many rows, packing the right matrix would cost more than the product."""

_DEPTH = 256
_GROUP = 4


@dataclass(frozen=True)
class Rows:
    """A matrix whose rows are `stride` elements apart."""

    start: Pointer
    stride: Index

    def __getitem__(self, row: Index) -> Pointer:
        return self.start + row * self.stride

    def corner(self, row: Index, column: Index = 0) -> "Rows":
        return Rows(self[row] + column, self.stride)


class BlockProduct:
    def __init__(self, scratch: Scratch, target: Target) -> None:
        self._target = target
        self._left = Rows(scratch.take(F32, MOST_ROWS * (_DEPTH + LANES)), _DEPTH + LANES)
        self._strips = Rows(scratch.take(F32, MAX_STRIPS * _DEPTH * LANES), _DEPTH * LANES)

    def run(
        self, a: Rows, b: Rows, out: Rows, shape: tuple[Value, Index, Index], transposed: bool
    ) -> None:
        """out = a @ b, or a @ b.T. `shape` is the rows, the depth and the columns.

        There are from 1 to MOST_ROWS rows. `out` is float32 with room for whole panels, and what
        lies past its columns is left undefined.
        """
        rows, _, columns = shape
        with loop(rows) as row, loop(0, round_up(traced(columns), PANEL), LANES) as at:
            out[row].store(at, constant(0, F32, LANES))
        with when(rows <= FEW_ROWS):
            (_dot_rows if transposed else _sum_rows)(a, b, out, *shape)
        with when(rows > FEW_ROWS):
            self._tiled(a, b, out, shape, transposed)

    def _tiled(
        self, a: Rows, b: Rows, out: Rows, shape: tuple[Value, Index, Index], transposed: bool
    ) -> None:
        rows, all_depth, columns = shape
        with loop(0, all_depth, _DEPTH) as start:
            depth, left = minimum(all_depth - start, _DEPTH), a.corner(0, start)
            if a.start.dtype != F32:
                with loop(rows) as row:
                    for at, count in vectors(depth):
                        self._left[row].store(at, left[row].load(at, count))
                left = self._left
            with loop(0, columns, PANEL) as first:
                width = minimum(columns - first, PANEL)
                if transposed:
                    self._pack_transposed(b.corner(first, start), depth, width)
                else:
                    self._pack(b.corner(start, first), depth, width)
                for tile in tiles(Floats(F32), self._target, rows, MAX_STRIPS):
                    with when(width > tile.strip * LANES):
                        sums = tile.start()
                        tile.multiply(sums, _in_bytes(left), _in_bytes(self._strips), depth)
                        for row, column, total in tile.cells(sums):
                            cell = out[row] + (first + column)
                            cell.store(0, cell.load() + total)

    def _pack(self, b: Rows, depth: Value, width: Value) -> None:
        with loop(depth) as k:
            self._clear_unused(k, width)
            for at, count in vectors(width):
                self._strips[at // LANES].store(k * LANES, b[k].load(at, count))

    def _pack_transposed(self, b: Rows, depth: Value, width: Value) -> None:
        with loop(0, PANEL, 8) as column:
            # Columns past the last repeat it.
            lines = [b[minimum(column + i, width - 1)] for i in range(8)]
            strip = self._strips[column // LANES] + column % LANES
            for k, count in vectors(depth, lanes=8):
                for i, vector in enumerate(transpose([line.load(k, count, 8) for line in lines])):
                    strip.store((k + i) * LANES, vector)

    def _clear_unused(self, k: Value, width: Value) -> None:
        # Stale bytes could be subnormal numbers, on which some CPUs are very slow.
        with loop(round_up(width, LANES) // LANES, MAX_STRIPS) as strip:
            self._strips[strip].store(k * LANES, constant(0, F32, LANES))


def _dot_rows(a: Rows, b: Rows, out: Rows, rows: Value, depth: Index, columns: Index) -> None:
    with loop(0, columns, _GROUP) as first, loop(rows) as row:
        lines = [b[minimum(first + i, columns - 1)] for i in range(_GROUP)]
        totals = [Var(constant(0, F32, LANES)) for _ in lines]
        for at, count in vectors(depth):
            x = a[row].load(at, count)
            for total, line in zip(totals, lines, strict=True):
                total.value = fma(x, line.load(at, count), total.value)
        sums = [fold(total.value, Value.__add__, lanes=_GROUP) for total in totals]
        out[row].store(first, _add_pairs(_add_pairs(*sums[:2]), _add_pairs(*sums[2:])))


def _add_pairs(a: Value, b: Value) -> Value:
    return shuffle(a, b, range(0, 2 * a.lanes, 2)) + shuffle(a, b, range(1, 2 * a.lanes, 2))


def _sum_rows(a: Rows, b: Rows, out: Rows, rows: Value, depth: Index, columns: Index) -> None:
    whole = depth - depth % _GROUP
    for start, stop, group in (0, whole, _GROUP), (whole, depth, 1):
        with loop(start, stop, group) as k, loop(rows) as row:
            factors = [a[row][k + i] for i in range(group)]
            for at, count in vectors(columns):
                total = out[row].load(at)
                for i, factor in enumerate(factors):
                    total = fma(b[k + i].load(at, count), factor, total)
                out[row].store(at, total)


def _in_bytes(rows: Rows) -> Matrix:
    return Matrix(rows.start, rows.stride * F32.itemsize)
