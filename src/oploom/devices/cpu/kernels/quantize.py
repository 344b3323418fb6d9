"""From rotated float32 to the int8 codes that Bytes and BytePairs multiply."""

from collections.abc import Iterator
from functools import reduce

from oploom.devices.cpu.jit.flow import loop
from oploom.devices.cpu.jit.maths import (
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
    I16,
    I32,
    LANES,
    U8,
    Index,
    Value,
    constant,
    fma,
    maximum,
)
from oploom.devices.cpu.kernels.tiles import BytePairs, Bytes

_LARGEST_CODE = 127
_EIGHTS = 8


def quantize_weights(products: Bytes, row: Pointer, width: Index, codes: Pointer) -> Value:
    """Write weights as offset codes, and give their scale, rounded up to a bfloat16."""
    scale = bfloat16_above(_scale(products, row, width, is_weight=True))
    _write(products, row, width, scale, products.offset, codes)
    return scale


def bfloat16_above(x: Value) -> Value:
    return ((x * (1 + 2**-7)).view(I32) >> 16 << 16).view(F32)


def quantize_activations(
    products: Bytes, row: Pointer, width: Index, codes: Pointer
) -> tuple[Value, Value]:
    """Write activations as codes. Give their scale, and the value that their sums start from."""
    scale = _scale(products, row, width, is_weight=False)
    return scale, _write(products, row, width, scale, 0, codes) * -products.offset


def _write(
    products: Bytes, row: Pointer, width: Index, scale: Value, offset: int, codes: Pointer
) -> Value:
    """Lay the codes out as a row of a tile. Give their sum, or 0 if the row holds that."""
    factor, total = reciprocal_or_zero(scale), Var(constant(0, I32, LANES))
    if isinstance(products, BytePairs):
        for at, eights in _eights(row, width):
            ints = [scale_to_int(x, factor) for x in eights]
            pairs = zip(ints[::2], ints[1::2], strict=True)
            planes = [(low + offset) & 0xFF | (high + offset) << 8 for low, high in pairs]
            for i, plane in enumerate([*planes, sum(ints[1:], ints[0]) * -products.offset]):
                (codes + (at // 4 + i * products.PLANE_BYTES)).view(I16).store(0, plane.to(I16))
    else:
        with loop(0, width, LANES) as at:
            vector = scale_to_int(row.load(at), factor)
            codes.store(at, (vector + offset).to(U8))
            total.value += vector
    return sum_lanes(total.value)


def _scale(products: Bytes, row: Pointer, width: Index, is_weight: bool) -> Value:
    """The smallest step at which the codes meet every bound. NaN if the row holds one."""
    if not isinstance(products, BytePairs):
        return largest_magnitude(row, width) * (1 / _LARGEST_CODE)

    peak = Var(constant(0, I32, _EIGHTS))
    for _, eights in _eights(row, width):
        sums = [] if is_weight else [a + b for a, b in zip(eights[::2], eights[1::2], strict=True)]
        peak.value = maximum(peak.value, reduce(maximum, map(magnitude_bits, eights + sums)))
    scale = max_lanes(peak.value).view(F32) * (1 / _LARGEST_CODE)

    # Measured in steps, the squares can neither overflow nor vanish.
    factor, longest = reciprocal_or_zero(scale), Var(constant(0, F32, _EIGHTS))
    for _, eights in _eights(row, width):
        first, *rest = (x * factor for x in eights)
        squares = reduce(lambda total, x: fma(x, x, total), rest, first * first)
        longest.value = maximum(longest.value, squares)
    allowed = BytePairs.STRIP_NORM if is_weight else BytePairs.ROW_NORM
    return scale * maximum(sqrt(max_lanes(longest.value)) * (1 / allowed), 1.0)


def _eights(row: Pointer, width: Index) -> Iterator[tuple[Value, list[Value]]]:
    """Emit a loop over eight vectors at a time. Each lane holds an eight of BytePairs.

    Any order of the elements will do, as long as both matrices have it. This one needs no shuffles.
    """
    with loop(0, width, 8 * _EIGHTS) as at:
        yield at, [row.load(at + i * _EIGHTS, _EIGHTS, lanes=_EIGHTS) for i in range(8)]


def largest_magnitude(row: Pointer, width: Index) -> Value:
    peak = Var(constant(0, I32, LANES))
    with loop(0, width, LANES) as at:
        peak.value = maximum(peak.value, magnitude_bits(row.load(at)))
    return max_lanes(peak.value).view(F32)
