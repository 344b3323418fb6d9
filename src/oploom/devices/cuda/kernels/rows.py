"""Rows that are picked by index, or restored from codes."""

import math

import torch
import triton
import triton.language as tl

from oploom import ops
from oploom.devices.cuda.kernels.common import await_inputs
from oploom.devices.cuda.kernels.tiles import run_tiles, tile
from oploom.devices.cuda.launching import Launcher


def gather(
    launcher: Launcher, op: ops.GatherRows, x: torch.Tensor, ids: torch.Tensor, out: torch.Tensor
) -> None:
    run_tiles(launcher, _gather, len(ids), math.prod(x.shape[1:]), x, ids, out, len(x))


def dequantize(launcher: Launcher, op: ops.Dequantize, *operands: torch.Tensor) -> None:
    run_tiles(launcher, _dequantize, *operands[-1].shape, *operands, min(op.group, op.width))


@triton.jit(do_not_specialize=["rows", "limit"])
def _gather(
    rows: tl.int64,
    width: tl.int64,
    x: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    limit: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, column, exists = tile(tl.program_id(0), rows, width, ROWS, COLUMNS)
    await_inputs(OVERLAP)
    picked = tl.load(ids + row, row < rows, other=0).to(tl.int64)
    # Ids past the length of this call hold anything.
    found = tl.load(x + picked * width + column, exists & (picked >= 0) & (picked < limit), other=0)
    tl.store(out + row * width + column, found.to(out.dtype.element_ty), exists)


@triton.jit(do_not_specialize=["rows"])
def _dequantize(
    rows: tl.int64,
    width: int,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    group: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, exists = tile(tl.program_id(0), rows, width, ROWS, COLUMNS)
    if codes.dtype.element_ty == tl.uint8:
        pair = tl.load(codes + row * ((width + 1) >> 1) + (column >> 1), exists).to(tl.int32)
        code = tl.where(column & 1 == 0, pair & 15, pair >> 4) - 8
    else:
        code = tl.load(codes + row * width + column, exists)
    at = row * ((width + group - 1) // group) + column.to(tl.int32) // group
    scale = tl.load(scales + at, exists)
    tl.store(out + row * width + column, code.to(tl.float32) * scale.to(tl.float32), exists)
