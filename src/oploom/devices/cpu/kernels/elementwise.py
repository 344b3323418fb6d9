"""Kernels that compute each element on its own, and the one that picks rows."""

from collections.abc import Callable
from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import copy_elements, runs, vectors
from oploom.devices.cpu.jit.maths import gelu, silu
from oploom.devices.cpu.jit.memory import Scratch
from oploom.devices.cpu.jit.values import Index, Value
from oploom.devices.cpu.kernel import Kernel, Numbers, Operand, Parametric, Shares
from oploom.devices.cpu.targets import Target

FORMULAS: dict[str, Callable[..., Value]] = {
    "Add": lambda n, a, b: a + b,
    "AddTo": lambda n, a, b: a + b * n.real("alpha"),
    "GeluNew": lambda n, x: gelu(x),
    "Mul": lambda n, x: x * n.real("v"),
    "MulTo": lambda n, a, b: a * b,
    "Multiply": lambda n, a, b: a * b,
    "Silu": lambda n, x: silu(x),
}


@dataclass(frozen=True)
class MapElements(Parametric):
    """Numbers: the operator's parameters."""

    formula: str

    def tasks(self, n: Numbers, *operands: Operand) -> Index:
        return Shares(operands[-1].size, 1).task_count

    def work(
        self, n: Numbers, index: Value, scratch: Scratch, target: Target, *operands: Operand
    ) -> None:
        *inputs, out = operands
        for at, count in runs(*Shares(out.size, 1).bounds(index)):
            values = [each.data.load(at, count, lanes=count) for each in inputs]
            out.data.store(at, FORMULAS[self.formula](n, *values))


@dataclass(frozen=True)
class SwigluRows(Kernel):
    width: int
    """Of the output."""

    def task_count(self, *operands: Operand) -> Index:
        return self._shares(operands[-1]).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        x, out = operands
        with self._shares(out).each(index) as row:
            gate = x.data + row * (2 * self.width)
            for at, count in vectors(self.width):
                y = silu(gate.load(at, count)) * gate.load(at + self.width, count)
                out.data.store(row * self.width + at, y, count)

    def _shares(self, out: Operand) -> Shares:
        return Shares(out.size // self.width, 2 * self.width)


@dataclass(frozen=True)
class PickRows(Kernel):
    def task_count(self, *operands: Operand) -> Index:
        out = operands[-1]
        return Shares(out.length, out.row_size).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        x, rows, out = operands
        with Shares(out.length, out.row_size).each(index) as row:
            copy_elements(x.row(rows.index(row)), out.row_size, out.row(row))
