"""The sizes of the products' tiles."""

from dataclasses import dataclass

import triton

from oploom.devices.cuda.gpu import IS_INTERPRETED, Gpu
from oploom.devices.cuda.kernels.block_layout import Layout


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int = 1
    shares: int = 1
    """How many programs share out the depth."""


def for_one_row(depth: int, layout: Layout | None) -> Tiling:
    if IS_INTERPRETED:  # Its time goes by programs, not by their size.
        return Tiling(1, 64, 256, 4)
    whole = max(256, triton.next_power_of_2(depth))
    if layout is None:
        return Tiling(1, 4, min(whole, 1024), 4)
    # Each step of x that a thread loads serves four rows, whose words must fit in its registers.
    is_light = layout.row_bytes < 0.6 * depth and not layout.has_table
    return Tiling(1, 4, min(whole, 4096 if is_light else 2048), 1)


def for_some_rows(gpu: Gpu, rows: int, columns: int, depth: int, element_bytes: int) -> Tiling:
    """Shares of the depth make up for too few tiles, until each processor has two programs."""
    height, width = min(max(16, triton.next_power_of_2(rows)), 64), 64
    length, warps = (128, 4) if element_bytes == 2 else (16, 8)  # float32 has no tensor cores.
    tiles = -(-columns // width) * -(-rows // height)
    shares = max(1, min(2 * gpu.processors // tiles, depth // (4 * length), 8))
    return Tiling(height, width, length, warps, 3, shares)
