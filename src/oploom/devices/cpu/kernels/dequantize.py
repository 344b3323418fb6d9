"""From the codes and scales of a Quantized to float32."""

from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import vectors
from oploom.devices.cpu.jit.memory import Scratch
from oploom.devices.cpu.jit.values import F32, I32, LANES, U8, Index, Value, shuffle
from oploom.devices.cpu.kernel import Kernel, Operand, Shares
from oploom.devices.cpu.targets import Target


@dataclass(frozen=True)
class DequantizeRows(Kernel):
    """A vector must not straddle two groups."""

    group: int

    def task_count(self, codes: Operand, scales: Operand, out: Operand) -> Index:
        return Shares(out.length, out.row_size).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        codes, scales, out = operands
        with Shares(out.length, out.row_size).each(index) as row:
            for at, count in vectors(out.row_size):
                if codes.data.dtype == U8:
                    pairs = codes.row(row).load(at // 2, (count + 1) // 2, LANES // 2).to(I32)
                    order = [lane // 2 + lane % 2 * LANES // 2 for lane in range(LANES)]
                    vector = shuffle(pairs & 15, pairs >> 4, order) - 8
                else:
                    vector = codes.row(row).load(at, count)
                out.row(row).store(at, vector.to(F32) * scales.row(row)[at // self.group], count)
