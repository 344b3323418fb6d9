"""Kernels that compute each element on its own, and the one that picks rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from oploom import ops
from oploom.devices.cpu.jit.flow import runs, vectors
from oploom.devices.cpu.jit.maths import silu
from oploom.devices.cpu.jit.memory import Scratch
from oploom.devices.cpu.jit.values import Index, Value
from oploom.devices.cpu.kernel import Kernel, Operand, Split
from oploom.devices.cpu.targets import Target

FORMULAS: dict[type[ops.Operator], Callable[..., Value]] = {
    ops.Add: lambda op, a, b: a + b,
    ops.AddTo: lambda op, a, b: a + b * op.alpha,
    ops.Mul: lambda op, x: x * op.v,
    ops.MulTo: lambda op, a, b: a * b,
    ops.Multiply: lambda op, a, b: a * b,
    ops.Silu: lambda op, x: silu(x),
}


@dataclass(frozen=True)
class MapElements(Kernel):
    op: Any

    def task_count(self, *operands: Operand) -> Index:
        return Split(operands[-1].size, 1).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        *inputs, out = operands
        for at, count in runs(*Split(out.size, 1).bounds(index)):
            values = [each.data.load(at, count, lanes=count) for each in inputs]
            out.data.store(at, FORMULAS[type(self.op)](self.op, *values))


@dataclass(frozen=True)
class SwigluRows(Kernel):
    width: int
    """Of the output."""

    def task_count(self, *operands: Operand) -> Index:
        return self._split(operands[-1]).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        x, out = operands
        with self._split(out).each(index) as row:
            gate = x.data + row * (2 * self.width)
            for at, count in vectors(self.width):
                y = silu(gate.load(at, count)) * gate.load(at + self.width, count)
                out.data.store(row * self.width + at, y, count)

    def _split(self, out: Operand) -> Split:
        return Split(out.size // self.width, 2 * self.width)


@dataclass(frozen=True)
class PickRows(Kernel):
    def task_count(self, *operands: Operand) -> Index:
        out = operands[-1]
        return Split(out.length, out.row_size).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        x, rows, out = operands
        with Split(out.length, out.row_size).each(index) as row:
            source = x.row(rows.index(row))
            for at, count in vectors(out.row_size):
                out.row(row).store(at, source.load(at, count), count)
