"""Products of quantized blocks with int8 activations. Both have a scale for each 32 elements.

A step multiplies 32 elements in integers, exactly, and adds the scaled sums to float totals. In a
row of activations it takes 32 codes, their scale, and a word for each half of the codes: where the
sums start, which undoes the weights' offset, or else the codes' scaled sum, for their minimum.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Protocol

from oploom.devices.cpu.jit.flow import loop
from oploom.devices.cpu.jit.maths import (
    fold,
    magnitude_bits,
    max_lanes,
    reciprocal_or_zero,
    scale_to_int,
    sum_lanes,
)
from oploom.devices.cpu.jit.memory import Pointer
from oploom.devices.cpu.jit.values import (
    F32,
    I8,
    I16,
    I32,
    LANES,
    Index,
    Value,
    constant,
    fma,
    join,
    maximum,
)
from oploom.devices.cpu.kernels.block_rows import STEP
from oploom.devices.cpu.kernels.tiles import MAX_STRIPS, PANEL, WORD_BYTES, Products
from oploom.devices.cpu.targets import Target
from oploom.tensor import UINT8, DType
from oploom.tensor.encodings import Encoding

QUADS = STEP // WORD_BYTES
STEP_BYTES = STEP + 3 * WORD_BYTES

_LARGEST_CODE = 127
_LARGEST_SHORT = 32767


class Columns(Protocol):
    """One step of a strip's weights."""

    def quad(self, index: int) -> Value:
        """Four codes of each column, as bytes."""

    def factor(self, which: int, group: int) -> Value:
        """Each column's scale (0) or minimum (1)."""

    def multipliers(self) -> Value:
        """For `is_paired`, both groups' multipliers as int16. The scale then leaves them out."""


