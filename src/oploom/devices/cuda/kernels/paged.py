"""Writes to the paged KV cache, and flash attention over it. Keys and values are float16."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from oploom.devices.cuda.kernels.common import await_inputs, dot, narrowed
from oploom.devices.cuda.launching import Launcher
from oploom.ops import PAGE_TOKENS
from oploom.ops.fused import unrotated

LARGEST_HEAD = 256
LARGEST_GROUP = 64

_PAGE = tl.constexpr(PAGE_TOKENS)
_MOST_SPLITS = tl.constexpr(32)
_LARGEST_HALF = tl.constexpr(65504.0)
# Up to so many tokens for each sequence, finding the runs costs more than sharing their keys saves.
_FEW_TOKENS = 4


def write_pages(launcher: Launcher, op: Any, cache: torch.Tensor, *operands: torch.Tensor) -> None:
    k, v, positions, sequences, table, *angles, _ = operands
    tokens, heads, size = k.shape
    launcher.run(
        _write,
        [tokens],
        *(cache, k, v, positions, sequences, table, launcher.length(k)),
        *_rotation(angles),
        *(table.shape[1], heads, size, triton.next_power_of_2(heads), _padded(size)),
    )


def attend_pages(launcher: Launcher, op: Any, cache: torch.Tensor, *operands: torch.Tensor) -> None:
    """A program takes some tokens of one sequence, for all the queries that share a head's keys.

    If that leaves processors idle, each takes only a share of the pages, and a merge follows.
    """
    q, positions, sequences, table, *angles, out = operands
    (tokens, heads, size), kv_heads, gpu = q.shape, cache.shape[1], launcher.gpu
    group, padded, length = heads // kv_heads, _padded(size), launcher.length(q)
    is_roomy = gpu.shared_bytes >= 1280 * padded
    rows, together, starts, tiles = _padded(group), 1, None, tokens
    attention: Any = unrotated(op)
    scale = attention.scale * math.log2(math.e)
    if tokens > _FEW_TOKENS * len(table):
        # A large tile has too few registers to turn its own queries.
        ready = launcher.scratch(*q.shape, dtype=torch.float16)
        sizes = heads, size, triton.next_power_of_2(heads), padded
        launcher.run(_prepare, [tokens], q, ready, scale, *_rotation(angles), *sizes, num_warps=8)
        q, scale, angles = ready, None, []
        rows = 128 if is_roomy and gpu.capability >= (9, 0) else 64
        together, starts = rows // group, launcher.scratch(tokens + 2, dtype=torch.int32)
        tiles = min(tokens, triton.cdiv(tokens, together) + len(table) - 1)
        launcher.run(_find_tiles, [1], sequences, length, starts, together)
    # Before Hopper, both sides of a product lie in registers.
    keys = PAGE_TOKENS // 2 if rows * padded > 4096 and rows < 128 else PAGE_TOKENS
    splits = max(1, min(2 * gpu.processors // max(tiles * kv_heads, 1), _MOST_SPLITS.value))
    partials = launcher.scratch(tokens, heads, splits, padded + 4) if splits > 1 else None
    launcher.run(
        _attend,
        [tiles * kv_heads, splits],
        *(cache, q, positions, sequences, table, length, starts, partials, out),
        scale,
        *_rotation(angles),
        *(table.shape[1], kv_heads, group, size, keys, rows, padded),
        num_warps=max(4, rows // 16),
        # Left to itself, the assembler may spill to fit one more program.
        maxnreg=168 if rows * padded <= 2048 else 255,
        num_stages=3 if is_roomy else 2,
    )
    if partials is not None:
        launcher.run(_merge, [tokens * heads], partials, out, splits, size, padded)


def _rotation(angles: list[torch.Tensor]) -> tuple[torch.Tensor | None, int]:
    return (angles[0], angles[0].shape[2]) if angles else (None, 0)


def _padded(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


@triton.jit
def _turned(
    heads: tl.tensor,
    tokens: tl.tensor,
    is_valid: tl.tensor,
    angles: tl.tensor,
    PAIRS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """The heads at a column of addresses, in float32, each turned by its token's angles."""
    channel = tl.arange(0, PADDED)[None, :]
    x = tl.load(heads + channel, is_valid & (channel < SIZE), 0).to(tl.float32)
    if PAIRS:
        turns = is_valid & (channel < 2 * PAIRS)
        other = tl.load(heads + (channel + PAIRS) % (2 * PAIRS), turns, 0).to(tl.float32)
        cosines = angles + tokens * (2 * PAIRS) + channel % PAIRS
        cos = tl.load(cosines, turns, 1).to(tl.float32)
        sin = tl.load(cosines + PAIRS, turns, 0).to(tl.float32)
        x = x * cos + tl.where(channel < PAIRS, -other, other) * sin
    return x


