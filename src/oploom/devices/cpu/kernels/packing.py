"""Kernels that put weights and activations into the layout of the matrix product."""

from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import copy_elements, loop, vectors, when
from oploom.devices.cpu.jit.maths import round_up, sqrt
from oploom.devices.cpu.jit.memory import Pointer, Scratch, Var
from oploom.devices.cpu.jit.values import F32, I16, I32, LANES, U8, Index, Value, constant, select
from oploom.devices.cpu.kernel import Kernel, Operand, Shares
from oploom.devices.cpu.kernels.groups import Groups
from oploom.devices.cpu.kernels.linear_layout import BLOCK_ROWS, Columns, Depth, Strip
from oploom.devices.cpu.kernels.norms import rms_normalize
from oploom.devices.cpu.kernels.quantize import quantize_activations, quantize_weights
from oploom.devices.cpu.kernels.rotation import rotate, rotation_gain
from oploom.devices.cpu.kernels.tiles import PANEL, Bfloat16Pairs, BytePairs, Bytes
from oploom.devices.cpu.targets import Target
from oploom.tensor import BFLOAT16, TensorType
from oploom.tensor.encodings import ROTATION_UNIT


class WeightRows:
    """A padded float32 `row` in scratch, for one row of weights after another.

    With a norm's weight, they take on the factor that SignedRoot leaves out of it.
    """

    def __init__(self, scratch: Scratch, width: int, norm: Operand | None = None) -> None:
        self._width, self.padded = width, round_up(width, ROTATION_UNIT)
        self.row = scratch.take(F32, self.padded)
        self._roots = norm and scratch.take(F32, self.padded)
        if norm and self._roots:
            for at, count in vectors(width):
                self._roots.store(at, sqrt(abs(norm.data.load(at, count))))

    def clear(self) -> None:
        _zero(self.row, 0, self.padded)

    def load(self, source: Pointer) -> None:
        copy_elements(source, self._width, self.row)

    def rotate(self) -> None:
        if self._roots:
            _multiply(self.row, self._roots, self._width)
        rotate(self.row, self.padded)


@dataclass(frozen=True)
class PackWeights(Kernel):
    """Inputs: the weights of each part, any biases, and a norm's weight if `takes_root`."""

    strip: Strip
    columns: Columns
    takes_root: bool

    def infer_shape(self, *inputs: TensorType) -> TensorType:
        return self.strip.weights_type(self.columns.panels)

    def task_count(self, *operands: Operand) -> Index:
        return self.columns.panels

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        *inputs, packed = operands
        strip, depth, parts = self.strip, self.strip.depth, len(self.columns.widths)
        strips = strip.of_panel(packed, index)
        rows = WeightRows(scratch, depth.width, inputs[-1] if self.takes_root else None)
        codes = scratch.take(U8, depth.products.row_bytes(depth.span)).view(depth.products.element)
        with loop(PANEL) as column:
            number, lane = column // LANES, column % LANES
            rows.clear()
            bias = Var(0.0)
            for part in range(parts):
                source, is_mine = self.columns.source_row(part, index, column)
                with when(is_mine):
                    rows.load(inputs[part].row(source))
                    if strip.biased:
                        bias.value = inputs[parts + part].data[source]
            if strip.biased:
                strip.biases(strips[number])[lane] = bias.value
            if isinstance(depth.products, Bytes):
                rows.rotate()
            for span, length in depth.spans():
                values = rows.row + span * depth.span
                if isinstance(depth.products, Bytes):
                    scale = quantize_weights(depth.products, values, length, codes)
                    strip.scales(strips[number], span)[lane] = scale
                else:
                    _convert(values, length, codes)
                self._scatter(codes, length, strip.elements(strips, span)[number], lane)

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
    """Inputs: x, the weight of an RMSNorm if `norm_eps` is set, and any factors for channels."""

    depth: Depth
    norm_eps: float | None

    def infer_shape(self, *inputs: TensorType) -> TensorType:
        x = inputs[0]
        return self.depth.activations_type(x.nbytes // x.dtype.itemsize // self.depth.width)

    def task_count(self, *operands: Operand) -> Index:
        return self._shares(operands[0]).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        x, *factors, packed = operands
        depth = self.depth
        row = scratch.take(F32, depth.padded)
        with self._shares(x).each(index) as number:
            source = x.data + number * depth.width
            _zero(row, depth.width, depth.padded)
            if self.norm_eps is None:
                copy_elements(source, depth.width, row)
            else:
                rms_normalize(source, factors.pop(0).data, depth.width, self.norm_eps, row)
            for channels in factors:
                _multiply(row, channels.data, depth.width)
            if self._is_rotated:
                rotate(row, depth.padded)
            for span, length in depth.spans():
                record = depth.records(packed.row(number // BLOCK_ROWS), span)[number % BLOCK_ROWS]
                self._encode(row + span * depth.span, length, record)

    @property
    def _is_rotated(self) -> bool:
        products = self.depth.products
        is_groups = isinstance(products, Groups) and products.encoding.is_rotated
        return is_groups or isinstance(products, Bytes)

    def _encode(self, values: Pointer, length: Index, record: Pointer) -> None:
        depth, products = self.depth, self.depth.products
        if isinstance(products, Groups):
            gain = rotation_gain(depth.padded) ** 0.5 if self._is_rotated else 1
            products.quantize(values, length, gain, record)
        elif isinstance(products, Bytes):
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


def _multiply(row: Pointer, factors: Pointer, width: int) -> None:
    for at, count in vectors(width):
        row.store(at, row.load(at) * factors.load(at, count))


def _zero(row: Pointer, start: int, stop: int) -> None:
    with loop(round_up(start + 1, LANES) - LANES, stop, LANES) as at:
        row.store(at, constant(0, F32, LANES))
