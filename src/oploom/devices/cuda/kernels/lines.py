"""Norms and softmaxes along any axis."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl

from oploom.devices.cuda.kernels.jobs import Job, run_jobs
from oploom.devices.cuda.kernels.tiles import TILE, WARPS, store, tile_shape
from oploom.devices.cuda.launching import Launcher, Use

# Lines that lie side by side are read in runs of this many.
_NEIGHBOURS = 64


def normalize(launcher: Launcher, uses: Sequence[Use]) -> None:
    axis = getattr(uses[0].op, "axis", -1)
    lengths = [operands[0].shape[axis] for _, operands in uses]
    inners = [math.prod(operands[0].shape[axis:][1:]) for _, operands in uses]
    is_last, is_long = max(inners) == 1, max(lengths) > TILE
    elements, warps = (4 * TILE, 16) if is_long else (TILE, WARPS)
    widest = elements // _NEIGHBOURS if max(inners) >= _NEIGHBOURS else elements
    together, stretch = tile_shape(min(max(lengths), widest), elements)
    jobs = []
    for (op, operands), length, inner in zip(uses, lengths, inners, strict=True):
        lines = operands[0].numel() // max(length, 1)
        step, programs = length if is_last else inner, -(-lines // together)
        jobs.append(Job(programs, operands, [step], [lines, length], getattr(op, "eps", 0.0)))
    constants = uses[0].op.name, is_last, stretch, together
    run_jobs(launcher, _normalize, jobs, *constants, num_warps=warps)


@triton.jit
def _normalize(
    program: tl.tensor,
    tensors: tl.tuple,
    extents: tl.tuple,
    numbers: tl.tuple,
    eps: tl.tensor,
    NAME: tl.constexpr,
    LAST: tl.constexpr,
    STRETCH: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """Passes for each line's centre, its spread and the result. The later ones read the cache."""
    IS_NORM: tl.constexpr = NAME == "RMSNorm" or NAME == "LayerNorm"
    x, out = tensors[0], tensors[len(tensors) - 1]
    line = program.to(tl.int64) * LINES + tl.arange(0, LINES)[None, :]
    along = tl.arange(0, STRETCH)[:, None].to(tl.int64)
    is_line = line < numbers[0]
    if LAST:
        length = extents[0]
        first, step = line * length, 1
    else:
        length, step = numbers[1], extents[0]
        first = line // step * step * length + line % step

    centre = tl.full((1, LINES), 0, tl.float32)
    if NAME != "RMSNorm":
        folded = tl.full((STRETCH, LINES), 0 if IS_NORM else float("-inf"), tl.float32)
        for start in range(0, length, STRETCH):
            exists = is_line & (start + along < length)
            y = tl.load(x + first + (start + along) * step, exists).to(tl.float32)
            folded = tl.where(exists, folded + y if IS_NORM else tl.maximum(folded, y), folded)
        if IS_NORM:
            centre = tl.div_rn(tl.sum(folded, 0, keep_dims=True), length.to(tl.float32))
        else:
            centre = tl.max(folded, 0, keep_dims=True)

    terms = tl.full((STRETCH, LINES), 0, tl.float32)
    for start in range(0, length, STRETCH):
        exists = is_line & (start + along < length)
        y = tl.load(x + first + (start + along) * step, exists).to(tl.float32) - centre
        terms += tl.where(exists, y * y if IS_NORM else tl.exp(y), 0.0)
    spread = tl.sum(terms, 0, keep_dims=True)
    if IS_NORM:
        spread = tl.sqrt_rn(spread / length.to(tl.float32) + eps)

    for start in range(0, length, STRETCH):
        at = start + along
        exists = is_line & (at < length)
        y = tl.load(x + first + at * step, exists).to(tl.float32) - centre
        if IS_NORM:
            y = y / spread * tl.load(tensors[1] + at, at < length).to(tl.float32)
            if NAME == "LayerNorm":
                y += tl.load(tensors[2] + at, at < length).to(tl.float32)
        else:
            y = tl.exp(y) / spread if NAME == "SoftMax" else y - tl.log(spread)
        store(out + first + at * step, y, exists)
