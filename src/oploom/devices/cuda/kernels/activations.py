"""Makes the left side of a linear layer's product: normalised, rotated and in the right type."""

from dataclasses import dataclass
from enum import IntEnum

import torch
import triton
import triton.language as tl

from oploom.devices.cuda.kernels.block_layout import STEP
from oploom.devices.cuda.kernels.common import await_inputs, narrowed
from oploom.devices.cuda.launching import Launcher
from oploom.ops import rotation
from oploom.tensor.encodings import ROTATION_UNIT

_UNIT = tl.constexpr(ROTATION_UNIT)


class Share(IntEnum):
    """What part of a norm's weight applies. Rounded weights take on its root."""

    ALL = 0
    SIGNED_ROOT = 1
    ROOT = 2


@dataclass(frozen=True)
class Scaling:
    """With `eps`, rows are first brought to a root mean square of one."""

    norm: torch.Tensor | None = None
    eps: float | None = None
    channels: torch.Tensor | None = None
    share: Share = Share.ALL


def convert(
    launcher: Launcher,
    x: torch.Tensor,
    scaling: Scaling,
    out: torch.Tensor,
    by_step: bool = False,
    row_scales: torch.Tensor | None = None,
) -> None:
    """`out` is padded with zeros. `by_step` orders a row as [32][steps].

    With `row_scales`, rows are divided by what is written there, so that they fit float16.
    """
    block = min(triton.next_power_of_2(out.shape[1]), 16384)
    if scaling.eps is None and row_scales is None:
        block = min(block, 2048)
    launcher.run(
        _convert,
        [len(x), triton.cdiv(out.shape[1], block)],
        *(x, scaling.norm, row_scales, out, scaling.eps, x.shape[1], out.shape[1], by_step, block),
        num_warps=max(1, min(block // 512, 16)),
    )


def rotate(
    launcher: Launcher,
    x: torch.Tensor,
    scaling: Scaling,
    out: torch.Tensor,
    by_step: bool = False,
    undoes: bool = False,
) -> None:
    """As `ops.rotation` does, or undoes; in that case, the channels' factors apply last."""
    units = triton.cdiv(out.shape[1] if undoes else x.shape[1], ROTATION_UNIT)
    signs, inner, outer = (
        launcher.constant((make, units), lambda make=make: make(units * ROTATION_UNIT))
        for make in (rotation.signs, rotation.inner_matrix, rotation.outer_matrix)
    )
    is_rough = out.dtype == torch.bfloat16
    together = 32 if is_rough and len(x) > 16 and units > 16 else 16
    launcher.run(
        _rotate,
        [len(x), triton.cdiv(triton.cdiv(out.shape[1], ROTATION_UNIT), together)],
        *(x, scaling.norm, scaling.channels, signs, inner, outer, out, scaling.eps),
        *(int(scaling.share), x.shape[1], out.shape[1], units, by_step, undoes, together),
        "tf32" if is_rough else "tf32x3",
        num_warps=8,
        num_stages=2,
    )


@triton.jit
def _place(column: tl.tensor, WIDTH: tl.constexpr, BY_STEP: tl.constexpr) -> tl.tensor:
    return column % STEP * (WIDTH // STEP) + column // STEP if BY_STEP else column


@triton.jit
def _convert(
    x: tl.tensor,
    norm: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BY_STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    values = tl.load(x + row * WIDTH + column, column < WIDTH, 0).to(tl.float32)
    squares = values * values
    if WIDTH > BLOCK and (EPS is not None or row_scales is not None):
        squares = tl.zeros([BLOCK], tl.float32)
        for first in range(0, WIDTH, BLOCK):
            at = first + tl.arange(0, BLOCK)
            piece = tl.load(x + row * WIDTH + at, at < WIDTH, 0).to(tl.float32)
            squares += piece * piece
    if EPS is not None:
        weights = tl.load(norm + column, column < WIDTH, 0).to(tl.float32)
        values *= tl.rsqrt(tl.sum(squares) / WIDTH + EPS) * weights
    if row_scales is not None:
        scale = tl.maximum(tl.sqrt(tl.sum(squares)) * 2.0**-14, 2.0**-60)
        tl.store(row_scales + row, scale)
        values /= scale
    target = out + row * PADDED + _place(column, PADDED, BY_STEP)
    tl.store(target, narrowed(values, out.dtype.element_ty), column < PADDED)


@triton.jit
def _rotate(
    x: tl.tensor,
    norm: tl.tensor,
    channels: tl.tensor,
    signs: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    SHARE: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    UNITS: tl.constexpr,
    BY_STEP: tl.constexpr,
    UNDOES: tl.constexpr,
    TOGETHER: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A row is a matrix [units, 64], and its result outer @ row @ inner."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, _UNIT)
    unit = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    lanes = tl.load(inner + lane[:, None] * _UNIT + lane[None, :])
    mixed, squares = tl.zeros([TOGETHER, _UNIT], tl.float32), tl.zeros([_UNIT, _UNIT], tl.float32)
    await_inputs(OVERLAP)
    for first in range(0, UNITS, _UNIT):
        column = (first + lane[:, None]) * _UNIT + lane[None, :]
        values = tl.load(x + row * WIDTH + column, column < WIDTH, 0).to(tl.float32)
        squares += values * values
        if norm is not None:
            weights = tl.load(norm + column, column < WIDTH, 0).to(tl.float32)
            if SHARE:
                root = tl.sqrt(tl.abs(weights))
                weights = tl.where(weights < 0, -root, root) if SHARE == 1 else root
            values *= weights
        if not UNDOES:
            values *= _factors(signs, channels, column, WIDTH)
        source = first + lane[None, :]
        mix = tl.load(outer + unit * UNITS + source, (unit < UNITS) & (source < UNITS), 0)
        mixed = tl.dot(mix, values, mixed, input_precision=PRECISION)
    mixed = tl.dot(mixed, lanes, input_precision=PRECISION)
    column = unit * _UNIT + lane[None, :]
    if UNDOES:
        mixed *= _factors(signs, channels, column, OUT_WIDTH)
    if EPS is not None:
        mixed *= tl.rsqrt(tl.sum(squares) / WIDTH + EPS)
    target = out + row * OUT_WIDTH + _place(column, OUT_WIDTH, BY_STEP)
    tl.store(target, narrowed(mixed, out.dtype.element_ty), column < OUT_WIDTH)


@triton.jit
def _factors(
    signs: tl.tensor, channels: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    found = tl.load(signs + column, column < WIDTH, 0)
    if channels is not None:
        found *= tl.load(channels + column, column < WIDTH, 0)
    return found