@dataclass(frozen=True)
class Groups(Products):
    """`byte_pairs` and `signed_bytes` are those of the target."""

    depth, group = STEP, 4
    element: DType = UINT8
    encoding: Encoding = field(kw_only=True)
    byte_pairs: bool = field(kw_only=True)
    signed_bytes: bool = field(kw_only=True)

    @property
    def is_wide(self) -> bool:
        """Whether the weights' values need all eight bits."""
        return bool(self.encoding.table) or self.encoding.codes.bits == 8

    @property
    def is_paired(self) -> bool:
        """Whether a step's two groups share each word, so that each has one of a sum's int16."""
        return self.byte_pairs and self.encoding.group < STEP

    def in_order(self, x: Value) -> Value:
        """A step's elements as they are multiplied."""
        places = [i // 4 * 2 + i % 2 + i // 2 % 2 * STEP // 2 for i in range(STEP)]
        return x[places] if self.is_paired else x

    @property
    def scales(self) -> int:
        """How many times a step's sums are scaled."""
        return 1 if self.is_paired else STEP // self.encoding.group

    @property
    def offset(self) -> int:
        """What the bytes that are multiplied exceed the weights' values by."""
        return 128 * (not self.signed_bytes) if self.is_wide else self.encoding.codes.zero

    @property
    def run(self) -> int:
        """The quads in an integer sum. Each of its two int16 takes two products of a quad."""
        return QUADS // (2 if self.byte_pairs and self.is_wide else self.scales)

    def row_bytes(self, length: int) -> int:
        return length // STEP * STEP_BYTES

    def height(self, target: Target) -> int:
        return min(4, super().height(target))  # Scales and minima need registers too.

    def width(self, target: Target, rows: int) -> int:
        # No sum outlives a step, so a tile can take its strips in turn.
        return MAX_STRIPS if rows == 1 else self.at_once(target)

    def at_once(self, target: Target) -> int:
        """How many strips have their sums in registers together."""
        return super().width(target, self.height(target))

    def accumulate(
        self, target: Target, rows: list[Pointer], strips: Sequence[Columns], totals: Pointer
    ) -> None:
        """Add one step's products to `totals`, whose rows are a panel apart."""
        count = self.at_once(target)
        for first in range(0, len(strips), count):
            self._accumulate(target, rows, strips[first : first + count], totals + first * LANES)

    def _accumulate(
        self, target: Target, rows: list[Pointer], strips: Sequence[Columns], totals: Pointer
    ) -> None:
        for part, first in enumerate(range(0, QUADS, QUADS // self.scales)):
            starts = range(first, first + QUADS // self.scales, self.run)
            runs = [self._sums(target, rows, strips, start) for start in starts]
            groups = range(2) if self.is_paired else [part]
            for s, strip in enumerate(strips):
                scale, ones = strip.factor(0, part), constant(0x00010001, I32, LANES)
                multipliers = strip.multipliers() if self.is_paired else ones
                minima = {g: strip.factor(1, g) for g in groups if self.encoding.minimum}
                for r, row in enumerate(rows):
                    extras, cell = (row + STEP).view(F32), totals + (r * PANEL + s * LANES)
                    wide = (self._widen(target, run[r][s], multipliers) for run in runs)
                    total = fma(reduce(Value.__add__, wide).to(F32), scale * extras[0], cell.load())
                    for group, minimum in minima.items():
                        total = fma(minimum, extras[1 + group], total)
                    cell.store(0, total)

    def _sums(
        self, target: Target, rows: list[Pointer], strips: Sequence[Columns], first: int
    ) -> list[list[Value]]:
        words = [row.view(I32) for row in rows]
        zero = constant(0, I32)
        starts = [each[QUADS + 1 + first // self.run] if self.offset else zero for each in words]
        sums = [[start.splat(LANES)] * len(strips) for start in starts]
        for quad in range(first, first + self.run):
            columns = [strip.quad(quad) for strip in strips]
            for row, row_sums in zip(words, sums, strict=True):
                word = target.multiplier(row[quad])
                for s, column in enumerate(columns):
                    row_sums[s] = self._dot(target, row_sums[s], column, word)
        return sums

    def _dot(self, target: Target, total: Value, column: Value, word: Value) -> Value:
        if not self.byte_pairs:
            return target.settle(target.dot_bytes(total, column, word.splat(LANES)))
        pairs = target.settle(target.pair_products(column, word.splat(LANES)))
        return target.settle(total.view(I16) + pairs).view(I32)

    def _widen(self, target: Target, sums: Value, multipliers: Value) -> Value:
        zeros = constant(0, I32, LANES)
        return target.dot_shorts(zeros, sums, multipliers) if self.byte_pairs else sums

    def quantize(self, values: Pointer, length: Index, gain: float, record: Pointer) -> None:
        """Write a row of activations, which are `gain` times too large."""
        with loop(length // STEP) as step:
            x, out = self.in_order(values.load(step * STEP, STEP, STEP)), record + step * STEP_BYTES
            scale = self._reach(x) * (1 / _LARGEST_CODE)
            codes = scale_to_int(x, reciprocal_or_zero(scale))
            out.view(I8).store(0, codes.to(I8))
            extras = out + STEP
            extras.view(F32)[0] = scale = scale * (1 / gain)
            for i, halves in enumerate(self._halves(codes)):
                if self.encoding.minimum and self.is_paired:
                    extras.view(F32).store(1, halves.to(F32) * scale)
                elif self.encoding.minimum:
                    extras.view(F32)[1 + i] = sum_lanes(halves).to(F32) * scale
                elif self.byte_pairs:
                    extras.view(I16).store(2 + 2 * i, (halves * -self.offset).to(I16))
                else:
                    extras.view(I32)[1 + i] = sum_lanes(halves) * -self.offset

    def _reach(self, x: Value) -> Value:
        """What the largest code stands for, so that no int16 overflows. NaN if `x` holds one."""
        peak = max_lanes(magnitude_bits(x))
        codes, products = self.encoding.codes, 2 * self.run
        weight = 128 if self.is_wide else codes.zero or (1 << codes.bits) - 1
        if self.byte_pairs and weight * products * _LARGEST_CODE > _LARGEST_SHORT:
            allowed = _LARGEST_SHORT // weight - products / 2  # Each code rounds by up to a half.
            sums = join(self._halves(abs(x))) * (_LARGEST_CODE / allowed)
            peak = maximum(peak, max_lanes(magnitude_bits(sums)))
        if self.byte_pairs and self.is_wide:  # A pair of products saturates instead of wrapping.
            peak = maximum(peak, max_lanes(magnitude_bits(x[0::2] + x[1::2])))
        return peak.view(F32)

    def _halves(self, x: Value) -> list[Value]:
        """For each run, the sums of the elements that go to its two int16."""
        size = self.run * WORD_BYTES
        quads = (fold(x[at : at + size], Value.__add__, WORD_BYTES) for at in range(0, STEP, size))
        return [quad[0::2] + quad[1::2] for quad in quads]
