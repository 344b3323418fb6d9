"""Attention over plain tensors, a block of keys at a time, with no matrix of scores."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from oploom.devices.cuda.kernels.common import dot, narrowed
from oploom.devices.cuda.kernels.jobs import Job, run_jobs
from oploom.devices.cuda.kernels.matrices import product
from oploom.devices.cuda.kernels.tiles import store
from oploom.devices.cuda.launching import Launcher, Use

LARGEST_HEAD = 256
_INFINITY = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def attend(launcher: Launcher, uses: Sequence[Use]) -> None:
    """The queries of all heads that share their keys count as rows of one matrix."""
    tallest = max(op.group * operands[0].shape[1] for op, operands in uses)
    head = max(64, *(triton.next_power_of_2(x.shape[2]) for _, each in uses for x in each[:3]))
    are_halves = all(
        q.dtype == k.dtype == v.dtype and q.element_size() == 2 for _, (q, k, v, *_) in uses
    )
    height = 16 if tallest <= 16 or head > 128 or not are_halves else 64
    jobs, mask_sizes = [], set()
    for op, (q, k, v, *masks, out) in uses:
        heads, queries, size = q.shape
        if not out.numel():
            continue
        mask = masks[0] if masks else q
        rows, itemsize = op.group * queries, mask.element_size() * len(masks)
        mask_heads = heads // len(mask) if mask.ndim == 3 else heads
        top_bits = 0x7F if mask.is_floating_point() else 0xFF  # Minus zero is zero.
        extents = [size, v.shape[2], *k.stride()[:2], *v.stride()[:2]]
        numbers = [rows, queries, k.shape[1], mask_heads, itemsize, top_bits]
        tensors = q, k, v, _first_byte(mask), out
        jobs.append(Job(len(k) * -(-rows // height), tensors, extents, numbers, op.scale))
        mask_sizes.add(itemsize)
    blocks = height, (64 if head <= 128 else 32) // (1 if are_halves else 2), head
    run_jobs(
        launcher,
        _attend,
        jobs,
        max(mask_sizes, default=0),
        *blocks,
        num_warps=4 if are_halves else 8,
        num_stages=2,
    )


def _first_byte(x: torch.Tensor) -> torch.Tensor:
    """Masks are read as bytes, so that those of a batch may differ in dtype."""
    return x.as_strided([min(x.numel(), 1)], [1]).view(torch.uint8)


@triton.jit
def _attend(
    program: tl.tensor,
    tensors: tl.tuple,
    extents: tl.tuple,
    numbers: tl.tuple,
    scale: tl.tensor,
    MASK_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HEAD: tl.constexpr,
) -> None:
    q, k, v, mask, out = tensors
    size, value_size, k_head, k_row, v_head, v_row = extents
    rows, queries, keys, mask_heads, itemsize, top_bits = numbers
    blocks = (rows + ROWS - 1) // ROWS
    kv_head, row = program // blocks, program % blocks * ROWS + tl.arange(0, ROWS)[:, None]
    # Rows past the end repeat the last, so that they need no masks.
    is_row, row = row < rows, kv_head * rows + tl.minimum(row, rows - 1)
    channel = tl.arange(0, HEAD)[None, :]
    q = tl.load(q + row * size + channel, channel < size, other=0.0)
    mask += (row // queries // mask_heads * queries + row % queries) * keys * itemsize
    key_rows = k + kv_head * k_head + channel, k_row, channel < size
    value_rows = v + kv_head * v_head + channel, v_row, channel < value_size
    arguments = q, key_rows, value_rows, (mask, itemsize, top_bits), keys.to(tl.int32), scale
    y = _sweep(*arguments, MASK_BYTES, KEYS, False)
    # Zero times a hidden NaN or infinity is not zero, and a weight's low half may be negative.
    if tl.max(tl.where(tl.abs(y) < _INFINITY, 0, 1)) > 0:
        y = _sweep(*arguments, MASK_BYTES, 16, True)
    store(out + row * value_size + channel, y, is_row & (channel < value_size))


@triton.jit
def _sweep(
    q: tl.tensor,
    key_rows: tl.tuple,
    value_rows: tl.tuple,
    masks: tl.tuple,
    keys: tl.tensor,
    scale: tl.tensor,
    MASK_BYTES: tl.constexpr,
    KEYS: tl.constexpr,
    SKIPS_HIDDEN: tl.constexpr,
) -> tl.tensor:
    """The result for the rows of q. With SKIPS_HIDDEN, it adds the values slowly, one by one."""
    k, k_row, in_key = key_rows
    v, v_row, in_value = value_rows
    mask, itemsize, top_bits = masks
    ROWS: tl.constexpr = q.shape[0]
    best = tl.full((ROWS, 1), _LOWEST, tl.float32)
    mass, total = tl.full((ROWS, 1), 0, tl.float32), tl.full(q.shape, 0, tl.float32)
    for start in range(0, keys, KEYS):
        key = start + tl.arange(0, KEYS)
        is_key = key < keys
        block = tl.load(k + key[:, None] * k_row, is_key[:, None] & in_key, other=0.0)
        scores = product(q, tl.trans(block), tl.full((ROWS, KEYS), 0, tl.float32)) * scale
        marks = tl.full((ROWS, KEYS), 0, tl.uint8)
        for byte in tl.static_range(MASK_BYTES):
            at = mask + (key * itemsize + byte)[None, :]
            bits = tl.where(itemsize == byte + 1, top_bits, 0xFF).to(tl.uint8)
            marks |= tl.load(at, key[None, :] < tl.where(itemsize > byte, keys, 0), other=0) & bits
        is_seen = is_key[None, :] & (marks == 0)
        scores = tl.where(is_seen, scores, -_INFINITY)

        higher = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.exp(scores - higher), tl.exp(best - higher)
        best, mass, total = higher, mass * fade + tl.sum(weights, 1, keep_dims=True), total * fade
        if SKIPS_HIDDEN:
            weights = tl.where(is_seen, weights, -1.0)
            for one in range(start, tl.minimum(start + KEYS, keys)):
                weight = tl.sum(tl.where(key[None, :] == one, weights, 0.0), 1, keep_dims=True)
                value = tl.load(v + one * v_row, in_value, other=0.0).to(tl.float32)
                total += tl.where(weight < 0, 0.0, weight * value)
        else:
            values = tl.load(v + key[:, None] * v_row, is_key[:, None] & in_value, other=0.0)
            if values.dtype == q.dtype and values.dtype != tl.float32:
                # Two halves hold a weight nearly as well as a float32 does.
                high = narrowed(weights, values.dtype)
                low = narrowed(weights - high.to(tl.float32), values.dtype)
                total = dot(low, values, dot(high, values, total))
            else:
                total = dot(weights, values.to(tl.float32), total)
    # The best key that is seen has a weight of one, so only an empty mass is below that.
    return total / tl.maximum(mass, 1.0)
