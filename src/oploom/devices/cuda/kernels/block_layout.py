"""How a row of quantized weights lies on the card, and how kernels read it.

A step is 32 weights. A row is some arrays with an entry for each step: words of codes, as many
arrays as a code has bits, and then each group's scale and minimum in 16 bits. So neighbouring
threads read neighbouring steps, and each has all of its own step.
"""

from dataclasses import dataclass
from typing import Self

import triton
import triton.language as tl

from oploom.devices.cuda.kernels.common import narrowed
from oploom.tensor import BFLOAT16
from oploom.tensor.encodings import Encoding

STEP = tl.constexpr(32)


@dataclass(frozen=True)
class Layout:
    """A code has `low` bits in one plane of words and `high` in another."""

    low: int
    high: int
    zero: int
    has_table: bool
    groups: int
    """In a step."""
    factors: int
    """1 for a scale, or 2 with a minimum."""
    is_bfloat16: bool
    steps: int
    stride: int
    """The entries in each array. Those past `steps` are zero."""
    row_bytes: int

    @classmethod
    def of(cls, encoding: Encoding, width: int) -> Self:
        low, high, *_ = *(part.width for part in encoding.codes.parts), 0
        steps, groups = encoding.padded(width) // STEP.value, STEP.value // encoding.group
        stride, factors = steps + -steps % 4, len(encoding.factors)
        size = stride * (4 * (low + high) + 2 * factors * groups)
        return cls(
            *(low, high, encoding.codes.zero, bool(encoding.table), groups, factors),
            *(encoding.scale_dtype == BFLOAT16, steps, stride, size + -size % 16),
        )


@triton.jit
def words_at(rows: tl.tensor, index: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    return rows.to(tl.pointer_type(tl.uint32)) + index * L.stride


@triton.jit
def factors_at(rows: tl.tensor, index: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    start = rows + (4 * (L.low + L.high) + 2 * index) * L.stride
    return start.to(tl.pointer_type(tl.bfloat16 if L.is_bfloat16 else tl.float16))


@triton.jit
def in_runs(rows: tl.tensor, index: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Addresses of which a thread loads at most RUN neighbours, if that is given.

    If it took more of one operand than of another, one of them would have to change threads.
    """
    at = rows + index
    if RUN is not None:
        at = tl.max_contiguous(at, [1, RUN])
    return at


@triton.jit
def load_once(at: tl.tensor, is_held: tl.tensor) -> tl.tensor:
    return tl.load(at, is_held, 0, eviction_policy="evict_first")


@triton.jit
def load_steps(rows: tl.tensor, step: tl.tensor, L: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    """The words and then the factors, for a column of rows and a row of steps."""
    is_held, loaded = step < L.stride, ()
    for index in tl.static_range(L.low + L.high):
        loaded += (load_once(in_runs(words_at(rows, index, L), step, RUN), is_held),)
    for index in tl.static_range(L.factors * L.groups):
        loaded += (load_once(in_runs(factors_at(rows, index, L), step, RUN), is_held),)
    return loaded


@triton.jit
def factor(
    loaded: tl.tuple, which: tl.constexpr, group: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    """A group's scale (0) or minimum (1)."""
    return loaded[L.low + L.high + which * L.groups + group].to(tl.float32)


@triton.jit
def _code(loaded: tl.tuple, j: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    code = loaded[j * L.low // 32] >> j * L.low % 32 & (1 << L.low) - 1
    if L.high:
        code |= (loaded[L.low + j * L.high // 32] >> j * L.high % 32 & (1 << L.high) - 1) << L.low
    return code


@triton.jit
def value(loaded: tl.tuple, j: tl.constexpr, table: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """What code j of each step stands for, before its scale."""
    if L.has_table:
        return tl.load(table + _code(loaded, j, L))
    else:  # Converting an integer is several times slower than placing it in a float's bits.
        return (_code(loaded, j, L) | 0x4B000000).to(tl.float32, bitcast=True) - (2**23 + L.zero)


@triton.jit
def weights_of(loaded: tl.tuple, table: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """bfloat16 [rows, steps * 32]."""
    joined = _joined(loaded, table, 0, 1, L)
    return tl.reshape(joined, [loaded[0].shape[0], loaded[0].shape[1] * STEP])


@triton.jit
def _joined(
    loaded: tl.tuple,
    table: tl.tensor,
    j: tl.constexpr,
    stride: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Weights j, j + stride and so on, along new axes that stay within a thread."""
    if stride == STEP:
        weight = value(loaded, j, table, L) * factor(loaded, 0, j * L.groups // STEP, L)
        if L.factors == 2:
            weight += factor(loaded, 1, j * L.groups // STEP, L)
        return narrowed(weight, tl.bfloat16)
    else:
        even = _joined(loaded, table, j, 2 * stride, L)
        return tl.join(even, _joined(loaded, table, j + stride, 2 * stride, L))


@triton.jit
def products(
    loaded: tl.tuple, x: tl.tensor, step: tl.tensor, table: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """Each step's dot product with x, which is [32][stride]."""
    total = tl.zeros(loaded[0].shape, tl.float32)
    for group in tl.static_range(L.groups):
        sums, x_sum = tl.zeros(loaded[0].shape, tl.float32), tl.zeros(step.shape, tl.float32)
        for j in tl.static_range(group * STEP // L.groups, (group + 1) * STEP // L.groups):
            element = tl.load(x + step + j * L.stride, step < L.stride, 0)
            x_sum += element
            if L.has_table:
                sums += value(loaded, j, table, L) * (element * 2.0**-59)
            else:
                sums = _add_field(sums, loaded[j * L.low // 32], j * L.low % 32, L.low, 0, element)
                if L.high:
                    word = loaded[L.low + j * L.high // 32]
                    sums = _add_field(sums, word, j * L.high % 32, L.high, L.low, element)
        total += (sums * 2.0**59 - L.zero * x_sum) * factor(loaded, 0, group, L)
        if L.factors == 2:
            total += x_sum * factor(loaded, 1, group, L)
    return total


@triton.jit
def _add_field(
    sums: tl.tensor,
    word: tl.tensor,
    shift: tl.constexpr,
    width: tl.constexpr,
    place: tl.constexpr,
    element: tl.tensor,
) -> tl.tensor:
    """Add 2**-59 times a product. Masked where it lies, a field is a subnormal float already."""
    field = (word >> shift // 16 * 16) & ((1 << width) - 1 << shift % 16)
    return sums + field.to(tl.float32, bitcast=True) * (element * 2.0 ** (90 + place - shift % 16))
