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
    def offset(self) -> int:
        """What the bytes that are multiplied exceed the weights' values by."""
        return 128 * (not self.signed_bytes) if self.is_wide else self.encoding.codes.zero

    @property
    def run(self) -> int:
        """The quads in an integer sum. Each of its two int16 takes two products of a quad."""
        return QUADS // 2 if self.byte_pairs and self.is_wide else self.encoding.group // WORD_BYTES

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
        per_group = self.encoding.group // WORD_BYTES
        for group, first in enumerate(range(0, QUADS, per_group)):
            starts = range(first, first + per_group, self.run)
            runs = [self._sums(target, rows, strips, start) for start in starts]
            scales = [strip.factor(0, group) for strip in strips]
            minima = [strip.factor(1, group) for strip in strips if self.encoding.minimum]
            for r, row in enumerate(rows):
                extras = (row + STEP).view(F32)
                for s, scale in enumerate(scales):
                    sums = reduce(Value.__add__, (self._widen(target, run[r][s]) for run in runs))
                    cell = totals + (r * PANEL + s * LANES)
                    total = fma(sums.to(F32), scale * extras[0], cell.load())
                    cell.store(0, fma(minima[s], extras[1 + group], total) if minima else total)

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

    def _widen(self, target: Target, sums: Value) -> Value:
        if not self.byte_pairs:
            return sums
        return target.dot_shorts(constant(0, I32, LANES), sums, constant(0x00010001, I32, LANES))

    def quantize(self, values: Pointer, length: Index, gain: float, record: Pointer) -> None:
        """Write a row of activations, which are `gain` times too large."""
        with loop(length // STEP) as step:
            x, out = values.load(step * STEP, STEP, STEP), record + step * STEP_BYTES
            scale = self._reach(x) * (1 / _LARGEST_CODE)
            codes = scale_to_int(x, reciprocal_or_zero(scale))
            out.view(I8).store(0, codes.to(I8))
            extras = out + STEP
            extras.view(F32)[0] = scale = scale * (1 / gain)
            for i, halves in enumerate(self._halves(codes)):
                if self.encoding.minimum:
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
