"""Launches a linear layer: with plain arithmetic for one row, tensor cores for some, or cuBLAS."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton

from oploom.devices.cuda.kernels import products
from oploom.devices.cuda.kernels.activations import Scaling, convert, rotate
from oploom.devices.cuda.kernels.block_files import value_table
from oploom.devices.cuda.kernels.block_layout import STEP, Layout
from oploom.devices.cuda.kernels.tiling import for_one_row, for_some_rows
from oploom.devices.cuda.launching import Launcher
from oploom.tensor.encodings import Encoding

# With more rows than these, a product is bound by arithmetic, which cuBLAS does best.
_MOST_ROWS = 128
_MOST_QUANTIZED_ROWS = 256


@dataclass(frozen=True)
class Shape:
    """What the kernels are specialised to. `row_stride` counts the weights' own elements."""

    widths: tuple[int, ...]
    columns: int
    outputs: int
    gated: bool
    depth: int
    row_stride: int
    alignment: int
    is_constant: bool

    def tiles(self, columns: int) -> int:
        return sum(-(-width // columns) for width in self.widths[: self.outputs])


@dataclass(frozen=True)
class Layer:
    """Activations and outputs are matrices. With an `encoding`, weights are in its Layout."""

    launcher: Launcher
    x: torch.Tensor
    scaling: Scaling
    weights: tuple[torch.Tensor, ...]
    encoding: Encoding | None
    is_constant: bool
    biases: tuple[torch.Tensor, ...] | None
    residual: torch.Tensor | None
    outs: tuple[torch.Tensor, ...]

    def launch(self) -> None:
        rows, width = self.x.shape
        layout = Layout.of(self.encoding, width) if self.encoding else None
        widths, first = tuple(map(len, self.weights)), self.weights[0]
        addresses = [each.data_ptr() for each in self.weights]
        shape = Shape(
            *(widths, sum(widths), len(self.outs), len(widths) > len(self.outs)),
            depth=layout.stride * STEP.value if layout else width,
            row_stride=first.shape[1],
            alignment=math.gcd(16, first.shape[1] * first.itemsize, *addresses),
            is_constant=self.is_constant,
        )
        if rows == 1:
            self._one_row(shape, layout)
        elif rows > (_MOST_QUANTIZED_ROWS if layout else _MOST_ROWS):
            self._many_rows(shape, layout)
        elif rows:
            self._some_rows(shape, layout)

    def _one_row(self, shape: Shape, layout: Layout | None) -> None:
        x, scaling = self.x, self.scaling
        if layout:
            x, scaling = self._left(shape, torch.float32, by_step=True)[0], Scaling()
        tiling = for_one_row(shape.depth, layout)
        self.launcher.run(
            products.multiply_row,
            [shape.tiles(tiling.columns >> shape.gated)],
            *(x, scaling.norm, self.weights, self._table, self._ends(None), scaling.eps),
            *(shape, layout, tiling.columns, tiling.depth),
            max(1, min(tiling.depth // (STEP.value if layout else 1) // (32 * tiling.warps), 4)),
            num_warps=tiling.warps,
            maxnreg=255 if layout else None,
        )

    def _some_rows(self, shape: Shape, layout: Layout | None) -> None:
        x, row_scales = self._left(shape, torch.bfloat16 if layout else self.weights[0].dtype)
        tiling = for_some_rows(self.launcher.gpu, len(x), shape.columns, shape.depth, x.itemsize)
        shares, ends = tiling.shares, self._ends(row_scales)
        partials = self.launcher.scratch(shares, len(x), shape.columns) if shares > 1 else None
        self.launcher.run(
            products.multiply_rows,
            [shape.tiles(tiling.columns >> shape.gated), shares, triton.cdiv(len(x), tiling.rows)],
            *(x, self.weights, self._table, partials, ends, len(x), shape, layout),
            *(tiling.rows, tiling.columns, tiling.depth),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            maxnreg=255,  # Shared memory limits the programs anyway.
        )
        if partials is not None:
            self._finish(partials, ends, shape)

    def _many_rows(self, shape: Shape, layout: Layout | None) -> None:
        x, row_scales = self._left(shape, torch.bfloat16 if layout else self.weights[0].dtype)
        ends = self._ends(row_scales)
        is_plain = not shape.gated and all(each is None for each in ends[:-1])
        targets: Sequence[torch.Tensor] = self.outs
        if not (is_done := is_plain and self.outs[0].dtype in (torch.float32, x.dtype)):
            # The gate's result is rounded as the next layer's input anyway.
            dtype = x.dtype if shape.gated and x.dtype == torch.bfloat16 else torch.float32
            partials = self.launcher.scratch(1, len(x), shape.columns, dtype=dtype)
            targets = partials[0].split(shape.widths, dim=1)
        for weight, target in zip(self.weights, targets, strict=True):
            self.launcher.gpu.product(x, self._expanded(weight, layout), target)
        if not is_done:
            self._finish(partials, ends, shape)

    def _left(
        self, shape: Shape, dtype: torch.dtype, by_step: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The activations as a product takes them, and any factor that each row then lacks."""
        x, launcher, is_normed = self.x, self.launcher, self.scaling.eps is not None
        if x.dtype == dtype and not is_normed and not self.encoding:
            return x, None
        out, row_scales = launcher.scratch(len(x), shape.depth, dtype=dtype), None
        if self.encoding and self.encoding.is_rotated:
            rotate(launcher, x, self.scaling, out, by_step)
        else:
            row_scales = (
                launcher.scratch(len(x)) if dtype == torch.float16 and not is_normed else None
            )
            convert(launcher, x, self.scaling, out, by_step, row_scales)
        return out, row_scales

    def _expanded(self, weight: torch.Tensor, layout: Layout | None) -> torch.Tensor:
        if layout is None:
            return weight
        out = self.launcher.scratch(len(weight), layout.stride * STEP.value, dtype=torch.bfloat16)
        grid = [triton.cdiv(len(out), 8), triton.cdiv(out.shape[1], 1024)]
        self.launcher.run(
            products.expand, grid, weight, self._table, out, len(out), layout, 8, 1024
        )
        return out

    def _finish(self, partials: torch.Tensor, ends: tuple[object, ...], shape: Shape) -> None:
        shares, rows, _ = partials.shape
        columns = 512 if shares > 1 else 1024
        grid = [rows, shape.tiles(columns)]
        self.launcher.run(products.finish, grid, partials, ends, rows, shares, shape, columns)

    def _ends(self, row_scales: torch.Tensor | None) -> tuple[object, ...]:
        return row_scales, self.biases, self.residual, self.outs

    @property
    def _table(self) -> torch.Tensor | None:
        return self.encoding and value_table(self.launcher, self.encoding)
