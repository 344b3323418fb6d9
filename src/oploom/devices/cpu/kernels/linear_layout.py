"""How a linear layer's weights and activations lie in memory for its matrix product.

The depth is cut into spans, so that the working set stays in cache. Activations have a scale for
each span, and weights one for each output.

Weights are panels of 64 outputs: [span][strip][elements], then 64 scales, then 64 biases if there
are any. Activations are blocks of rows: [span][row][record], and a record ends with its scale and
the value that its sums start from.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import loop
from oploom.devices.cpu.jit.maths import ceil_div, round_up
from oploom.devices.cpu.jit.memory import CACHE_LINE, Pointer
from oploom.devices.cpu.jit.values import F32, I32, LANES, U8, Index, Value, minimum
from oploom.devices.cpu.kernels.rotation import ROTATION_UNIT
from oploom.devices.cpu.kernels.tiles import (
    MAX_STRIPS,
    Bfloat16Pairs,
    BytePairs,
    Bytes,
    Floats,
    Matrix,
    Products,
)
from oploom.devices.cpu.targets import Target
from oploom.tensor import BFLOAT16, DType, TensorType

PANEL = MAX_STRIPS * LANES
BLOCK_ROWS = 48

_TRAILER_BYTES = 8
# Short spans also win back the precision that the bounds of BytePairs cost.
_LONGEST_SPAN = {BytePairs: 256, Bytes: 1024, Bfloat16Pairs: 512, Floats: 256}


def choose_products(target: Target, quantized: bool, stored: DType) -> Products:
    if quantized:
        return BytePairs() if target.byte_pairs else Bytes()
    return Bfloat16Pairs() if stored == BFLOAT16 and target.bfloat16_pairs else Floats(stored)


@dataclass(frozen=True)
class Depth:
    """The summed axis of a product, of `width` elements before padding."""

    products: Products
    width: int

    @property
    def padded(self) -> int:
        return round_up(self.width, ROTATION_UNIT)

    @property
    def span(self) -> int:
        """The length of every span but the last, which may be shorter."""
        count = ceil_div(self.padded, _LONGEST_SPAN[type(self.products)])
        return round_up(ceil_div(self.padded, count), ROTATION_UNIT)

    @property
    def span_count(self) -> int:
        return ceil_div(self.padded, self.span)

    def spans(self) -> Iterator[tuple[Value, Index]]:
        """Emit a loop over the spans, with the number and the length of each."""
        with loop(self.span_count) as number:
            is_even = self.padded % self.span == 0
            left = self.padded - number * self.span
            yield number, self.span if is_even else minimum(self.span, left)

    def activations_type(self, rows: int) -> TensorType:
        block = self.span_count * BLOCK_ROWS * self._record_bytes
        return TensorType((ceil_div(rows, BLOCK_ROWS), block), U8)

    def records(self, block: Pointer, span: Value) -> Matrix:
        return Matrix(block + span * (BLOCK_ROWS * self._record_bytes), self._record_bytes)

    def scale(self, record: Pointer) -> Pointer:
        return (record + (self._record_bytes - _TRAILER_BYTES)).view(F32)

    def first_sum(self, record: Pointer) -> Pointer:
        return self.scale(record).view(I32) + 1

    @property
    def span_bytes(self) -> int:
        """The weights of one span of one panel."""
        return self.span * PANEL * self.products.element.itemsize

    def strips(self, panel: Pointer, span: Value, length: Index) -> Matrix:
        strip_bytes = length * (LANES * self.products.element.itemsize)
        return Matrix(panel + span * self.span_bytes, strip_bytes)

    def scales(self, panel: Pointer) -> Pointer:
        return (panel + self._code_bytes).view(F32)

    def biases(self, panel: Pointer) -> Pointer:
        return self.scales(panel) + PANEL

    def panel_bytes(self, biased: bool) -> int:
        return self._code_bytes + (1 + biased) * PANEL * F32.itemsize

    @property
    def _code_bytes(self) -> int:
        return self.padded * PANEL * self.products.element.itemsize

    @property
    def _record_bytes(self) -> int:
        codes = self.span // self.products.depth * self.products.row_step
        return round_up(codes + _TRAILER_BYTES, CACHE_LINE // 4)


@dataclass(frozen=True)
class Columns:
    """The outputs of a layer's parts, each of which starts a new panel.

    A gated layer has one output. Its panels hold 32 columns of the gate, then the same of the rest.
    """

    widths: tuple[int, ...]
    gated: bool

    @property
    def per_panel(self) -> int:
        return PANEL // 2 if self.gated else PANEL

    @property
    def outputs(self) -> list[tuple[int, range]]:
        """The width and the panels of each output."""
        found: list[tuple[int, range]] = []
        for width in self.widths[:1] if self.gated else self.widths:
            first = found[-1][1].stop if found else 0
            found.append((width, range(first, first + ceil_div(width, self.per_panel))))
        return found

    @property
    def panels(self) -> int:
        return self.outputs[-1][1].stop
