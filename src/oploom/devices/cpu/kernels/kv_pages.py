"""The CPU's KV cache, and the kernel that fills it.

Keys and values are int16 with a scale for each head of each token: finer than float16, in the same
space, and multiplied at twice the rate of float32. One head of one page holds the keys as strips of
16 tokens, the values as strips of 16 channels, the keys' scales, and the values' scales.
"""

from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import loop, when
from oploom.devices.cpu.jit.maths import (
    reciprocal_or_zero,
    round_up,
    scale_to_int,
    sqrt,
)
from oploom.devices.cpu.jit.memory import Pointer, Scratch
from oploom.devices.cpu.jit.values import (
    F32,
    I16,
    I32,
    LANES,
    U8,
    Index,
    Value,
    constant,
)
from oploom.devices.cpu.kernel import Kernel, Operand, Shares
from oploom.devices.cpu.kernels.norms import sum_of_squares
from oploom.devices.cpu.kernels.quantize import largest_magnitude
from oploom.devices.cpu.kernels.rotary import copy_head
from oploom.devices.cpu.kernels.tiles import Matrix
from oploom.devices.cpu.targets import Target
from oploom.ops import PAGE_TOKENS
from oploom.tensor import TensorType

LARGEST_SHORT = 32767
LARGEST_VALUE = 8191
"""The bits that values give up go to their weights, as the two share the range of an int32 sum."""


@dataclass(frozen=True)
class PageFormat:
    head_size: int

    @property
    def padded(self) -> int:
        return round_up(self.head_size, LANES)

    @property
    def key_bytes(self) -> int:
        """Of one head of one page. Its values take as many."""
        return PAGE_TOKENS * self.padded * I16.itemsize

    def cache_type(self, pages: int, kv_heads: int) -> TensorType:
        head_bytes = 2 * (self.key_bytes + PAGE_TOKENS * F32.itemsize)
        return TensorType((pages, kv_heads, head_bytes), U8)

    def locate(self, cache: Operand, page: Value, kv_head: Value) -> Pointer:
        return cache.row(page) + kv_head * cache.row_shape[1]

    def keys(self, head: Pointer) -> Matrix:
        return Matrix(head, LANES * self.padded * I16.itemsize)

    def values(self, head: Pointer) -> Matrix:
        return Matrix(head + self.key_bytes, LANES * PAGE_TOKENS * I16.itemsize)

    def key_scales(self, head: Pointer) -> Pointer:
        return (head + 2 * self.key_bytes).view(F32)

    def value_scales(self, head: Pointer) -> Pointer:
        return self.key_scales(head) + PAGE_TOKENS


class HeadEncoder:
    """Turns one head of one token into int16 codes."""

    def __init__(self, page: PageFormat, scratch: Scratch) -> None:
        self._page = page
        self._floats = scratch.take(F32, page.padded)
        self._floats.store(page.padded - LANES, constant(0, F32, LANES))

    def by_length(self, x: Pointer, angles: Operand | None, row: Value, codes: Pointer) -> Value:
        """Scale its length to the largest code, so that no dot product of two overflows."""
        copy_head(x, self._page.head_size, self._floats, angles, row)
        length = sqrt(sum_of_squares(self._floats, self._page.padded))
        return self._write(length * (1 / LARGEST_SHORT), codes)

    def by_peak(self, x: Pointer, row: Value, codes: Pointer) -> Value:
        copy_head(x, self._page.head_size, self._floats, None, row)
        peak = largest_magnitude(self._floats, self._page.padded)
        return self._write(peak * (1 / LARGEST_VALUE), codes)

    def _write(self, scale: Value, codes: Pointer) -> Value:
        factor = reciprocal_or_zero(scale)
        with loop(0, self._page.padded, LANES) as at:
            codes.store(at, scale_to_int(self._floats.load(at), factor).to(I16))
        return scale


@dataclass(frozen=True)
class WritePages(Kernel):
    """Inputs: those of CacheWrite, then the angles for the keys if they are to be turned."""

    def task_count(self, *operands: Operand) -> Index:
        return self._shares(operands[1]).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        cache, k, v, positions, sequences, page_table, *angles, _ = operands
        page = PageFormat(k.row_shape[1])
        encoder, codes = HeadEncoder(page, scratch), scratch.take(I16, page.padded)
        with self._shares(k).each(index) as item:
            # By head, then by token: neighbouring tokens share cache lines, so also a thread.
            kv_head, row = item // k.length, item % k.length
            position, at = positions.index(row), kv_head * page.head_size
            entry = sequences.index(row) * page_table.row_size + position // PAGE_TOKENS
            head, token = (
                page.locate(cache, page_table.index(entry), kv_head),
                position % PAGE_TOKENS,
            )

            turn = angles[0] if angles else None
            lane = page.keys(head)[token // LANES].view(I32) + token % LANES
            with when(k.length < LANES), loop(page.padded // 2) as pair:
                lane.prefetch(pair * LANES)  # Stores would wait for these lines one by one.
            page.key_scales(head)[token] = encoder.by_length(k.row(row) + at, turn, row, codes)
            with loop(0, page.padded // 2, LANES // 2) as first:
                for i in range(LANES // 2):
                    lane[(first + i) * LANES] = codes.view(I32)[first + i]

            page.value_scales(head)[token] = encoder.by_peak(v.row(row) + at, row, codes)
            with loop(page.padded // LANES) as strip:
                half = page.values(head)[strip].view(I16) + (token // 2 * 2 * LANES + token % 2)
                for channel in range(LANES):
                    half[2 * channel] = codes[strip * LANES + channel]

    def _shares(self, k: Operand) -> Shares:
        kv_heads, size = k.row_shape
        return Shares(k.length * kv_heads, 32 * size)
