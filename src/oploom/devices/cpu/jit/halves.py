"""Conversions between float32 and the bits of the 16-bit float types."""

from oploom.devices.cpu.jit.values import F16, F32, U16, U32, Value, select, tracing
from oploom.tensor import BFLOAT16, DType

_REBIAS = 112 << 23  # Between the exponents of float16 and float32.


def widen(bits: Value, dtype: DType) -> Value:
    if dtype == BFLOAT16:
        return (bits.to(U32) << 16).view(F32)
    if tracing.get().converts_half:
        return bits.view(F16).to(F32)
    # Without the instruction, LLVM would call a C library function that may not exist.
    word = bits.to(U32)
    shifted = (word & 0x7FFF) << 13
    finite = (shifted.view(F32) * 2.0**112).view(U32)
    magnitude = select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, finite)
    return (magnitude | (word & 0x8000) << 16).view(F32)


def narrow(x: Value, dtype: DType) -> Value:
    """Round to the nearest, with ties to even."""
    word = x.view(U32)
    if dtype == BFLOAT16:
        rounded = word + 0x7FFF + (word >> 16 & 1)
        return (select(x.eq(x), rounded, word | 1 << 22) >> 16).to(U16)
    if tracing.get().converts_half:
        return x.to(F16).view(U16)
    size = word & 0x7FFFFFFF
    normal = (size - _REBIAS + 0xFFF + (size >> 13 & 1)) >> 13
    # Adding a half leaves a tiny number in the low bits, rounded by the CPU.
    tiny = (abs(x) + 0.5).view(U32) - 0x3F000000
    magnitude = select(size < _REBIAS + (1 << 23), tiny, normal)
    magnitude = select(abs(x) >= 65520.0, 0x7C00, magnitude)
    return (select(x.eq(x), magnitude, 0x7E00) | word >> 16 & 0x8000).to(U16)
