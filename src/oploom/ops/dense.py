"""Operators that mix the last axis: linear layers and norms."""

from dataclasses import dataclass

import numpy as np

from oploom.ops.base import Operator, wide
from oploom.tensor import Array, TensorType


@dataclass(frozen=True)
class Linear(Operator):
    """x @ weight.T + bias, with `weight` as [outputs, inputs]. The bias is optional."""

    def infer_shape(
        self, x: TensorType, weight: TensorType, bias: TensorType | None = None
    ) -> TensorType:
        self.require_floats(x=x, weight=weight, bias=bias or x)
        width = self.require_width(x)
        self.require(
            weight.fixed_shape[1:] == (width,) and weight.dim is None and weight.shape[0],
            f"a weight of shape [outputs, {width}] for {x}, got {weight}",
        )
        self.require(
            bias is None or bias.shape == weight.shape[:1],
            f"a bias of shape [{weight.shape[0]}], got {bias}",
        )
        return x.with_shape(*x.shape[:-1], weight.shape[0])

    def run(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        y: Array = wide(x) @ wide(weight).T
        return (y if bias is None else y + wide(bias)).astype(x.dtype, copy=False)

    def row_inputs(self, *inputs: TensorType) -> tuple[int, ...]:
        return (0,) if len(inputs[0].shape) > 1 else ()


@dataclass(frozen=True)
class RMSNorm(Operator):
    """Scale the last axis to a root mean square of one, then by `weight`."""

    eps: float = 1e-5

    def infer_shape(self, x: TensorType, weight: TensorType) -> TensorType:
        self.require_floats(x=x, weight=weight)
        width = self.require_width(x)
        self.require(weight.shape == (width,), f"a weight of shape [{width}], got {weight}")
        return x

    def run(self, x: Array, weight: Array) -> Array:
        mean_square = np.square(wide(x)).mean(axis=-1, keepdims=True)
        y: Array = wide(x) / np.sqrt(mean_square + np.float32(self.eps)) * wide(weight)
        return y.astype(x.dtype, copy=False)

    def row_inputs(self, *inputs: TensorType) -> tuple[int, ...]:
        return (0,) if len(inputs[0].shape) > 1 else ()
