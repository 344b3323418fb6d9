"""Pieces that kernels share."""

import triton
import triton.language as tl
from triton.language.extra import cuda

from oploom.devices.cuda.gpu import IS_INTERPRETED

_INTERPRETED = tl.constexpr(IS_INTERPRETED)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Wait for the kernel before this one to end, and let the next one start."""
    if OVERLAP:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b, in full float32 if they are that."""
    if _INTERPRETED:  # It would multiply the bits of bfloat16.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def narrowed(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32, rounded to the nearest value of a type."""
    if _INTERPRETED and dtype == tl.bfloat16:  # It would cut the low bits off.
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + (bits >> 16 & 1), bits | 1 << 22)
        return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))
