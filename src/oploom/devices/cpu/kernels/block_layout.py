"""How quantized blocks lie in a strip, with the bits that their file gives them.

After its biases, a strip has spans of 256 weights for each of its 16 columns. A span starts with
its scales and then its minima: a float for each group, or one in all and an int8 for each group.
Then each step has a plane for each part of the codes. A plane of w bits is w vectors, each of which
holds 8 / w quads, one above the other.
"""

from dataclasses import dataclass
from itertools import accumulate

from oploom.devices.cpu.jit.flow import loop, when
from oploom.devices.cpu.jit.maths import round_up
from oploom.devices.cpu.jit.memory import CACHE_LINE, Pointer, Scratch, Var
from oploom.devices.cpu.jit.values import F32, I8, I32, LANES, U8, U32, Index, Value, constant
from oploom.devices.cpu.kernel import Kernel, Operand
from oploom.devices.cpu.kernels.block_rows import STEP, Step, steps_of
from oploom.devices.cpu.kernels.groups import QUADS, Groups
from oploom.devices.cpu.kernels.linear_layout import GROUPS_SPAN, Columns, Strip
from oploom.devices.cpu.kernels.tiles import MAX_STRIPS, PANEL
from oploom.devices.cpu.targets import Target
from oploom.tensor import TensorType
from oploom.tensor.encodings import Encoding

SPAN_STEPS = GROUPS_SPAN // STEP

_EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class BlockStrip(Strip):
    @property
    def products(self) -> Groups:
        assert isinstance(self.depth.products, Groups)
        return self.depth.products

    @property
    def encoding(self) -> Encoding:
        return self.products.encoding

    @property
    def groups(self) -> int:
        """In a step."""
        return STEP // self.encoding.group

    @property
    def factor_bytes(self) -> int:
        """Of a span's scales and minima."""
        return round_up(len(self.encoding.factors) * self._one_factor_bytes, CACHE_LINE)

    def element_bytes(self, length: int) -> int:
        spans = -(-length // GROUPS_SPAN)
        return spans * self.factor_bytes + length * LANES * self.encoding.codes.bits // 8

    def base(self, span: Pointer, step: Index, which: int) -> Pointer:
        floats = (span + which * self._one_factor_bytes).view(self.encoding.scale_dtype)
        return floats if self.encoding.multipliers else floats + step * LANES

    def multipliers(self, span: Pointer, step: Index, which: int, group: int) -> Pointer:
        return (self.base(span, 0, which) + LANES).view(I8) + (step * self.groups + group) * LANES

    def vector(self, span: Pointer, step: Index, index: int) -> Pointer:
        vectors = (span + self.factor_bytes).view(U32)
        return vectors + (step * self.encoding.codes.bits + index) * LANES

    def places(self, quad: int) -> list[tuple[int, int, int, int]]:
        """For each part of a quad: its vector, its shift there and in a code, and its mask."""
        widths = [part.width for part in self.encoding.codes.parts]
        return [
            (low + quad * width // 8, quad * width % 8, low, ((1 << width) - 1) * _EACH_BYTE)
            for low, width in zip(accumulate([0, *widths]), widths, strict=False)
        ]

    @property
    def _one_factor_bytes(self) -> int:
        floats = LANES * self.encoding.scale_dtype.itemsize
        if self.encoding.multipliers:
            return floats + SPAN_STEPS * self.groups * LANES
        return SPAN_STEPS * floats


@dataclass(frozen=True)
class PackedStep:
    """A step of a strip, unpacked in registers."""

    strip: BlockStrip
    target: Target
    span: Pointer
    step: Value

    def quad(self, index: int) -> Value:
        codes = constant(0, U32, LANES)
        for vector, shift, low, mask in self.strip.places(index):
            bits = self.strip.vector(self.span, self.step, vector).load()
            codes |= (bits >> shift - low if shift > low else bits << low - shift) & mask << low
        if table := self.strip.encoding.table:
            offset = self.strip.products.offset
            codes = self.target.look_up([value + offset for value in table], codes.view(U8))
        return codes.view(I32)

    def factor(self, which: int, group: int) -> Value:
        base = self.strip.base(self.span, self.step, which).load()
        if not self.strip.encoding.multipliers or (which == 0 and self.strip.products.is_paired):
            return base
        return base * self._multiplier(which, group).to(F32)

    def multipliers(self) -> Value:
        return self._multiplier(0, 0) & 0xFFFF | self._multiplier(0, 1) << 16

    def _multiplier(self, which: int, group: int) -> Value:
        return self.strip.multipliers(self.span, self.step, which, group).load().to(I32)


@dataclass(frozen=True)
class UnpackedStep:
    """A step of a strip in scratch, with a byte for each code and a float32 for each factor."""

    strip: BlockStrip
    span: Pointer
    step: Index

    @staticmethod
    def vectors(strip: BlockStrip) -> int:
        return QUADS + len(strip.encoding.factors) * strip.groups

    def fill(self, packed: PackedStep) -> None:
        values = [packed.quad(index) for index in range(QUADS)] + [
            packed.factor(which, group).view(I32)
            for which in range(len(self.strip.encoding.factors))
            for group in range(self.strip.groups)
        ]
        if self.strip.products.is_paired:
            values[QUADS + 1] = packed.multipliers()  # In place of a second scale.
        for index, value in enumerate(values):
            self._vector(index).store(0, value)

    def quad(self, index: int) -> Value:
        return self._vector(index).load()

    def factor(self, which: int, group: int) -> Value:
        return self._vector(QUADS + which * self.strip.groups + group).view(F32).load()

    def multipliers(self) -> Value:
        return self._vector(QUADS + 1).load()

    def _vector(self, index: int) -> Pointer:
        return self.span.view(I32) + (self.step * self.vectors(self.strip) + index) * LANES


@dataclass(frozen=True)
class PackBlocks(Kernel):
    """Inputs: the bytes of each part, and any biases."""

    strip: BlockStrip
    columns: Columns

    def infer_shape(self, *inputs: TensorType) -> TensorType:
        return self.strip.weights_type(self.columns.panels)

    def task_count(self, *operands: Operand) -> Index:
        return self.columns.panels

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        *inputs, packed = operands
        strip, parts = self.strip, len(self.columns.widths)
        strips = strip.of_panel(packed, index)
        with loop(MAX_STRIPS) as number, loop(0, packed.row_shape[1], CACHE_LINE) as at:
            strips[number].store(at, constant(0, U8, CACHE_LINE))
        with loop(PANEL) as column:
            number, lane = column // LANES, column % LANES
            address = Var(0)
            for part in range(parts):
                source, is_mine = self.columns.source_row(part, index, column)
                with when(is_mine):
                    address.value = inputs[part].row(source).address
                    if strip.biased:
                        strip.biases(strips[number])[lane] = inputs[parts + part].data[source]
            with when(address.value.ne(0)):
                for step in steps_of(strip.encoding, Pointer.at(address.value), strip.depth.width):
                    span = strip.elements(strips, step.number // SPAN_STEPS)[number]
                    self._write(step, span, lane)

    def _write(self, step: Step, span: Pointer, lane: Value) -> None:
        strip, at, numbers = self.strip, step.number % SPAN_STEPS, self.strip.encoding.codes
        for which, factor in enumerate(step.factors):
            strip.base(span, at, which)[lane] = factor.base
            for group, multiplier in enumerate(factor.multipliers):
                strip.multipliers(span, at, which, group)[lane] = multiplier
        moved = strip.products.offset - numbers.zero if numbers.bits == 8 else 0
        quads, words = (
            strip.products.in_order(step.codes + moved).view(U32),
            [constant(0, U32)] * numbers.bits,
        )
        for quad in range(QUADS):
            for vector, shift, low, mask in strip.places(quad):
                words[vector] |= (quads[quad] >> low & mask) << shift
        for vector, word in enumerate(words):
            strip.vector(span, at, vector)[lane] = word
