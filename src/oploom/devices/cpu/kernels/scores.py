"""Kernels that change scores or queries in place, a row at a time. Numbers: rows, width."""

from collections.abc import Callable
from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import vectors
from oploom.devices.cpu.jit.memory import Pointer, Scratch
from oploom.devices.cpu.jit.values import (
    F32,
    I32,
    Index,
    Value,
    fma,
    lane_numbers,
    select,
    traced,
)
from oploom.devices.cpu.kernel import Numbers, Operand, Parametric, Shares
from oploom.devices.cpu.targets import Target

Change = Callable[[Value, Index, Index], Value]
"""From a vector, its offset in the row and its count of lanes, to its new value."""


def is_hidden(mask: Pointer, at: Index, count: Index) -> Value:
    return mask.load(at, count).ne(0)


@dataclass(frozen=True)
class ChangeRows(Parametric):
    def tasks(self, n: Numbers, *operands: Operand) -> Index:
        return Shares(n.rows, n.width).task_count

    def work(
        self, n: Numbers, index: Value, scratch: Scratch, target: Target, *operands: Operand
    ) -> None:
        changed, *others, _ = operands
        with Shares(n.rows, n.width).each(index) as row:
            change, start = self.change(n, row, *others), changed.data + row * n.width
            for at, count in vectors(n.width):
                # Else LLVM turns a select into a masked store, which AMD's CPUs do slowly.
                x = target.settle(start.load(at, count))
                start.store(at, change(x, at, count), count)

    def change(self, n: Numbers, row: Value, *others: Operand) -> Change:
        raise NotImplementedError


@dataclass(frozen=True)
class HideScores(ChangeRows):
    """More numbers: heads, queries, value."""

    def change(self, n: Numbers, row: Value, *others: Operand) -> Change:
        mask_row = row // (n.heads * n.queries) * n.queries + row % n.queries
        mask = others[0].data + mask_row * n.width
        return lambda x, at, count: select(is_hidden(mask, at, count), n.real("value"), x)


@dataclass(frozen=True)
class AddAlibi(ChangeRows):
    """More numbers: heads, queries, value."""

    def change(self, n: Numbers, row: Value, *others: Operand) -> Change:
        slope = others[0].data[row // n.queries % n.heads]
        last_seen = (n.width - n.queries + row % n.queries).to(I32)

        def biased(x: Value, at: Index, count: Index) -> Value:
            key = lane_numbers() + traced(at).to(I32)
            return select(key <= last_seen, fma(key.to(F32), slope, x), n.real("value"))

        return biased


@dataclass(frozen=True)
class ScaleByTable(ChangeRows):
    def change(self, n: Numbers, row: Value, *others: Operand) -> Change:
        table, ids = others
        factor = table.data[ids.index(row)]
        return lambda x, at, count: x * factor
