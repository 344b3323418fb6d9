"""From blocks as files hold them, or from floats, to the card's layout or to float32."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl

from oploom.devices.cuda.kernels.block_layout import STEP, Layout, factors_at, words_at
from oploom.devices.cuda.kernels.common import await_inputs, narrowed
from oploom.devices.cuda.launching import Launcher
from oploom.ops.encoded import PEAK_OVERSHOOTS
from oploom.tensor import FLOAT32, INT32, Array
from oploom.tensor.encodings import Encoding, Numbers

_STEPS_AT_ONCE = tl.constexpr(64)
_PEAKS = tl.constexpr(PEAK_OVERSHOOTS)
_PEAK_COUNT = tl.constexpr(len(PEAK_OVERSHOOTS))


@dataclass(frozen=True)
class _Field:
    """Numbers whose bits' places are in a table, from `at` on."""

    at: int
    count: int
    low: int
    high: int
    zero: int
    flip: int
    sign: int


@dataclass(frozen=True)
class _File:
    block_steps: int
    block_bytes: int
    scale: int
    minimum: int | None
    codes: _Field | None
    multipliers: _Field | None
    minimum_multipliers: _Field | None


def value_table(launcher: Launcher, encoding: Encoding) -> torch.Tensor | None:
    if not encoding.table:
        return None
    return launcher.constant(encoding.table, lambda: np.array(encoding.table, FLOAT32))


def pack_blocks(
    launcher: Launcher, encoding: Encoding, layout: Layout, source: torch.Tensor, out: torch.Tensor
) -> None:
    """`source` has bytes, or rotated floats to round."""
    file, places = (None, None) if source.is_floating_point() else _read_as(launcher, encoding)
    launcher.run(
        _pack, _grid(out, layout), source, places, out, len(out), source.stride(0), file, layout
    )


def decode_blocks(
    launcher: Launcher, encoding: Encoding, data: torch.Tensor, out: torch.Tensor
) -> None:
    """The values stay rotated, if they are."""
    (file, places), layout = _read_as(launcher, encoding), Layout.of(encoding, out.shape[1])
    table, sizes = value_table(launcher, encoding), (len(out), data.shape[1])
    launcher.run(_decode, _grid(out, layout), data, places, table, out, *sizes, file, layout)


def _grid(out: torch.Tensor, layout: Layout) -> list[int]:
    return [triton.cdiv(len(out) * layout.stride, _STEPS_AT_ONCE.value)]


def _read_as(launcher: Launcher, encoding: Encoding) -> tuple[_File, torch.Tensor]:
    file, places = _describe(encoding)
    return file, launcher.constant(encoding, lambda: places)


@cache
def _describe(encoding: Encoding) -> tuple[_File, Array]:
    places: list[int] = []

    def field(numbers: Numbers | None) -> _Field | None:
        if numbers is None:
            return None
        at, (low, high, *_) = len(places), (*(part.width for part in numbers.parts), 0)
        places.extend(start for part in numbers.parts for start in part.starts)
        flip = numbers.zero * numbers.twos_complement
        return _Field(at, len(numbers), low, high, numbers.zero, flip, numbers.sign)

    fields = map(field, [encoding.codes, encoding.multipliers, encoding.minimum_multipliers])
    sizes = encoding.block // STEP.value, encoding.block_bytes
    return _File(*sizes, encoding.scale, encoding.minimum, *fields), np.array(places, INT32)


