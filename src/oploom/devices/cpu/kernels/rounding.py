"""Rounds float weights to rot4, with no calibration."""

from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import loop
from oploom.devices.cpu.jit.maths import max_lanes, scale_to_int, sum_lanes
from oploom.devices.cpu.jit.memory import Pointer, Scratch, Var
from oploom.devices.cpu.jit.values import (
    F32,
    I8,
    U8,
    Index,
    Value,
    maximum,
    minimum,
    select,
)
from oploom.devices.cpu.kernel import Kernel, Operand, Shares
from oploom.devices.cpu.kernels.block_rows import STEP
from oploom.devices.cpu.kernels.packing import WeightRows
from oploom.devices.cpu.kernels.quantize import bfloat16_above
from oploom.devices.cpu.kernels.rotation import rotation_gain
from oploom.devices.cpu.targets import Target
from oploom.ops.encoded import PEAK_OVERSHOOTS
from oploom.tensor import BFLOAT16, TensorType
from oploom.tensor.encodings import ENCODINGS, row_bytes

ROT4 = ENCODINGS["rot4"]

_GROUPS = ROT4.block // STEP
_GROUP_BYTES = 1 + STEP // 2


@dataclass(frozen=True)
class RoundRows(Kernel):
    """Inputs: a matrix, and the weight of a norm if it takes on that weight's root."""

    def infer_shape(self, weight: TensorType, *norm: TensorType) -> TensorType:
        return TensorType((weight.shape[0], row_bytes(ROT4.name, weight.shape[1])), U8)

    def task_count(self, weight: Operand, *others: Operand) -> Index:
        return Shares(weight.length, weight.row_size).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        weight, *norm, out = operands
        rows = WeightRows(scratch, weight.row_size, *norm)
        steps = scratch.take(F32, _GROUPS)
        with Shares(weight.length, weight.row_size).each(index) as number:
            rows.clear()
            rows.load(weight.row(number))
            rows.rotate()
            with loop(0, rows.padded, ROT4.block) as start:
                block = out.row(number) + start // ROT4.block * ROT4.block_bytes
                count = minimum(rows.padded - start, ROT4.block) // STEP
                _round(rows.row + start, count, rotation_gain(rows.padded) ** -0.5, steps, block)


def _round(values: Pointer, count: Value, factor: float, steps: Pointer, block: Pointer) -> None:
    def group(index: Value) -> Value:
        return values.load(index * STEP, STEP, STEP) * factor

    largest = Var(0.0)
    with loop(count) as index:
        steps[index] = step = _best_step(group(index))
        # A weight that is not finite makes the scale NaN.
        largest.value = maximum(abs(step), largest.value) + sum_lanes(group(index) * 0)
    block.view(BFLOAT16)[0] = scale = bfloat16_above(largest.value * (1 / 127))
    with loop(count) as index:
        multiplier = scale_to_int(steps[index], _inverse(scale))
        codes = _codes(group(index) * _inverse(multiplier.to(F32) * scale)) + 8
        out = block + (2 + index * _GROUP_BYTES)
        out.view(I8)[0] = multiplier.to(I8)
        out.store(1, (codes[0::2] | codes[1::2] << 4).to(U8))


def _best_step(x: Value) -> Value:
    """Of the least-squares steps for some roundings, the one that leaves the smallest error."""
    high, low = max_lanes(x), max_lanes(-x)
    peak = select(high > low, high, -low)
    unit = x * _inverse(peak)
    best = Var(0.0)
    explained = Var(0.0)
    for beyond in PEAK_OVERSHOOTS:
        codes = _codes(unit * -(8 + beyond)).to(F32)
        overlap = sum_lanes(codes * unit)
        step = overlap / sum_lanes(codes * codes)
        best.value = select(overlap * step > explained.value, step, best.value)
        explained.value = maximum(overlap * step, explained.value)
    return best.value * peak


def _codes(x: Value) -> Value:
    return scale_to_int(minimum(maximum(x, -8.0), 7.0), 1.0)


def _inverse(x: Value) -> Value:
    return select(abs(x) > 2.0**-126, 1.0 / x, 0.0)
