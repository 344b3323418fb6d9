"""The one kernel behind every operator that only moves elements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oploom.devices.cpu.jit.flow import loop, runs
from oploom.devices.cpu.jit.maths import ceil_div, transpose
from oploom.devices.cpu.jit.memory import Pointer, Scratch, Var
from oploom.devices.cpu.jit.values import Index, Value, minimum, select
from oploom.devices.cpu.kernel import TASK_ELEMENTS, Numbers, Operand, Parametric, Shares
from oploom.devices.cpu.targets import Target
from oploom.tensor import as_dtype

_TILE = 8
_STRIDED_COLUMNS = 32


class Axis(NamedTuple):
    """Strides count elements."""

    size: int
    source: int
    target: int


def plan_copy(axes: Sequence[Axis], varies: bool) -> tuple["CopyBlocks", dict[str, float]]:
    """The kernel and the numbers for a copy. If the first axis `varies`, the output sizes it."""
    leading, merged = list(axes[:varies]), list[Axis]()
    for axis in (each for each in axes[varies:] if each.size != 1):
        if merged and merged[-1][1:] == (axis.size * axis.source, axis.size * axis.target):
            axis = axis._replace(size=axis.size * merged.pop().size)
        merged.append(axis)
    columns = merged.pop() if merged else Axis(1, 1, 1)
    is_contiguous = columns[1:] == (1, 1)
    # A block's rows are the axis that reads its neighbours, or else the next one out.
    merged.sort(key=lambda axis: not is_contiguous and axis.source == 1)
    rows = merged.pop() if merged else Axis(1, 0, 0)
    outer = leading + merged
    transposes = not is_contiguous and (rows.source, columns.target) == (1, 1)
    column_block = max(1, min(columns.size, _STRIDED_COLUMNS if transposes else TASK_ELEMENTS))
    numbers: dict[str, float] = {
        "column_block": column_block,
        "row_block": max(1, min(rows.size, TASK_ELEMENTS // column_block)),
        "outer_size": math.prod(axis.size for axis in merged),
    }
    for name, axis in [
        ("row", rows),
        ("column", columns),
        *((f"axis{i}", a) for i, a in enumerate(outer)),
    ]:
        numbers |= {f"{name}_{part}": value for part, value in axis._asdict().items()}
    return CopyBlocks(len(outer), varies, is_contiguous, transposes), numbers


@dataclass(frozen=True)
class CopyBlocks(Parametric):
    """Copies from its last input to its output. More numbers: source_start, target_start."""

    outer_axes: int
    varies: bool
    is_contiguous: bool
    transposes: bool

    def tasks(self, n: Numbers, *operands: Operand) -> Index:
        return self._shares(n, operands[-1]).task_count

    def work(
        self, n: Numbers, index: Value, scratch: Scratch, target: Target, *operands: Operand
    ) -> None:
        bits = as_dtype(f"i{min(8, operands[-1].data.dtype.itemsize)}")
        source, out = (operand.data.view(bits) for operand in operands[-2:])
        row_blocks, column_blocks = self._blocks(n)
        with self._shares(n, operands[-1]).each(index) as item:
            column, rest = item % column_blocks * n.column_block, item // column_blocks
            row, rest = rest % row_blocks * n.row_block, rest // row_blocks
            read = n.source_start + row * n.row_source + column * n.column_source
            write = n.target_start + row * n.row_target + column * n.column_target
            for i in reversed(range(self.outer_axes)):
                size = getattr(n, f"axis{i}_size")
                position, rest = (rest % size, rest // size) if i else (rest, rest)
                read += position * getattr(n, f"axis{i}_source")
                write += position * getattr(n, f"axis{i}_target")
            rows = minimum(n.row_size - row, n.row_block)
            columns = minimum(n.column_size - column, n.column_block)
            self._copy(n, source + read, out + write, rows, columns)

    def _copy(self, n: Numbers, source: Pointer, out: Pointer, rows: Value, columns: Value) -> None:
        tiled_rows, tiled_columns = Var(0), Var(0)
        if self.transposes:
            tiled_rows.value, tiled_columns.value = rows - rows % _TILE, columns - columns % _TILE
            with loop(0, tiled_rows.value, _TILE) as r, loop(0, tiled_columns.value, _TILE) as c:
                tile = [
                    source.load(r + (c + i) * n.column_source, _TILE, _TILE) for i in range(_TILE)
                ]
                for i, vector in enumerate(transpose(tile)):
                    out.store((r + i) * n.row_target + c, vector)
        with loop(rows) as r:
            read, write = source + r * n.row_source, out + r * n.row_target
            if self.is_contiguous:
                for at, count in runs(0, columns):
                    write.store(at, read.load(at, count, lanes=count))
            else:
                with loop(select(r < tiled_rows.value, tiled_columns.value, 0), columns) as c:
                    write[c * n.column_target] = read[c * n.column_source]

    def _blocks(self, n: Numbers) -> tuple[Value, Value]:
        return ceil_div(n.row_size, n.row_block), ceil_div(n.column_size, n.column_block)

    def _shares(self, n: Numbers, out: Operand) -> Shares:
        row_blocks, column_blocks = self._blocks(n)
        items = n.outer_size * row_blocks * column_blocks * (out.length if self.varies else 1)
        return Shares(items, n.row_block * n.column_block)