@triton.jit
def _my_steps(L: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A column of row numbers, and one of step numbers."""
    index = tl.program_id(0).to(tl.int64) * _STEPS_AT_ONCE + tl.arange(0, _STEPS_AT_ONCE)[:, None]
    return index // L.stride, (index % L.stride).to(tl.int32)


@triton.jit
def _stored(
    blocks: tl.tensor, places: tl.tensor, index: tl.tensor, mask: tl.tensor, FIELD: tl.constexpr
) -> tl.tensor:
    place = tl.load(places + FIELD.at + index)
    number = tl.load(blocks + place // 8, mask, 0).to(tl.int32) >> place % 8 & (1 << FIELD.low) - 1
    if FIELD.high:
        place = tl.load(places + FIELD.at + FIELD.count + index)
        byte = tl.load(blocks + place // 8, mask, 0).to(tl.int32)
        number |= (byte >> place % 8 & (1 << FIELD.high) - 1) << FIELD.low
    return number ^ FIELD.flip


@triton.jit
def _read(
    rows: tl.tensor,
    step: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor,
    F: tl.constexpr,
    L: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """Unsigned codes [steps, 32], and each group's scale and then any minimum, in float32."""
    blocks, within = rows + step // F.block_steps * F.block_bytes, step % F.block_steps
    codes = _stored(blocks, places, within * STEP + tl.arange(0, STEP)[None, :], mask, F.codes)
    factors = ()
    for which in tl.static_range(L.factors):
        at = blocks + (F.minimum if which else F.scale)
        bits = tl.load(at, mask, 0).to(tl.uint16) | tl.load(at + 1, mask, 0).to(tl.uint16) << 8
        base = bits.to(tl.bfloat16 if L.is_bfloat16 else tl.float16, bitcast=True).to(tl.float32)
        for group in tl.static_range(L.groups):
            index = within * L.groups + group
            if F.multipliers is None:
                factors += (base,)
            elif which:
                factors += (base * _signed(blocks, places, index, mask, F.minimum_multipliers),)
            else:
                factors += (base * _signed(blocks, places, index, mask, F.multipliers),)
    return codes, factors


@triton.jit
def _signed(
    blocks: tl.tensor, places: tl.tensor, index: tl.tensor, mask: tl.tensor, FIELD: tl.constexpr
) -> tl.tensor:
    return (_stored(blocks, places, index, mask, FIELD) - FIELD.zero) * FIELD.sign


@triton.jit
def _nearest(x: tl.tensor, step: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    """x / step as a whole number from -limit to limit - 1."""
    ratio = tl.where(tl.abs(step) > 2.0**-126, x / step, 0)
    return tl.minimum(tl.maximum(tl.floor(ratio + 0.5), -limit), limit - 1)


@triton.jit
def _round(x: tl.tensor, L: tl.constexpr) -> tuple[tl.tensor, tl.tuple]:
    """What `_read` would give. Each group takes the best of some least-squares steps."""
    high, low = tl.max(x, 1, keep_dims=True), tl.min(x, 1, keep_dims=True)
    peak = tl.where(high > -low, high, low)
    unit = tl.where(tl.abs(peak) > 2.0**-126, x / peak, 0)
    best, explained = tl.zeros_like(peak), tl.zeros_like(peak)
    for i in tl.static_range(_PEAK_COUNT):
        codes = _nearest(unit, tl.zeros_like(peak) - 1 / (L.zero + _PEAKS[i]), L.zero)
        overlap = tl.sum(codes * unit, 1, keep_dims=True)
        step = overlap / tl.sum(codes * codes, 1, keep_dims=True)
        best = tl.where(overlap * step > explained, step, best)
        explained = tl.where(overlap * step > explained, overlap * step, explained)
    # A weight that is not finite makes the scale NaN.
    scale = narrowed(best * peak + tl.sum(x * 0, 1, keep_dims=True), tl.bfloat16).to(tl.float32)
    return _nearest(x, scale, L.zero).to(tl.int32) + L.zero, (scale,)


@triton.jit(do_not_specialize=["count"])
def _pack(
    source: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    STRIDE: tl.constexpr,
    F: tl.constexpr,
    L: tl.constexpr,
) -> None:
    row, step = _my_steps(L)
    j, is_real = tl.arange(0, STEP)[None, :], (row < count) & (step < L.steps)
    if places is None:
        x = tl.load(source + row * STRIDE + step * STEP + j, is_real, 0)
        codes, factors = _round(x, L)
    else:
        codes, factors = _read(source + row * STRIDE, step, places, is_real, F, L)

    rows, is_held = out + row * L.row_bytes, (row < count) & (step < L.stride)
    for index in tl.static_range(L.low + L.high):
        if index < L.low:
            bits, place = codes & (1 << L.low) - 1, j * L.low - index * 32
        else:
            bits, place = codes >> L.low, j * L.high - (index - L.low) * 32
        fields = tl.where((place >= 0) & (place < 32), bits << (place & 31), 0)
        tl.store(words_at(rows, index, L) + step, tl.sum(fields, 1, keep_dims=True), is_held)
    for index in tl.static_range(L.factors * L.groups):
        at = factors_at(rows, index, L) + step
        tl.store(at, narrowed(factors[index], at.dtype.element_ty), is_held)


@triton.jit(do_not_specialize=["count"])
def _decode(
    data: tl.tensor,
    places: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    STRIDE: tl.constexpr,
    F: tl.constexpr,
    L: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row, step = _my_steps(L)
    j, is_real = tl.arange(0, STEP)[None, :], (row < count) & (step < L.steps)
    codes, factors = _read(data + row * STRIDE, step, places, is_real, F, L)
    values = tl.load(table + codes) if L.has_table else (codes - L.zero).to(tl.float32)
    for which in tl.static_range(L.factors):
        first, last = factors[which * L.groups], factors[(which + 1) * L.groups - 1]
        factor = tl.where(j < STEP // 2, first, last)
        values = values + factor if which else values * factor
    tl.store(out + (row * L.steps + step) * STEP + j, values, is_real)