@triton.jit
def _halved(x: tl.tensor) -> tl.tensor:
    x = tl.where(x > _LARGEST_HALF, _LARGEST_HALF, x)
    return tl.where(x < -_LARGEST_HALF, -_LARGEST_HALF, x).to(tl.float16)


@triton.jit
def _write(
    cache: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    table: tl.tensor,
    length: tl.tensor,
    angles: tl.tensor,
    PAIRS: tl.constexpr,
    PAGES: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    if token < tl.load(length):
        position = tl.load(positions + token)
        page = tl.load(table + tl.load(sequences + token) * PAGES + position // _PAGE)
        head, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
        source, is_head = (token * HEADS + head) * SIZE, head < HEADS
        keys = _turned(k + source, token, is_head, angles, PAIRS, SIZE, PADDED)
        values = _turned(v + source, token, is_head, angles, 0, SIZE, PADDED)
        slot = (page.to(tl.int64) * HEADS + head) * (2 * _PAGE) + position % _PAGE
        target, is_inside = cache + slot * SIZE + channel, is_head & (channel < SIZE)
        tl.store(target, _halved(keys), is_inside)
        tl.store(target + _PAGE * SIZE, _halved(values), is_inside)


@triton.jit
def _prepare(
    q: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    angles: tl.tensor,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    head, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    at = (token * HEADS + head) * SIZE
    turned = _turned(q + at, token, head < HEADS, angles, PAIRS, SIZE, PADDED)
    tl.store(out + at + channel, _halved(turned * SCALE), (head < HEADS) & (channel < SIZE))


@triton.jit
def _find_tiles(
    sequences: tl.tensor,
    length: tl.tensor,
    starts: tl.tensor,
    LONGEST: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write the number of tiles, the first token of each, and the number of tokens."""
    await_inputs(OVERLAP)
    tokens, count = tl.load(length), tl.full([], 0, tl.int32)
    for first in range(0, tokens, 2048):
        token = first + tl.arange(0, 2048)
        own = tl.load(sequences + token, token < tokens, 0)
        before = tl.load(sequences + token - 1, (token < tokens) & (token > 0), 0)
        leads = (token < tokens) & ((token % LONGEST == 0) | (own != before))
        tl.store(starts + count + tl.cumsum(leads.to(tl.int32), 0), token, leads)
        count += tl.sum(leads.to(tl.int32))
    tl.store(starts, count)
    tl.store(starts + count + 1, tokens)


@triton.jit
def _attend(
    cache: tl.tensor,
    q: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    table: tl.tensor,
    length: tl.tensor,
    starts: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    angles: tl.tensor,
    PAIRS: tl.constexpr,
    PAGES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    kv_head, split, splits = tl.program_id(0) % KV_HEADS, tl.program_id(1), tl.num_programs(1)
    tiles = tl.load(length if starts is None else starts)
    # One turn each, unless a sequence's tokens are scattered. The last tiles have the most keys.
    turns = tl.num_programs(0) // KV_HEADS
    for turn in tl.range(tl.program_id(0) // KV_HEADS, tiles, turns, disable_licm=True):
        row, channel = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
        first, stop = tiles - 1 - turn, tiles - turn
        if starts is not None:
            first, stop = tl.load(starts + 1 + first), tl.load(starts + 1 + stop)
        token = tl.minimum(first + row // GROUP, stop - 1)
        position = tl.load(positions + token).to(tl.int32)
        pages = table + tl.load(sequences + first) * PAGES
        head = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
        is_valid = (first + row // GROUP < stop)[:, None]
        heads = q + head[:, None] * SIZE
        if SCALE is None:
            queries = tl.load(heads + channel, channel < SIZE, 0)
        else:
            turned = _turned(heads, token[:, None], is_valid, angles, PAIRS, SIZE, PADDED)
            queries = _halved(turned * SCALE)

        last = tl.max(position)
        share = last // KEYS // splits + 1
        low, high = split * share, tl.minimum((split + 1) * share, last // KEYS + 1)
        whole = tl.maximum(low, tl.minimum((tl.min(position) + 1) // KEYS, high))
        peak = tl.full([ROWS], -1e30, tl.float32)
        weight = tl.zeros([ROWS], tl.float32)
        total = tl.zeros([ROWS, PADDED], tl.float32)
        mine, key = cache + kv_head * (2 * _PAGE * SIZE), tl.arange(0, KEYS)
        for block in range(low, whole):
            keys = _keys(mine, pages, block, key, KV_HEADS, SIZE)
            peak, weight, total = _add(queries, keys, None, None, peak, weight, total, SIZE)
        for block in tl.range(whole, high, num_stages=1):
            keys, at = _keys(mine, pages, block, key, KV_HEADS, SIZE), key + block * KEYS
            seen, written = at[None, :] <= position[:, None], at[:, None] <= last
            peak, weight, total = _add(queries, keys, seen, written, peak, weight, total, SIZE)

        if partials is None:
            result = narrowed(total / weight[:, None], out.dtype.element_ty)
            tl.store(out + head[:, None] * SIZE + channel, result, is_valid & (channel < SIZE))
        else:
            record = partials + (head[:, None] * splits + split) * (PADDED + 4)
            tl.store(record + channel, total, is_valid)
            tl.store(record + PADDED, peak[:, None], is_valid)
            tl.store(record + PADDED + 1, weight[:, None], is_valid)


@triton.jit
def _keys(
    cache: tl.tensor,
    pages: tl.tensor,
    block: tl.tensor,
    key: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """A column with the addresses of some keys of one page."""
    first = block * key.numel
    page = cache + tl.load(pages + first // _PAGE).to(tl.int64) * (HEADS * 2 * _PAGE * SIZE)
    return page + first % _PAGE * SIZE + key[:, None] * SIZE


@triton.jit
def _add(
    queries: tl.tensor,
    addresses: tl.tensor,
    seen: tl.tensor,
    written: tl.tensor,
    peak: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add some keys to the sums. The two masks are None if every query sees them all."""
    channel = tl.arange(0, queries.shape[1])[None, :]
    at, is_held = addresses + channel, channel < SIZE
    if written is not None:
        is_held = is_held & written
    keys, values = tl.load(at, is_held, 0), tl.load(at + _PAGE * SIZE, is_held, 0)
    scores = dot(queries, tl.trans(keys), tl.zeros([queries.shape[0], keys.shape[0]], tl.float32))
    if seen is not None:
        scores = tl.where(seen, scores, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    odds, fading = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    total = dot(odds.to(tl.float16), values, total * fading[:, None])
    return higher, weight * fading + tl.sum(odds, 1), total


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partials: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    head, split = tl.program_id(0).to(tl.int64), tl.arange(0, _MOST_SPLITS)[:, None]
    records, channel = partials + (head * splits + split) * (PADDED + 4), tl.arange(0, PADDED)
    totals = tl.load(records + channel[None, :], split < splits, 0)
    peaks = tl.load(records + PADDED, split < splits, -float("inf"))
    weights = tl.load(records + PADDED + 1, split < splits, 0)
    fading = tl.exp2(peaks - tl.max(peaks))
    result = tl.sum(totals * fading, 0) / tl.sum(weights * fading)
    tl.store(out + head * SIZE + channel, narrowed(result, out.dtype.element_ty), channel < SIZE)
