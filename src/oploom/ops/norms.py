"""Operators that normalise along an axis, and the one that ranks along it."""

from dataclasses import dataclass

import numpy as np

from oploom.ops.base import Operator, wide
from oploom.tensor import INT64, Array, TensorType


@dataclass(frozen=True)
class RMSNorm(Operator):
    """Scale the last axis to a root mean square of one, then by `weight`."""

    eps: float = 1e-5

    def infer_shape(self, x: TensorType, weight: TensorType) -> TensorType:
        self.require_floats(x=x, weight=weight)
        self.require(self.eps >= 0, f"an eps of 0 or more, got {self.eps}")
        width = self.require_width(x)
        self.require(weight.shape == (width,), f"a weight of shape [{width}], got {weight}")
        return x

    def run(self, x: Array, weight: Array) -> Array:
        mean_square = np.square(wide(x)).mean(axis=-1, keepdims=True)
        y: Array = wide(x) / np.sqrt(mean_square + np.float32(self.eps)) * wide(weight)
        return y.astype(x.dtype, copy=False)

    def row_inputs(self, *inputs: TensorType) -> tuple[int, ...]:
        return (0,) if len(inputs[0].shape) > 1 else ()


@dataclass(frozen=True)
class LayerNorm(Operator):
    """Bring an axis to a mean of zero and a biased variance of one, then scale and shift it."""

    axis: int = -1
    eps: float = 1e-5

    def infer_shape(self, x: TensorType, gamma: TensorType, beta: TensorType) -> TensorType:
        self.require_floats(x=x, gamma=gamma, beta=beta)
        self.require(self.eps >= 0, f"an eps of 0 or more, got {self.eps}")
        width = x.shape[self.require_axis(x, self.axis)]
        self.require(
            width and gamma.shape == beta.shape == (width,),
            f"gamma and beta as long as axis {self.axis} of {x}, got {gamma} and {beta}",
        )
        return x

    def run(self, x: Array, gamma: Array, beta: Array) -> Array:
        z = np.moveaxis(wide(x), self.axis, -1)
        z = z - z.mean(axis=-1, keepdims=True)
        z = z / np.sqrt(np.square(z).mean(axis=-1, keepdims=True) + self.eps)
        y: Array = np.moveaxis(z * wide(gamma) + wide(beta), -1, self.axis)
        return y.astype(x.dtype)


@dataclass(frozen=True)
class SoftMax(Operator):
    """exp(x - max) over its sum, along an axis."""

    axis: int = -1

    def infer_shape(self, x: TensorType) -> TensorType:
        self.require_floats(x=x)
        self.require_axis(x, self.axis)
        return x

    def run(self, x: Array) -> Array:
        y: Array = np.exp(wide(x) - wide(x).max(self.axis, keepdims=True, initial=-np.inf))
        y /= y.sum(self.axis, keepdims=True)
        return y.astype(x.dtype, copy=False)


@dataclass(frozen=True)
class LogSoftMax(SoftMax):
    """The logarithm of SoftMax, which stays exact where that would round to zero."""

    def run(self, x: Array) -> Array:
        y: Array = wide(x) - wide(x).max(self.axis, keepdims=True, initial=-np.inf)
        if y.size:
            y -= np.log(np.exp(y).sum(self.axis, keepdims=True))
        return y.astype(x.dtype, copy=False)


@dataclass(frozen=True)
class TopK(Operator):
    """The k largest values of the last axis, in descending order, and their int64 indices.

    The lower index wins a tie, and NaN counts as the largest.
    """

    output_count = 2
    k: int = 1

    def infer_shape(self, x: TensorType) -> tuple[TensorType, TensorType]:
        self.require_floats(x=x)
        self.require(
            1 <= self.k <= self.require_width(x), f"k from 1 to the width of {x}, got {self.k}"
        )
        values = x.with_shape(*x.shape[:-1], self.k)
        return values, TensorType(values.shape, INT64)

    def run(self, x: Array) -> tuple[Array, Array]:
        indices = np.lexsort((-wide(x), ~np.isnan(wide(x))), axis=-1)[..., : self.k]
        return np.take_along_axis(x, indices, axis=-1), indices
