"""The matrix products of linear layers, on float weights or on the layout of block_layout.

A layer has parts, each with its own weights and output. A gated one has two parts and one output,
and a tile takes their rows in turn. `L` is the Layout, or None for floats.
"""

import triton
import triton.language as tl

from oploom.devices.cuda.kernels.block_layout import (
    STEP,
    in_runs,
    load_once,
    load_steps,
    products,
    weights_of,
)
from oploom.devices.cuda.kernels.common import await_inputs, dot, narrowed, silu


@triton.jit
def _pick(options: tl.tuple, part: tl.tensor) -> tl.tensor:
    found = options[0]
    for i in tl.static_range(1, len(options)):
        found = tl.where(part == i, options[i], found)
    return found


@triton.jit
def _locate(tile: tl.tensor, S: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's part, its first column there, the part's width, and the columns before the part."""
    part, first, width, before = tile * 0, tile * COLUMNS, tile * 0 + S.widths[0], tile * 0
    for i in tl.static_range(1, S.outputs):
        is_later = first >= width
        part += is_later.to(tl.int32)
        before += tl.where(is_later, width, 0)
        first -= tl.where(is_later, tl.cdiv(width, COLUMNS) * COLUMNS, 0)
        width = tl.where(is_later, S.widths[i], width)
    return part, tl.multiple_of(first, COLUMNS), width, before


@triton.jit
def _rows_of(weights: tl.tuple, place: tl.tuple, S: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """A column with the addresses of a tile's rows. Any past the end repeat the last."""
    part, first, width, _ = place
    index = tl.arange(0, N)
    if S.gated:
        part, index = index % 2, index // 2
    rows = _pick(weights, part) + tl.minimum(first + index, width - 1).to(tl.int64) * S.row_stride
    return tl.multiple_of(rows, S.alignment)[:, None]


@triton.jit
def _halves(sums: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if S.gated:
        return tl.split(tl.reshape(sums, [sums.shape[0], sums.shape[1] // 2, 2]))
    else:
        return sums, sums


@triton.jit
def _finish(
    y: tl.tensor,
    up: tl.tensor,
    row: tl.tensor,
    count: tl.tensor,
    place: tl.tuple,
    ends: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Store sums [rows, columns]. `ends` has the rows' scales, biases, residual and outputs."""
    part, first, width, _ = place
    row_scales, biases, residual, outs = ends
    column = first + tl.arange(0, y.shape[1])[None, :]
    at, is_inside = row.to(tl.int64) * width + column, (row < count) & (column < width)
    if row_scales is not None:
        scales = tl.load(row_scales + row, row < count, 0)
        y, up = y * scales, up * scales
    if biases is not None:
        y += tl.load(_pick(biases, part) + column, column < width, 0).to(tl.float32)
        if S.gated:
            up += tl.load(biases[1] + column, column < width, 0).to(tl.float32)
    if S.gated:
        y = silu(y) * up
    if residual is not None:
        y += tl.load(residual + at, is_inside, 0).to(tl.float32)
    tl.store(_pick(outs, part) + at, narrowed(y, outs[0].dtype.element_ty), is_inside)


@triton.jit
def _load(
    rows: tl.tensor,
    first: tl.tensor,
    S: tl.constexpr,
    L: tl.constexpr,
    K: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tuple:
    """K weights of each row, as they are held."""
    if L is None:
        at = tl.arange(0, K)[None, :] + first
        return (load_once(in_runs(rows, at, RUN), at < S.depth),)
    else:
        return load_steps(rows, tl.arange(0, K // STEP)[None, :] + first // STEP, L, RUN)


@triton.jit
def multiply_row(
    x: tl.tensor,
    norm: tl.tensor,
    weights: tl.tuple,
    table: tl.tensor,
    ends: tl.tuple,
    EPS: tl.constexpr,
    S: tl.constexpr,
    L: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    RUN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One row, without tensor cores. Its first weights load while the kernel before it ends."""
    place = _locate(tl.program_id(0), S, N // 2 if S.gated else N)
    rows = _rows_of(weights, place, S, N)
    if not S.is_constant:
        await_inputs(OVERLAP)
    loaded = _load(rows, 0, S, L, K, RUN)
    if S.is_constant:
        await_inputs(OVERLAP)
    sums, squares = tl.zeros(loaded[0].shape, tl.float32), tl.zeros([1, K], tl.float32)
    for first in tl.range(0, S.depth, K, num_stages=1):
        current = loaded
        if S.depth > K:
            loaded = _load(rows, first + K, S, L, K, RUN)
        if L is None:
            at = tl.arange(0, K)[None, :] + first
            values = tl.load(in_runs(x, at, RUN), at < S.depth, 0).to(tl.float32)
            if EPS is not None:
                squares += values * values
                values *= tl.load(in_runs(norm, at, RUN), at < S.depth, 0).to(tl.float32)
            sums += current[0].to(tl.float32) * values
        else:
            sums += products(current, x, tl.arange(0, K // STEP)[None, :] + first // STEP, table, L)
    totals = tl.sum(sums, 1)[None, :]
    if EPS is not None:
        totals *= tl.rsqrt(tl.sum(squares) / S.depth + EPS)
    y, up = _halves(totals, S)
    _finish(y, up, tl.zeros([1, 1], tl.int32), 1, place, ends, S)


@triton.jit(do_not_specialize=["count"])
def multiply_rows(
    x: tl.tensor,
    weights: tl.tuple,
    table: tl.tensor,
    partials: tl.tensor,
    ends: tl.tuple,
    count: tl.int32,
    S: tl.constexpr,
    L: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With `partials`, as [shares, rows, columns], programs share out the depth."""
    place = _locate(tl.program_id(0), S, N // 2 if S.gated else N)
    rows, row = _rows_of(weights, place, S, N), tl.program_id(2) * M + tl.arange(0, M)[:, None]
    share = tl.cdiv(tl.cdiv(S.depth, K), tl.num_programs(1))
    start = tl.program_id(1) * share
    sums = tl.zeros([M, N], tl.float32)
    await_inputs(OVERLAP)
    for block in range(start, tl.minimum(start + share, tl.cdiv(S.depth, K))):
        at = block * K + tl.arange(0, K)[None, :]
        values = tl.load(x + row * S.depth + at, (row < count) & (at < S.depth), 0)
        loaded = _load(rows, block * K, S, L, K, None)
        sums = dot(values, tl.trans(loaded[0] if L is None else weights_of(loaded, table, L)), sums)
    y, up = _halves(sums, S)
    if partials is None:
        _finish(y, up, row, count, place, ends, S)
    else:
        at, is_inside = _partial(tl.program_id(1), row, count, place, S, y.shape[1])
        tl.store(partials + at, y, is_inside)
        if S.gated:
            tl.store(partials + at + S.widths[0], up, is_inside)


@triton.jit
def _partial(
    share: tl.tensor,
    row: tl.tensor,
    count: tl.tensor,
    place: tl.tuple,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    _, first, width, before = place
    column = first + tl.arange(0, COLUMNS)[None, :]
    at = (share * count + row).to(tl.int64) * S.columns + before + column
    return at, (row < count) & (column < width)


@triton.jit(do_not_specialize=["count"])
def finish(
    partials: tl.tensor,
    ends: tl.tuple,
    count: tl.int32,
    SHARES: tl.constexpr,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    place, row = _locate(tl.program_id(1), S, COLUMNS), tl.full([1, 1], tl.program_id(0), tl.int32)
    y, up = tl.zeros([1, COLUMNS], tl.float32), tl.zeros([1, COLUMNS], tl.float32)
    await_inputs(OVERLAP)
    for share in tl.static_range(SHARES):
        at, is_inside = _partial(share, row, count, place, S, COLUMNS)
        y += tl.load(partials + at, is_inside, 0).to(tl.float32)
        if S.gated:
            up += tl.load(partials + at + S.widths[0], is_inside, 0).to(tl.float32)
    _finish(y, up, row, count, place, ends, S)


@triton.jit(do_not_specialize=["count"])
def expand(
    weight: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    L: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Quantized weights as bfloat16, for cuBLAS."""
    row = (tl.program_id(0) * N + tl.arange(0, N)[:, None]).to(tl.int64)
    step = tl.program_id(1) * (K // STEP) + tl.arange(0, K // STEP)[None, :]
    loaded = load_steps(weight + tl.minimum(row, count - 1) * L.row_bytes, step, L, None)
    at = tl.program_id(1) * K + tl.arange(0, K)[None, :]
    is_inside = (row < count) & (at < L.stride * STEP)
    tl.store(out + row * (L.stride * STEP) + at, weights_of(loaded, table, L), is_inside)
