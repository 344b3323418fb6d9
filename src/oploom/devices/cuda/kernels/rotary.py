"""Rotary position embeddings."""

import torch
import triton
import triton.language as tl

from oploom import ops
from oploom.devices.cuda.kernels.common import await_inputs
from oploom.devices.cuda.kernels.tiles import run_tiles, store, tile
from oploom.devices.cuda.launching import Launcher
from oploom.ops.rotary import RotatePosition

# An angle for each thread, since a sine is a long computation.
_ANGLES_TILE = 128
_TURNS_TILE = 512


def compute_angles(launcher: Launcher, op: ops.RotaryAngles, *operands: torch.Tensor) -> None:
    tokens, _, pairs = operands[-1].shape
    run_tiles(launcher, _angles, tokens, pairs, *operands, op.scale, elements=_ANGLES_TILE)


def turn_heads(launcher: Launcher, op: ops.Rope, *operands: torch.Tensor) -> None:
    (tokens, heads, size), pairs = operands[0].shape, operands[1].shape[2]
    arguments = tokens * heads, size - pairs, *operands, heads, pairs
    run_tiles(launcher, _turn_heads, *arguments, elements=_TURNS_TILE)


def turn_by_ids(launcher: Launcher, op: RotatePosition, *operands: torch.Tensor) -> None:
    x, ids, sin, cos, _ = operands
    outer, inner, heads, size = x.shape
    turn = op.turn(size)
    steps = (inner, 1, 0) if op.batch_first else (1, 2 * outer, outer)
    sizes = inner, heads, turn.parts, size // turn.parts, turn.distance, sin.shape[1]
    rows = outer * inner * heads * turn.parts
    arguments = rows, turn.pairs, x, ids, sin, cos, *sizes, *steps, turn.distance == 1
    run_tiles(launcher, _turn_by_ids, *arguments, elements=_TURNS_TILE)


@triton.jit(do_not_specialize=["tokens"])
def _angles(
    tokens: tl.int64,
    pairs: int,
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    scale: float,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, pair, exists = tile(tl.program_id(0), tokens, pairs, ROWS, COLUMNS)
    await_inputs(OVERLAP)
    position = tl.load(positions + token, token < tokens, other=0).to(tl.float32)
    angle = position * tl.load(frequencies + pair, pair < pairs, other=0).to(tl.float32)
    # These are libdevice's, which reduce any angle exactly, not the card's approximations.
    tl.store(out + 2 * token * pairs + pair, tl.cos(angle) * scale, exists)
    tl.store(out + (2 * token + 1) * pairs + pair, tl.sin(angle) * scale, exists)


@triton.jit(do_not_specialize=["rows", "heads"])
def _turn_heads(
    rows: tl.int64,
    width: int,
    x: tl.tensor,
    angles: tl.tensor,
    out: tl.tensor,
    heads: int,
    pairs: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A row is a head. Its columns are the pairs, then the channels that stay as they are."""
    row, column, exists = tile(tl.program_id(0), rows, width, ROWS, COLUMNS)
    turns, at = exists & (column < pairs), row * (width + pairs) + column
    angle = angles + row // heads * 2 * pairs + column
    await_inputs(OVERLAP)
    cos, sin = tl.load(angle, turns).to(tl.float32), tl.load(angle + pairs, turns).to(tl.float32)
    a, b = tl.load(x + at, turns).to(tl.float32), tl.load(x + at + pairs, exists).to(tl.float32)
    store(out + at, a * cos - b * sin, turns)
    store(out + at + pairs, tl.where(turns, a * sin + b * cos, b), exists)


@triton.jit(
    do_not_specialize=["rows", "inner", "heads", "parts", "outer_step", "inner_step", "part_step"]
)
def _turn_by_ids(
    rows: tl.int64,
    pairs: int,
    x: tl.tensor,
    ids: tl.tensor,
    sines: tl.tensor,
    cosines: tl.tensor,
    inner: tl.int64,
    heads: int,
    parts: int,
    part_size: int,
    distance: int,
    table_width: int,
    outer_step: tl.int64,
    inner_step: tl.int64,
    part_step: tl.int64,
    ADJACENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is a part of a head. Tokens come in runs of `inner`, and the steps are in `ids`."""
    row, pair, exists = tile(tl.program_id(0), rows, pairs, ROWS, COLUMNS)
    token = row // (heads * parts)
    at = token // inner * outer_step + token % inner * inner_step + row % parts * part_step
    angle = tl.load(ids + at, row < rows, other=0).to(tl.int64) * table_width + pair
    cos = tl.load(cosines + angle, exists).to(tl.float32)
    sin = tl.load(sines + angle, exists).to(tl.float32)
    first = x + row * part_size + (2 * pair if ADJACENT else pair)
    a, b = tl.load(first, exists).to(tl.float32), tl.load(first + distance, exists).to(tl.float32)
    tl.debug_barrier()  # The thread that writes a channel need not be the one that reads it.
    store(first, a * cos - b * sin, exists)
    store(first + distance, a * sin + b * cos, exists)
