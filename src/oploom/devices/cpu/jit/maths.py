"""Vector functions built from plain arithmetic, so that kernels need no C library."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from llvmlite import ir

from oploom.devices.cpu.jit.values import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    Value,
    builder,
    fma,
    maximum,
    minimum,
    select,
    shuffle,
)

LOG2_E = math.log2(math.e)

# Adding this to a float32 leaves the nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000

# Chebyshev fits of 2**f for |f| <= 1/2, with relative errors of 4e-6 and 2e-7.
_ROUGH_EXP2 = (1, 0.69312105, 0.24022349, 0.055921976, 0.0096663685)
_EXP2 = (1.0, 0.69314718, 0.24022107, 0.05550357, 0.009676032, 0.0013390863)

Size = TypeVar("Size", int, Value)


def ceil_div(size: Size, unit: int | Size) -> Size:
    return (size + (unit - 1)) // unit


def round_up(size: Size, unit: int) -> Size:
    return ceil_div(size, unit) * unit


def fold(x: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """Combine the halves of a vector until `lanes` are left."""
    while x.lanes > lanes:
        x = combine(x[: x.lanes // 2], x[x.lanes // 2 :])
    return x


def sum_lanes(x: Value) -> Value:
    return fold(x, Value.__add__)


def max_lanes(x: Value) -> Value:
    return fold(x, maximum)


def any_lane(mask: Value) -> Value:
    bits = builder().bitcast(mask.ir, ir.IntType(mask.lanes))
    return Value(builder().icmp_unsigned("!=", bits, bits.type(0)), BOOL)


def transpose(rows: list[Value]) -> list[Value]:
    """Eight vectors of eight lanes. Only the last round crosses halves, which x86 does slowly."""
    for bit, low in (
        (1, [0, 8, 2, 10, 4, 12, 6, 14]),
        (2, [0, 1, 8, 9, 4, 5, 12, 13]),
        (4, [0, 1, 2, 3, 8, 9, 10, 11]),
    ):
        rows = [
            shuffle(rows[i & ~bit], rows[i | bit], [lane + (i & bit) for lane in low])
            for i in range(8)
        ]
    return rows


def magnitude_bits(x: Value) -> Value:
    """Integers that order as |x| does, with NaN on top, so that a maximum cannot lose one."""
    return x.view(I32) & 0x7FFFFFFF


def scale_to_int(x: Value, factor: Value | float) -> Value:
    """x * factor as the nearest int32. It must be below 2**22."""
    return fma(x, factor, _ROUNDER).view(I32) - _ROUNDER_BITS


def reciprocal_or_zero(x: Value) -> Value:
    """For a scale, which is not negative and may be too small to divide by."""
    return select(x > 2.0**-126, 1.0 / x, 0.0)


def sqrt(x: Value) -> Value:
    return x.apply("sqrt")


def exp2(x: Value, at_most_zero: bool = False, rough: bool = False) -> Value:
    """2**x. It is exactly 0 from -127 down and infinite from 128 up, and NaN stays NaN."""
    x = maximum(-127.0, x if at_most_zero else minimum(128.0, x))
    shifted = x + (_ROUNDER + 127)
    fraction = x - (shifted - (_ROUNDER + 127))
    return polynomial(fraction, _ROUGH_EXP2 if rough else _EXP2) * (shifted.view(I32) << 23).view(
        F32
    )


def exp(x: Value) -> Value:
    return exp2(x * LOG2_E)


def log(x: Value) -> Value:
    """Of a positive float64, to eleven digits. NaN stays NaN."""
    # x = 2**exponent * rest, with the rest between the roots of a half and of two.
    exponent = (x * math.sqrt(2)).view(I64) - (1023 << 52) >> 52
    rest = (x.view(I64) - (exponent << 52)).view(F64) + x * 0
    z = (rest - 1) / (rest + 1)
    series = polynomial(z * z, [2 / (2 * k + 1) for k in range(7)]) * z
    return fma(exponent.to(I32).to(F64), math.log(2), series)


def gelu(x: Value) -> Value:
    """The approximation by tanh, as x * sigmoid(2u)."""
    factor = -2 * math.sqrt(2 / math.pi) * LOG2_E
    return x / (1.0 + exp2(fma(x * x, 0.044715 * factor, factor) * x))


def silu(x: Value) -> Value:
    return x / (1.0 + exp2(x * -LOG2_E))


def cos_sin(angle: Value) -> tuple[Value, Value]:
    """Both to float32 precision, for angles up to 1e9."""
    rounder = 1.5 * 2**52
    shifted = fma(angle.to(F64), 2 / math.pi, rounder)
    quarters = shifted.view(I64).to(I32)
    x = fma(shifted - rounder, -math.pi / 2, angle.to(F64)).to(F32)
    cos = polynomial(x * x, [(-1) ** k / math.factorial(2 * k) for k in range(6)])
    sin = polynomial(x * x, [(-1) ** k / math.factorial(2 * k + 1) for k in range(5)]) * x
    odd = (quarters & 1).eq(1)
    cos, sin = select(odd, -sin, cos), select(odd, cos, sin)
    flipped = (quarters & 2).eq(2)
    return select(flipped, -cos, cos), select(flipped, -sin, sin)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients start with the constant."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total
