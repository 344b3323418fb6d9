"""Kernels that put weights and activations into the layout of the matrix product."""

from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import copy_elements, loop, vectors, when
from oploom.devices.cpu.jit.maths import round_up, sqrt
from oploom.devices.cpu.jit.memory import Pointer, Scratch, Var
from oploom.devices.cpu.jit.values import F32, I16, I32, LANES, U8, Index, Value, constant, select
from oploom.devices.cpu.kernel import Kernel, Operand, Shares
from oploom.devices.cpu.kernels.linear_layout import BLOCK_ROWS, Columns, Depth, Strip
from oploom.devices.cpu.kernels.norms import rms_normalize
from oploom.devices.cpu.kernels.quantize import quantize_activations, quantize_weights
from oploom.devices.cpu.kernels.rotation import rotate, rotation_gain
from oploom.devices.cpu.kernels.tiles import PANEL, Bfloat16Pairs, BytePairs, Bytes
from oploom.devices.cpu.targets import Target
from oploom.tensor import BFLOAT16, TensorType


@dataclass(frozen=True)
class PackWeights(Kernel):
    """Inputs: the weights of each part, any biases, and a norm's weight if `takes_root`."""

    strip: Strip
    columns: Columns
    takes_root: bool
    """Whether to take on the factor that SignedRoot leaves out of the norm's weight."""

    def infer_shape(self, *inputs: TensorType) -> TensorType:
        return self.strip.weights_type(self.columns.panels)

    def task_count(self, *operands: Operand) -> Index:
        return self.columns.panels

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        *inputs, packed = operands
        strip, depth, parts = self.strip, self.strip.depth, len(self.columns.widths)
        strips = strip.of_panel(packed, index)
        row = scratch.take(F32, depth.padded)
        codes = scratch.take(U8, depth.products.row_bytes(depth.span)).view(depth.products.element)
        if self.takes_root:
            roots = scratch.take(F32, depth.padded)
            for at, count in vectors(depth.width):
                roots.store(at, sqrt(abs(inputs[-1].data.load(at, count))))
        with loop(PANEL) as column:
            number, lane = column // LANES, column % LANES
            _zero(row, 0, depth.padded)
            bias = Var(0.0)
            for part in range(parts):
                source, is_mine = self._source_row(part, index, column)
                with when(is_mine):
                    copy_elements(inputs[part].row(source), depth.width, row)
                    if strip.biased:
                        bias.value = inputs[parts + part].data[source]
            if strip.biased:
                strip.biases(strips[number])[lane] = bias.value
            if self.takes_root:
                for at, _ in vectors(depth.width):
                    row.store(at, row.load(at) * roots.load(at))
            if isinstance(depth.products, Bytes):
                rotate(row, depth.padded)
            for span, length in depth.spans():
                values = row + span * depth.span
                if isinstance(depth.products, Bytes):
                    scale = quantize_weights(depth.products, values, length, codes)
                    strip.scales(strips[number], span)[lane] = scale
                else:
                    _convert(values, length, codes)
                self._scatter(codes, length, strip.elements(strips, span)[number], lane)

    def _source_row(self, part: int, panel: Value, column: Value) -> tuple[Value, Value]:
        """Which row of a part's weights a column holds, and whether it holds one of that part."""
        columns = self.columns
        width, panels = columns.outputs[0 if columns.gated else part]
        row = (panel - panels.start) * columns.per_panel + column % columns.per_panel
        is_mine = (row >= 0) & (row < width)
        return row, is_mine & (column // columns.per_panel).eq(part if columns.gated else 0)

    def _scatter(self, codes: Pointer, length: Index, strip: Pointer, lane: Value) -> None:
        products = self.strip.depth.products
        unit = I16 if products.group * products.element.itemsize == 2 else I32
        planes = products.depth // products.group
        with loop(length // products.depth) as step:
            for plane in range(planes):
                word = (codes + plane * BytePairs.PLANE_BYTES).view(unit)[step]
                strip.view(unit)[(step * planes + plane) * LANES + lane] = word


@dataclass(frozen=True)
class SignedRoot(Kernel):
    """The square roots of a norm's weight, with its signs.

    Large norm weights make outliers of activations. Quantization loses less if the matrix that
    follows takes on half of each.
    """

    def infer_shape(self, weight: TensorType) -> TensorType:
        return TensorType(weight.shape, F32)

    def task_count(self, *operands: Operand) -> Index:
        return 1

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        weight, out = operands
        with loop(weight.length) as i:
            root = sqrt(abs(weight.data[i]))
            out.data[i] = select(weight.data[i] < 0, -root, root)


@dataclass(frozen=True)
class PackActivations(Kernel):
    """Inputs: x, and the weight of an RMSNorm if `norm_eps` is set."""

    depth: Depth
    norm_eps: float | None

    def infer_shape(self, *inputs: TensorType) -> TensorType:
        x = inputs[0]
        return self.depth.activations_type(x.nbytes // x.dtype.itemsize // self.depth.width)

    def task_count(self, *operands: Operand) -> Index:
        return self._shares(operands[0]).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        x, *norm, packed = operands
        depth, products = self.depth, self.depth.products
        row = scratch.take(F32, depth.padded)
        with self._shares(x).each(index) as number:
            source = x.data + number * depth.width
            _zero(row, depth.width, depth.padded)
            if self.norm_eps is None:
                copy_elements(source, depth.width, row)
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
            depth.scale(record)[0] = scale * (1 / rotation_gain(depth.padded))
            depth.first_sum(record)[0] = first_sum
        else:
            dtype = BFLOAT16 if isinstance(products, Bfloat16Pairs) else F32
            _convert(values, length, record.view(dtype))

    def _shares(self, x: Operand) -> Shares:
        return Shares(x.size // self.depth.width, self.depth.padded)


def _convert(source: Pointer, length: Index, out: Pointer) -> None:
    with loop(0, length, LANES) as at:
        out.store(at, source.load(at))


def _zero(row: Pointer, start: int, stop: int) -> None:
    with loop(round_up(start + 1, LANES) - LANES, stop, LANES) as at:
        row.store(at, constant(0, F32, LANES))
