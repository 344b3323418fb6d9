"""From rotated float32 to the int8 codes that Bytes and BytePairs multiply."""

from oploom.devices.cpu.jit.flow import loop
from oploom.devices.cpu.jit.maths import (
    fold,
    magnitude_bits,
    max_lanes,
    reciprocal_or_zero,
    scale_to_int,
    sqrt,
    sum_lanes,
)
from oploom.devices.cpu.jit.memory import Pointer, Var
from oploom.devices.cpu.jit.values import (
    F32,
    I8,
    I16,
    I32,
    LANES,
    U8,
    Index,
    Value,
    constant,
    maximum,
)
from oploom.devices.cpu.kernels.tiles import BytePairs, Bytes

_LARGEST_CODE = 127


def quantize_weights(products: Bytes, row: Pointer, width: int, codes: Pointer) -> Value:
    """Write a row of weights as offset codes, and give their scale."""
    scale = _scale(products, row, width, is_weight=True)
    factor = reciprocal_or_zero(scale)
    with loop(0, width, LANES) as at:
        codes.store(at, (scale_to_int(row.load(at), factor) + Bytes.OFFSET).to(U8))
    return scale


def quantize_activations(
    products: Bytes, row: Pointer, width: Index, codes: Pointer
) -> tuple[Value, Value]:
    """Write activations as codes. Give their scale, and the value that their sums start from."""
    scale = _scale(products, row, width, is_weight=False)
    factor = reciprocal_or_zero(scale)
    total = Var(constant(0, I32, LANES))
    with loop(width // LANES) as i:
        vector = scale_to_int(row.load(i * LANES), factor)
        out = codes + i * (products.row_step * LANES // products.depth)
        out.view(I8).store(0, vector.to(I8))
        if isinstance(products, BytePairs):
            (out + LANES).view(I16).store(0, (_sum_eights(vector)[::2] * -Bytes.OFFSET).to(I16))
        else:
            total.value += vector
    return scale, sum_lanes(total.value) * -Bytes.OFFSET


def _scale(products: Bytes, row: Pointer, width: Index, is_weight: bool) -> Value:
    """The smallest step at which the codes meet every bound. NaN if the row holds one."""
    in_pairs = isinstance(products, BytePairs)
    peak = Var(constant(0, I32, LANES))
    with loop(0, width, LANES) as at:
        x = row.load(at)
        sizes = magnitude_bits(x)
        if in_pairs and not is_weight:
            sizes = maximum(sizes, magnitude_bits(x + _partners(x)))
        peak.value = maximum(peak.value, sizes)
    scale = max_lanes(peak.value).view(F32) * (1 / _LARGEST_CODE)
    if not in_pairs:
        return scale

    # Measured in steps, the squares can neither overflow nor vanish.
    factor, longest = reciprocal_or_zero(scale), Var(constant(0, F32, 4))
    with loop(0, width, LANES) as at:
        x = row.load(at) * factor
        longest.value = maximum(longest.value, _sum_eights(x * x))
    allowed = BytePairs.STRIP_NORM if is_weight else BytePairs.ROW_NORM
    return scale * maximum(sqrt(max_lanes(longest.value)) * (1 / allowed), 1.0)


def _sum_eights(x: Value) -> Value:
    """Four lanes: twice the sum over elements 0 and 1 of each word, then twice that of 2 and 3."""
    words = fold(x, Value.__add__, lanes=4)
    return words + _partners(words)


def _partners(x: Value) -> Value:
    return x[[lane ^ 1 for lane in range(x.lanes)]]
