"""Copies between strided views, which is all that the operators that move elements are."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from oploom.devices.cuda.kernels.jobs import Job, run_jobs
from oploom.devices.cuda.kernels.tiles import tile, tile_count, tile_shape
from oploom.devices.cuda.launching import Launcher

Move = tuple[torch.Tensor, torch.Tensor]
"""A source, and a target of the same shape that does not overlap it."""

_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SQUARE_WIDTH = 32


class _Axis(NamedTuple):
    size: int
    source_step: int
    target_step: int


def copy(launcher: Launcher, moves: Iterable[Move]) -> None:
    walks = [(move, _axes(*move)) for move in moves if move[0].numel()]
    if not walks:
        return
    depth = max(2, *(len(axes) for _, axes in walks))
    is_unit = all(axes[0][1:] == (1, 1) for _, axes in walks)
    width = max(axes[0].size for _, axes in walks)
    transposes = any(axes[0].source_step > each.source_step for _, axes in walks for each in axes)
    shape = tile_shape(min(width, _SQUARE_WIDTH) if transposes else width)
    jobs = []
    for move, (columns, *outer) in walks:
        outer += [_Axis(1, 0, 0)] * (depth - 1 - len(outer))
        rows = math.prod(axis.size for axis in outer)
        tensors = [each.view(_BY_SIZE[each.element_size()]) for each in move]
        extents = [columns.size, *(step for axis in outer for step in axis[1:])]
        numbers = [rows, *columns[1:], *(axis.size for axis in outer[:-1])]
        jobs.append(Job(tile_count(rows, columns.size, shape), tensors, extents, numbers))
    run_jobs(launcher, _copy, jobs, depth - 1, is_unit, transposes, *shape)


def set_aside(launcher: Launcher, x: torch.Tensor) -> torch.Tensor:
    spare = launcher.scratch(*x.shape, dtype=x.dtype)
    copy(launcher, [(x, spare)])
    return spare


def _axes(source: torch.Tensor, target: torch.Tensor) -> list[_Axis]:
    """As few as can be: the target's last, then the others by their steps in the source."""
    axes: list[_Axis] = []
    for axis in map(_Axis, source.shape[::-1], source.stride()[::-1], target.stride()[::-1]):
        if axes and axis[1:] == tuple(axes[-1].size * step for step in axes[-1][1:]):
            axes[-1] = axes[-1]._replace(size=axes[-1].size * axis.size)
        elif axis.size > 1:
            axes.append(axis)
    return [*axes[:1], *sorted(axes[1:], key=lambda axis: axis.source_step)] or [_Axis(1, 1, 1)]


@triton.jit
def _copy(
    program: tl.tensor,
    tensors: tl.tuple,
    extents: tl.tuple,
    numbers: tl.tuple,
    factor: tl.tensor,
    OUTER: tl.constexpr,
    UNIT: tl.constexpr,
    TRANSPOSES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Rows count through the OUTER axes. With UNIT, columns are neighbours on both sides."""
    source, target = tensors
    row, column, exists = tile(program, numbers[0], extents[0], ROWS, COLUMNS)
    for axis in tl.static_range(OUTER):
        index = row
        if axis < OUTER - 1:
            index, row = row % numbers[3 + axis], row // numbers[3 + axis]
        source += index * extents[1 + 2 * axis]
        target += index * extents[2 + 2 * axis]
    source += column if UNIT else column * numbers[1]
    target += column if UNIT else column * numbers[2]
    if TRANSPOSES:  # Neighbouring threads take the last axis, so they read neighbouring rows.
        tl.store(target, tl.trans(tl.load(tl.trans(source), tl.trans(exists))), exists)
    else:
        tl.store(target, tl.load(source, exists), exists)
