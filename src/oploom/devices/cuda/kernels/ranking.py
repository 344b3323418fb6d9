"""The largest elements of each row."""

import math

import torch
import triton
import triton.language as tl

from oploom import ops
from oploom.devices.cuda.kernels.tiles import TILE, run_tiles, tile
from oploom.devices.cuda.launching import Launcher

MOST_K = TILE // 2
"""Each round must leave fewer elements than it got."""
LOWEST_RANK = tl.constexpr(-(1 << 63))
_LARGEST = tl.constexpr((1 << 31) - 1)


def top_k(launcher: Launcher, op: ops.TopK, x: torch.Tensor, *results: torch.Tensor) -> None:
    """In rounds: the best k of each tile go on, until one tile holds them all."""
    rows, width, source = math.prod(x.shape[:-1]), x.shape[-1], x
    while width > TILE:
        kept = launcher.scratch(rows, -(-width // TILE) * op.k, dtype=torch.int64)
        run_tiles(launcher, _keep_best, rows, width, source, op.k, kept, None, None, 0)
        width, source = kept.shape[1], kept
    values, indices = results
    run_tiles(launcher, _keep_best, rows, width, source, op.k, indices, values, x, x.shape[-1])


@triton.jit
def ordinal(x: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float32 does, with one zero, and NaN above all."""
    bits = x.to(tl.int32, bitcast=True)
    size = bits & _LARGEST
    return tl.where(x == x, tl.where(bits < 0, -size, size), _LARGEST)


@triton.jit
def from_ordinal(number: tl.tensor) -> tl.tensor:
    return tl.where(number < 0, -number | ~_LARGEST, number).to(tl.float32, bitcast=True)


@triton.jit
def ranked(x: tl.tensor, index: tl.tensor) -> tl.tensor:
    """An int64 that orders by value, and then puts the lower index above."""
    return ordinal(x).to(tl.int64) << 32 | (index ^ _LARGEST).to(tl.int64)


@triton.jit
def index_of(rank: tl.tensor) -> tl.tensor:
    return rank.to(tl.int32) ^ _LARGEST


@triton.jit(do_not_specialize=["rows", "k", "x_width"])
def _keep_best(
    rows: tl.int64,
    width: int,
    source: tl.tensor,
    k: int,
    kept: tl.tensor,
    values: tl.tensor,
    x: tl.tensor,
    x_width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """From floats or ranks to ranks or, in the last round, to indices and the values in `x`."""
    row, column, exists = tile(tl.program_id(0), rows, width, ROWS, COLUMNS)
    ranks = tl.load(source + row * width + column, exists)
    if source.dtype.element_ty != tl.int64:
        ranks = ranked(ranks.to(tl.float32), column)
    ranks = tl.where(exists, ranks, LOWEST_RANK)
    for place in range(k):
        best = tl.max(ranks, 1, keep_dims=True)
        ranks = tl.where(ranks == best, LOWEST_RANK, ranks)
        if values is None:  # A tile is then a part of one row.
            tl.store(kept + tl.program_id(0).to(tl.int64) * k + place, tl.max(best))
        else:
            index = index_of(best)
            tl.store(kept + row * k + place, index, row < rows)
            value = tl.load(x + row * x_width + index, row < rows)
            tl.store(values + row * k + place, value, row < rows)
