"""Operators that pick rows by index."""

from collections.abc import Mapping
from dataclasses import dataclass

from oploom.ops.base import Operator, wide
from oploom.tensor import FLOAT32, FLOATS, INTEGERS, UINT8, Array, Size, TensorType


@dataclass(frozen=True)
class GatherRows(Operator):
    """x[rows]."""

    def infer_shape(self, x: TensorType, rows: TensorType) -> TensorType:
        kinds = (*FLOATS, *INTEGERS, UINT8)
        self.require(x.dtype in kinds, f"floats, uint8, int32 or int64, got {x}")
        self.require(x.shape, f"a tensor with rows, got {x}")
        self.require_indices(1, rows=rows)
        return x.with_shape(rows.shape[0], *x.shape[1:])

    def run(self, x: Array, rows: Array) -> Array:
        picked: Array = x[rows]
        return picked

    def index_limits(self, *inputs: TensorType) -> Mapping[int, Size]:
        return {1: inputs[0].shape[0]}


@dataclass(frozen=True)
class Embedding(GatherRows):
    """The rows of a table, in float32."""

    def infer_shape(self, x: TensorType, rows: TensorType) -> TensorType:
        self.require_floats(x=x)
        return TensorType(super().infer_shape(x, rows).shape, FLOAT32)

    def run(self, x: Array, rows: Array) -> Array:
        return wide(x[rows])
