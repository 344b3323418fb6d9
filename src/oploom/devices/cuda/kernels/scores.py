"""The steps of unfused attention that change scores or queries in place."""

import math

import torch
import triton
import triton.language as tl

from oploom import ops
from oploom.devices.cuda.kernels.tiles import run_tiles, store, tile
from oploom.devices.cuda.launching import Launcher


def hide(
    launcher: Launcher, op: ops.AttentionMask | ops.AlibiMask, *operands: torch.Tensor
) -> None:
    x, other, _ = operands
    batch, heads, queries, keys = x.shape
    arguments = x, other, heads, queries, op.value, isinstance(op, ops.AlibiMask)
    run_tiles(launcher, _hide, batch * heads * queries, keys, *arguments)


def scale_by_table(launcher: Launcher, op: ops.ApplyLognAttn, *operands: torch.Tensor) -> None:
    q, table, ids, _ = operands
    run_tiles(launcher, _scale_by_table, ids.numel(), math.prod(q.shape[2:]), q, table, ids)


@triton.jit(do_not_specialize=["rows", "heads", "queries"])
def _hide(
    rows: tl.int64,
    keys: tl.int64,
    x: tl.tensor,
    other: tl.tensor,
    heads: tl.int64,
    queries: tl.int64,
    value: float,
    ALIBI: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`other` is the slopes or the mask."""
    row, key, exists = tile(tl.program_id(0), rows, keys, ROWS, COLUMNS)
    head, query = row // queries, row % queries
    scores = tl.load(x + row * keys + key, exists).to(tl.float32)
    if ALIBI:
        scores += tl.load(other + head % heads).to(tl.float32) * key.to(tl.float32)
        is_hidden = key > query + keys - queries
    else:
        marks = tl.load(other + (head // heads * queries + query) * keys + key, exists)
        is_hidden = (marks.to(tl.float32) if marks.dtype == tl.bfloat16 else marks) != 0
    store(x + row * keys + key, tl.where(is_hidden, value, scores), exists)


@triton.jit(do_not_specialize=["rows"])
def _scale_by_table(
    rows: tl.int64,
    width: tl.int64,
    q: tl.tensor,
    table: tl.tensor,
    ids: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, exists = tile(tl.program_id(0), rows, width, ROWS, COLUMNS)
    factor = tl.load(table + tl.load(ids + row, row < rows, other=0)).to(tl.float32)
    q += row * width + column
    store(q, tl.load(q, exists).to(tl.float32) * factor, exists)
