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


def for_one_row(gpu: Gpu, columns: int, depth: int, layout: Layout | None) -> Tiling:
    if IS_INTERPRETED:
        return Tiling(1, 64, 256, 4)
    if layout:
        return Tiling(1, 4, 4096, 1)
    return Tiling(1, 4, min(1024, triton.next_power_of_2(depth)), 4)


def for_some_rows(
    gpu: Gpu, rows: int, columns: int, depth: int, element_bytes: int, layout: Layout | None
) -> Tiling:
    height, width, length = min(max(16, triton.next_power_of_2(rows)), 64), 64, 256 // element_bytes
    tiles = -(-columns // width) * -(-rows // height)
    shares = max(1, min(2 * gpu.processors // tiles, depth // (4 * length), 8))
    return Tiling(height, width, length, 4, 3, shares)
