"""Rotary position embeddings."""

from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import loop, vectors
from oploom.devices.cpu.jit.maths import cos_sin
from oploom.devices.cpu.jit.memory import Pointer, Scratch
from oploom.devices.cpu.jit.values import F32, Index, Value, fma
from oploom.devices.cpu.kernel import Kernel, Operand, Split
from oploom.devices.cpu.targets import Target


def copy_head(x: Pointer, size: int, out: Pointer, angles: Operand | None, row: Value) -> None:
    """Copy one head, turned by the angles of `row` if there are any."""
    pairs = angles.row_shape[1] if angles else 0
    if angles:
        for at, count in vectors(pairs):
            cos, sin = (angles.row(row).load(at + i * pairs, count) for i in range(2))
            a, b = x.load(at, count), x.load(at + pairs, count)
            out.store(at, fma(a, cos, -(b * sin)), count)
            out.store(at + pairs, fma(a, sin, b * cos), count)
    for at, count in vectors(size - 2 * pairs):
        out.store(at + 2 * pairs, x.load(at + 2 * pairs, count), count)


@dataclass(frozen=True)
class ComputeAngles(Kernel):
    scale: float

    def task_count(self, *operands: Operand) -> Index:
        return self._split(operands[-1]).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        positions, frequencies, out = operands
        pairs = out.row_shape[1]
        with self._split(out).each(index) as row:
            for at, count in vectors(pairs):
                cos, sin = cos_sin(frequencies.data.load(at, count) * positions.data[row].to(F32))
                out.row(row).store(at, cos * self.scale, count)
                out.row(row).store(at + pairs, sin * self.scale, count)

    def _split(self, out: Operand) -> Split:
        return Split(out.length, 4 * out.row_size)


@dataclass(frozen=True)
class TurnHeads(Kernel):
    def task_count(self, *operands: Operand) -> Index:
        x = operands[0]
        return Split(x.length, x.row_size).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        x, angles, out = operands
        heads, size = x.row_shape
        with Split(x.length, x.row_size).each(index) as row, loop(heads) as head:
            copy_head(x.row(row) + head * size, size, out.row(row) + head * size, angles, row)
