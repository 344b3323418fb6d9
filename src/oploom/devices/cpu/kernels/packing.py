"""Kernels that put weights and activations into the layout of the matrix product."""

from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import loop, vectors, when
from oploom.devices.cpu.jit.maths import round_up
from oploom.devices.cpu.jit.memory import Pointer, Scratch, Var
from oploom.devices.cpu.jit.values import F32, I16, I32, LANES, U8, Index, Value, constant, traced
from oploom.devices.cpu.kernel import Kernel, Operand, Split
from oploom.devices.cpu.kernels.linear_layout import BLOCK_ROWS, PANEL, Columns, Depth
from oploom.devices.cpu.kernels.norms import rms_normalize
from oploom.devices.cpu.kernels.quantize import quantize_activations, quantize_weights
from oploom.devices.cpu.kernels.rotation import rotate, rotation_gain
from oploom.devices.cpu.kernels.tiles import Bfloat16Pairs, Bytes
from oploom.devices.cpu.targets import Target
from oploom.tensor import BFLOAT16, TensorType


@dataclass(frozen=True)
class PackWeights(Kernel):
    """Inputs: the weights of each part, then their biases, if there are any."""

    depth: Depth
    columns: Columns

    def infer_shape(self, *inputs: TensorType) -> TensorType:
        biased = len(inputs) > len(self.columns.widths)
        return TensorType((self.columns.panels, self.depth.panel_bytes(biased)), U8)

    def task_count(self, *operands: Operand) -> Index:
        return self.columns.panels

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        *inputs, packed = operands
        depth, parts, panel = self.depth, len(self.columns.widths), packed.row(index)
        row = scratch.take(F32, depth.padded)
        codes = scratch.take(depth.products.element, depth.padded)
        with loop(PANEL) as column:
            _zero(row, 0, depth.padded)
            bias = Var(0.0)
            for part in range(parts):
                source, is_mine = self._source_row(part, index, column)
                with when(is_mine):
                    _copy(inputs[part].row(source), depth.width, row)
                    if len(inputs) > parts:
                        bias.value = inputs[parts + part].data[source]
            depth.scales(panel)[column] = self._encode(row, codes)
            if len(inputs) > parts:
                depth.biases(panel)[column] = bias.value
            self._scatter(codes, panel, column)

    def _source_row(self, part: int, panel: Value, column: Value) -> tuple[Value, Value]:
        """Which row of a part's weights a column holds, and whether it holds one of that part."""
        columns = self.columns
        width, panels = columns.outputs[0 if columns.gated else part]
        row = (panel - panels.start) * columns.per_panel + column % columns.per_panel
        is_mine = (row >= 0) & (row < width)
        return row, is_mine & (column // columns.per_panel).eq(part if columns.gated else 0)

    def _encode(self, row: Pointer, codes: Pointer) -> Value:
        products, width = self.depth.products, self.depth.padded
        if isinstance(products, Bytes):
            rotate(row, width)
            return quantize_weights(products, row, width, codes) * (1 / rotation_gain(width))
        _copy(row, width, codes)
        return traced(1.0)

    def _scatter(self, codes: Pointer, panel: Pointer, column: Value) -> None:
        depth, group = self.depth, self.depth.products.group
        unit = I16 if group * codes.dtype.itemsize == 2 else I32
        for span, length in depth.spans():
            source = (codes + span * depth.span).view(unit)
            lane = depth.strips(panel, span, length)[column // LANES].view(unit) + column % LANES
            with loop(length // group) as i:
                lane[i * LANES] = source[i]


@dataclass(frozen=True)
class PackActivations(Kernel):
    """Inputs: x, and the weight of an RMSNorm if `norm_eps` is set."""

    depth: Depth
    norm_eps: float | None

    def infer_shape(self, *inputs: TensorType) -> TensorType:
        x = inputs[0]
        return self.depth.activations_type(x.nbytes // x.dtype.itemsize // self.depth.width)

    def task_count(self, *operands: Operand) -> Index:
        return self._split(operands[0]).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        x, *norm, packed = operands
        depth, products = self.depth, self.depth.products
        row = scratch.take(F32, depth.padded)
        with self._split(x).each(index) as number:
            source = x.data + number * depth.width
            _zero(row, depth.width, depth.padded)
            if self.norm_eps is None:
                _copy(source, depth.width, row)
            else:
                rms_normalize(source, norm[0].data, depth.width, self.norm_eps, row)
            if isinstance(products, Bytes):
                rotate(row, depth.padded)
            for span, length in depth.spans():
                record = depth.records(packed.row(number // BLOCK_ROWS), span)[number % BLOCK_ROWS]
                self._encode(row + span * depth.span, length, record)

    def _encode(self, values: Pointer, length: Index, record: Pointer) -> None:
        depth, products = self.depth, self.depth.products
        if isinstance(products, Bytes):
            scale, first_sum = quantize_activations(products, values, length, record)
            depth.scale(record)[0], depth.first_sum(record)[0] = scale, first_sum
            return
        out = record.view(BFLOAT16 if isinstance(products, Bfloat16Pairs) else F32)
        with loop(0, length, LANES) as at:
            out.store(at, values.load(at))

    def _split(self, x: Operand) -> Split:
        return Split(x.size // self.depth.width, self.depth.padded)


def _copy(source: Pointer, width: int, out: Pointer) -> None:
    for at, count in vectors(width):
        out.store(at, source.load(at, count), count)


def _zero(row: Pointer, start: int, stop: int) -> None:
    with loop(round_up(start + 1, LANES) - LANES, stop, LANES) as at:
        row.store(at, constant(0, F32, LANES))
