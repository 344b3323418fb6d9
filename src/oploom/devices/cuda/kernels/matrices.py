"""Products of stacks of plain matrices."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl

from oploom.devices.cuda.kernels.common import dot
from oploom.devices.cuda.kernels.jobs import Job, run_jobs
from oploom.devices.cuda.kernels.tiles import store, tile, tile_count
from oploom.devices.cuda.launching import Launcher, Use


def multiply(launcher: Launcher, uses: Sequence[Use]) -> None:
    """The matrices of `a` that meet one of `b` count as one taller matrix."""
    tallest = max(op.group * operands[0].shape[-2] for op, operands in uses)
    are_halves = all(a.dtype == b.dtype and a.element_size() == 2 for _, (a, b, _) in uses)
    shape, warps = ((16 if tallest <= 16 else 64), 64), 4
    if are_halves and tallest >= 512:
        shape, warps = (128, 128), 8
    jobs = []
    for op, (a, b, out) in uses:
        rows, depth, columns = op.group * a.shape[-2], a.shape[-1], out.shape[-1]
        tiles = tile_count(rows, columns, shape)
        steps = b.stride(-3) if b.ndim > 2 else 0, b.stride(-2)
        programs = math.prod(b.shape[:-2]) * tiles
        jobs.append(Job(programs, (a, b, out), [depth, columns, *steps], [rows, tiles], op.alpha))
    constants = uses[0].op.transposes, *shape, 64 if are_halves else 16
    run_jobs(launcher, _multiply, jobs, *constants, num_warps=warps, num_stages=3)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b, for floats of any two types."""
    if a.dtype == b.dtype:
        return dot(a, b, total)
    else:
        return dot(a.to(tl.float32), b.to(tl.float32), total)


@triton.jit
def _multiply(
    program: tl.tensor,
    tensors: tl.tuple,
    extents: tl.tuple,
    numbers: tl.tuple,
    alpha: tl.tensor,
    TRANSPOSES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    a, b, out = tensors
    depth, columns, b_matrix, b_row = extents
    rows, tiles = numbers[0], numbers[1].to(tl.int32)
    matrix, along = (program // tiles).to(tl.int64), tl.arange(0, DEPTH)
    row, column, exists = tile(program % tiles, rows, columns, ROWS, COLUMNS)
    a += (matrix * rows + row) * depth + along[None, :]
    b += matrix * b_matrix
    b += column * b_row + along[:, None] if TRANSPOSES else along[:, None] * b_row + column
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, depth, DEPTH):
        is_inside = along < depth - start
        left = tl.load(a + start, (row < rows) & is_inside[None, :], other=0.0)
        at = start if TRANSPOSES else start * b_row
        right = tl.load(b + at, is_inside[:, None] & (column < columns), other=0.0)
        total = product(left, right, total)
    store(out + (matrix * rows + row) * columns + column, total * alpha, exists)
