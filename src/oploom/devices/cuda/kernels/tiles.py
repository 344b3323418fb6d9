"""Cuts a matrix into tiles, one for each program of a grid with one axis."""

from typing import Any

import triton
import triton.language as tl

from oploom.devices.cuda.kernels.common import narrowed
from oploom.devices.cuda.launching import Launcher

TILE = 2048
WARPS = 8


def tile_shape(width: int, elements: int = TILE) -> tuple[int, int]:
    """Rows and columns. Widths go in steps of four, so that few kernels are compiled."""
    columns = elements
    while columns >= 4 * max(width, 2):
        columns //= 4
    return elements // columns, columns


def tile_count(rows: int, width: int, shape: tuple[int, int]) -> int:
    return -(-rows // shape[0]) * -(-width // shape[1])


def run_tiles(
    launcher: Launcher, kernel: Any, rows: int, width: int, *arguments: Any, elements: int = TILE
) -> None:
    """Launch `kernel(rows, width, *arguments, ROWS, COLUMNS)`."""
    shape = tile_shape(width, elements)
    grid, warps = [tile_count(rows, width, shape)], WARPS if elements == TILE else 4
    launcher.run(kernel, grid, rows, width, *arguments, *shape, num_warps=warps)


@triton.jit
def tile(
    program: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """Its rows [ROWS, 1] and its columns [1, COLUMNS] in int64, and which elements exist."""
    across = ((width + COLUMNS - 1) // COLUMNS).to(tl.int32)
    row = (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (program % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """float32, rounded to what the pointers hold."""
    tl.store(pointers, narrowed(x, pointers.dtype.element_ty), mask)
