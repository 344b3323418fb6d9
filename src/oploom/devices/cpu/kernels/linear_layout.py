"""How a linear layer's weights and activations lie in memory for its matrix product.

The depth is cut into spans, so that the working set stays in cache. In int8, each row of weights
and of activations has a scale for each span.

A panel is 64 outputs, in four strips. Weights are [4][panels][strip], so a thread that walks the
panels reads four long streams, which is what keeps a memory system busiest. A strip holds its
scales, its biases, then its elements.

Activations are blocks of rows: [span][row][record]. A record ends with its scale and the value that
its sums start from.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import loop
from oploom.devices.cpu.jit.maths import ceil_div, round_up
from oploom.devices.cpu.jit.memory import CACHE_LINE, Pointer
from oploom.devices.cpu.jit.values import F32, I32, LANES, U8, Index, Value, minimum
from oploom.devices.cpu.kernel import Operand
from oploom.devices.cpu.kernels.groups import Groups
from oploom.devices.cpu.kernels.tiles import (
    MAX_STRIPS,
    PANEL,
    Bfloat16Pairs,
    BytePairs,
    Bytes,
    Floats,
    Matrix,
    Products,
)
from oploom.tensor import BFLOAT16, TensorType
from oploom.tensor.encodings import ROTATION_UNIT

BLOCK_ROWS = 48
GROUPS_SPAN = 256

_TRAILER_BYTES = 8
# Short spans win back the precision that the bounds of BytePairs cost.
_LONGEST_SPAN = {BytePairs: 4 * BytePairs.PLANE_BYTES, Bytes: 1024, Bfloat16Pairs: 512, Floats: 256}


@dataclass(frozen=True)
class Depth:
    """The summed axis of a product, of `width` elements before padding."""

    products: Products
    width: int

    @property
    def padded(self) -> int:
        if isinstance(self.products, Groups):
            return self.products.encoding.padded(self.width)
        return round_up(self.width, ROTATION_UNIT)

    @property
    def span(self) -> int:
        """The length of every span but the last, which may be shorter."""
        if isinstance(self.products, Groups):
            return GROUPS_SPAN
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
    def _record_bytes(self) -> int:
        return round_up(self.products.row_bytes(self.span) + _TRAILER_BYTES, CACHE_LINE // 4)


@dataclass(frozen=True)
class Strip:
    """The weights of 16 outputs."""

    depth: Depth
    biased: bool

    def weights_type(self, panels: int) -> TensorType:
        size = self._header_bytes + self.element_bytes(self.depth.padded)
        return TensorType((MAX_STRIPS, panels, size), U8)

    def of_panel(self, weights: Operand, panel: Value) -> Matrix:
        return Matrix(weights.data + panel * weights.row_shape[1], weights.row_size)

    def scales(self, strip: Pointer, span: Value) -> Pointer:
        return strip.view(BFLOAT16) + span * LANES

    def biases(self, strip: Pointer) -> Pointer:
        return (strip + self._scale_bytes).view(F32)

    def elements(self, strips: Matrix, span: Value) -> Matrix:
        return strips.shifted(
            offset=span * self.element_bytes(self.depth.span) + self._header_bytes
        )

    def element_bytes(self, length: int) -> int:
        return length * LANES * self.depth.products.element.itemsize

    @property
    def _scale_bytes(self) -> int:
        count = self.depth.span_count * LANES * isinstance(self.depth.products, Bytes)
        return round_up(count * BFLOAT16.itemsize, CACHE_LINE)

    @property
    def _header_bytes(self) -> int:
        return self._scale_bytes + self.biased * LANES * F32.itemsize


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

    def source_row(self, part: int, panel: Value, column: Value) -> tuple[Value, Value]:
        """Which row of a part's weights a column holds, and whether it holds one of that part."""
        width, panels = self.outputs[0 if self.gated else part]
        row = (panel - panels.start) * self.per_panel + column % self.per_panel
        is_mine = (row >= 0) & (row < width)
        return row, is_mine & (column // self.per_panel).eq(part if self.gated else 0)
