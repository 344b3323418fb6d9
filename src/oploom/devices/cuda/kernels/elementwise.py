"""Operators that compute each element on its own."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl

from oploom.devices.cuda.kernels.common import silu
from oploom.devices.cuda.kernels.jobs import Job, run_jobs
from oploom.devices.cuda.kernels.tiles import TILE, store, tile, tile_count, tile_shape
from oploom.devices.cuda.launching import Launcher, Use

_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))

FORMULAS = {
    "Add": "sum",
    "AddTo": "sum",
    "GeluNew": "gelu",
    "Mul": "scaled",
    "MulTo": "product",
    "Multiply": "product",
    "Silu": "silu",
    "Swiglu": "gated",
}


def map_elements(launcher: Launcher, uses: Sequence[Use]) -> None:
    formula = FORMULAS[uses[0].op.name]
    shape = tile_shape(uses[0].operands[-1].shape[-1] if formula == "gated" else TILE)
    jobs = []
    for op, (*inputs, out) in uses:
        rows, width = 1, out.numel()
        if formula == "gated":
            rows, width = math.prod(out.shape[:-1]), out.shape[-1]
            inputs = inputs[0].chunk(2, -1)
        factor = getattr(op, "v", getattr(op, "alpha", 1.0))
        tensors = inputs[0], inputs[-1], out
        jobs.append(Job(tile_count(rows, width, shape), tensors, [width], [rows], factor))
    run_jobs(launcher, _map, jobs, formula, *shape)


@triton.jit
def _map(
    program: tl.tensor,
    tensors: tl.tuple,
    extents: tl.tuple,
    numbers: tl.tuple,
    factor: tl.tensor,
    FORMULA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """There is one row, unless the inputs are the halves of rows."""
    first, second, out = tensors
    rows, width = numbers[0], extents[0]
    row, column, exists = tile(program, rows, width, ROWS, COLUMNS)
    a = tl.load(first + 2 * row * width + column, exists).to(tl.float32)
    if FORMULA == "scaled":
        y = factor * a
    elif FORMULA == "silu":
        y = silu(a)
    elif FORMULA == "gelu":
        y = a / (1 + tl.exp((a + 0.044715 * a * a * a) * -_GELU_SLOPE))
    else:
        b = tl.load(second + 2 * row * width + column, exists).to(tl.float32)
        y = a + factor * b if FORMULA == "sum" else (silu(a) if FORMULA == "gated" else a) * b
    store(out + row * width + column, y, exists)
