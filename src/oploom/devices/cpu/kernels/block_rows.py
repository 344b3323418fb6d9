"""Reads rows of quantized blocks as files hold them, following their Encoding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from oploom.devices.cpu.jit.flow import loop, vectors, when
from oploom.devices.cpu.jit.maths import ceil_div
from oploom.devices.cpu.jit.memory import Pointer, Scratch
from oploom.devices.cpu.jit.values import F32, I8, I32, U8, Index, Value, constant, fma
from oploom.devices.cpu.kernel import Kernel, Operand, Shares
from oploom.devices.cpu.kernels.rotation import rotation_gain, unrotate
from oploom.devices.cpu.targets import Target
from oploom.tensor.encodings import Encoding, Numbers

STEP = 32
"""Kernels take this many weights at a time: one group, or two."""


@dataclass(frozen=True)
class Factor:
    """A block's scale or minimum, and the multiplier of each group of a step, if it has any."""

    base: Value
    multipliers: list[Value]

    def of_group(self, group: int) -> Value:
        return self.base * self.multipliers[group].to(F32) if self.multipliers else self.base


@dataclass(frozen=True)
class Step:
    """Its unsigned codes, its scale and, if the encoding has one, its minimum."""

    number: Value
    codes: Value
    factors: list[Factor]


def steps_of(encoding: Encoding, row: Pointer, width: int) -> Iterator[Step]:
    """Emit a loop over a row."""
    count, per_block = encoding.padded(width) // STEP, encoding.block // STEP
    groups = STEP // encoding.group
    with loop(ceil_div(count, per_block)) as index:
        block = row + index * encoding.block_bytes
        for i in range(per_block):
            with when(index * per_block + i < count):
                factors = [
                    Factor(
                        (block + offset).view(encoding.scale_dtype)[0],
                        [_signed(each, block, i * groups + g) for g in range(groups) if each],
                    )
                    for offset, each in encoding.factors
                ]
                codes = _stored(encoding.codes, block, i * STEP, STEP)
                yield Step(index * per_block + i, codes, factors)


def _stored(numbers: Numbers, block: Pointer, first: int, count: int) -> Value:
    total, place = constant(0, U8, count), 0
    for part in numbers.parts:
        offsets, shifts = np.divmod(part.starts[first : first + count], 8)
        low, size = int(offsets.min()), int(np.ptp(offsets)) + 1
        bytes_ = block.load(low, size, lanes=size)[(offsets - low).tolist()]
        total |= (bytes_ >> constant(shifts.tolist(), U8) & (1 << part.width) - 1) << place
        place += part.width
    return total ^ numbers.zero * numbers.twos_complement


def _signed(numbers: Numbers, block: Pointer, index: int) -> Value:
    return ((_stored(numbers, block, index, 1).to(I32) - numbers.zero) * numbers.sign).to(I8)


@dataclass(frozen=True)
class DecodeRows(Kernel):
    """Inputs: the bytes, and the channels if they are rotated."""

    encoding: Encoding

    def task_count(self, *operands: Operand) -> Index:
        return Shares(operands[-1].length, operands[-1].row_size).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        data, *channels, out = operands
        padded = self.encoding.padded(out.row_size)
        rotated = scratch.take(F32, padded)
        with Shares(out.length, out.row_size).each(index) as row:
            self._decode(target, data.row(row), padded, rotated if channels else out.row(row))
            for factors in channels:
                unrotate(rotated, padded)
                for at, count in vectors(out.row_size):
                    scaled = factors.data.load(at, count) * (1 / math.sqrt(rotation_gain(padded)))
                    out.row(row).store(at, rotated.load(at) * scaled, count)

    def _decode(self, target: Target, row: Pointer, width: int, out: Pointer) -> None:
        encoding, size = self.encoding, self.encoding.group
        for step in steps_of(encoding, row, width):
            codes = step.codes.to(I32) - encoding.codes.zero
            if encoding.table:
                twice = step.codes[[*range(STEP)] * 2]
                codes = target.look_up(encoding.table, twice)[:STEP].view(I8).to(I32)
            for group in range(STEP // size):
                scale, *minimum = (factor.of_group(group) for factor in step.factors)
                values = codes[group * size : (group + 1) * size].to(F32)
                values = fma(values, scale, *minimum) if minimum else values * scale
                out.store(step.number * STEP + group * size, values)
