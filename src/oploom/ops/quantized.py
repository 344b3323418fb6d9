"""Weights held as integer codes with scales."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from oploom.errors import TensorError
from oploom.ops.base import Operator, wide
from oploom.tensor import FLOAT32, UINT8, Array, TensorType, as_array, as_dtype


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix [N, width] that may stand for any float weight: a code times its group's scale.

    int8 `codes` are [N, width]. int4 ones are uint8 [N, ceil(width / 2)]: each byte holds two codes
    plus 8, the first in its low half. `scales` is [N, ceil(width / group)].
    """

    codes: Any
    scales: Any
    width: int
    group: int

    @classmethod
    def from_floats(cls, weight: Any, kind: str = "int8", group: int | None = None) -> Self:
        """Round to "int8" or "int4", with a scale for each row or each `group` columns."""
        values = as_array(weight)
        if as_dtype(values.dtype).kind == "S" or not np.isfinite(values := wide(values)).all():
            raise TensorError("Only finite numbers can be quantized.")
        if kind not in ("int8", "int4") or values.ndim != 2 or not values.size:
            raise TensorError(
                f"Cannot quantize shape {values.shape} to {kind!r}, only a matrix to int8 or int4."
            )
        width = values.shape[1]
        if type(group := width if group is None else group) is not int or group < 1:
            raise TensorError(f"A group is a positive number of columns, not {group!r}.")
        peaks = np.maximum.reduceat(np.abs(values), np.arange(0, width, group), axis=1)
        largest = 127 if kind == "int8" else 7
        scales = peaks / largest
        steps = np.where(scales > 0, scales, 1)[:, np.arange(width) // group]
        # A subnormal scale is rounded so coarsely that a code could overflow.
        codes = np.rint(values / steps).clip(-largest, largest).astype(np.int8, order="C")
        if kind == "int4":
            nibbles = np.pad(codes + 8, [(0, 0), (0, width % 2)]).astype(UINT8)
            codes = nibbles[:, ::2] | nibbles[:, 1::2] << 4
        return cls(codes, scales, width, group)


@dataclass(frozen=True)
class Dequantize(Operator):
    """The float32 matrix of a Quantized. A plan adds it wherever one is passed."""

    width: int
    group: int

    def infer_shape(self, codes: TensorType, scales: TensorType) -> TensorType:
        self.require_axes(2, codes=codes, scales=scales)
        self.require_floats(scales=scales)
        self.require(min(self.width, self.group) > 0, f"a positive width and group, got {self}")
        columns = {np.dtype(np.int8): self.width, UINT8: -(-self.width // 2)}.get(codes.dtype)
        self.require(codes.shape[1] == columns, f"codes for {self.width} columns, got {codes}")
        wanted = (codes.shape[0], -(-self.width // self.group))
        self.require(scales.shape == wanted, f"scales of {list(wanted)}, got {scales}")
        return TensorType((codes.shape[0], self.width), FLOAT32)

    def run(self, codes: Array, scales: Array) -> Array:
        columns = np.arange(self.width)
        if codes.dtype == UINT8:
            codes = (codes[:, columns // 2] >> columns % 2 * 4 & 15) - 8
        matrix: Array = wide(codes) * wide(scales)[:, columns // self.group]
        return matrix
