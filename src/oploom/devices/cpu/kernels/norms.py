"""Normalisation of rows."""

from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import vectors
from oploom.devices.cpu.jit.maths import sqrt, sum_lanes
from oploom.devices.cpu.jit.memory import Pointer, Scratch, Var
from oploom.devices.cpu.jit.values import F32, LANES, Index, Value, constant, fma
from oploom.devices.cpu.kernel import Kernel, Operand, Shares
from oploom.devices.cpu.targets import Target


def sum_of_squares(x: Pointer, width: int) -> Value:
    total = Var(constant(0, F32, LANES))
    for at, count in vectors(width):
        vector = x.load(at, count)
        total.value = fma(vector, vector, total.value)
    return sum_lanes(total.value)


def rms_normalize(x: Pointer, weight: Pointer, width: int, eps: float, out: Pointer) -> None:
    factor = 1.0 / sqrt(sum_of_squares(x, width) / width + eps)
    for at, count in vectors(width):
        out.store(at, x.load(at, count) * factor * weight.load(at, count), count)


@dataclass(frozen=True)
class RMSNormRows(Kernel):
    width: int
    eps: float

    def task_count(self, *operands: Operand) -> Index:
        return self._shares(operands[0]).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        x, weight, out = operands
        with self._shares(x).each(index) as row:
            at = row * self.width
            rms_normalize(x.data + at, weight.data, self.width, self.eps, out.data + at)

    def _shares(self, x: Operand) -> Shares:
        return Shares(x.size // self.width, self.width)
