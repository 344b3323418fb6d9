"""The check of indices, as a stage of the native call."""

from dataclasses import dataclass, field

from oploom.devices.cpu.jit.flow import loop, runs
from oploom.devices.cpu.jit.maths import fold
from oploom.devices.cpu.jit.memory import Scratch, Var
from oploom.devices.cpu.jit.values import BOOL, I64, Index, Value, constant, select, traced
from oploom.devices.cpu.kernel import Kernel, Operand
from oploom.devices.cpu.targets import Target
from oploom.runtime.guards import CheckIndices
from oploom.tensor import Array


@dataclass(frozen=True)
class RefuseBadIndices(Kernel):
    check: CheckIndices = field(repr=False)  # Its wording makes no difference to the code.
    row_step: int

    def task_count(self, *operands: Operand) -> Index:
        indices, extent = operands
        is_bad = Var(constant(0, BOOL))
        step = self.row_step
        # Without rows to skip, all is one long row.
        rows, width = (indices.length, traced(indices.row_size)) if step > 1 else (1, indices.size)
        with loop(0, rows, step) as row:
            for at, count in runs(0, width):
                vector = indices.row(row).load(at, count, lanes=count).to(I64)
                is_bad.value |= fold((vector < 0) | (vector >= extent.length), Value.__or__)
        return select(is_bad.value, -1, 0)

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        pass

    def run(self, indices: Array, extent: Array) -> tuple[()]:
        return self.check.run(indices, extent)
