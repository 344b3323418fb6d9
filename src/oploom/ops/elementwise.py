"""Operators that compute each element on its own."""

from dataclasses import dataclass

import numpy as np

from oploom.ops.base import Operator, wide
from oploom.tensor import Array, TensorType


@dataclass(frozen=True)
class Elementwise(Operator):
    """Inputs of one shape, and an output like the first."""

    def row_inputs(self, *inputs: TensorType) -> tuple[int, ...]:
        return tuple(range(len(inputs)))


@dataclass(frozen=True)
class Unary(Elementwise):
    def infer_shape(self, x: TensorType) -> TensorType:
        self.require_floats(x=x)
        return x


@dataclass(frozen=True)
class Binary(Elementwise):
    def infer_shape(self, a: TensorType, b: TensorType) -> TensorType:
        self.require_floats(a=a, b=b)
        self.require(a.shape == b.shape, f"inputs of one shape, got {a} and {b}")
        return a


@dataclass(frozen=True)
class Silu(Unary):
    """x / (1 + exp(-x))."""

    def run(self, x: Array) -> Array:
        return silu(wide(x)).astype(x.dtype)


@dataclass(frozen=True)
class GeluNew(Unary):
    """GELU, in its approximation by tanh."""

    def run(self, x: Array) -> Array:
        y = wide(x)
        # (1 + tanh(u)) / 2 as a sigmoid, since that sum cancels for negative u.
        with np.errstate(over="ignore"):
            u = (2 / np.pi) ** 0.5 * (y + 0.044715 * y * y * y)
            return np.asarray(y / (1 + np.exp(-2 * u)), x.dtype)


@dataclass(frozen=True)
class Mul(Unary):
    """v * x."""

    v: float = 1.0

    def run(self, x: Array) -> Array:
        return (np.float32(self.v) * wide(x)).astype(x.dtype)


@dataclass(frozen=True)
class Add(Binary):
    """a + b."""

    def run(self, a: Array, b: Array) -> Array:
        total: Array = wide(a) + wide(b)
        return total.astype(a.dtype)


@dataclass(frozen=True)
class Multiply(Binary):
    """a * b."""

    def run(self, a: Array, b: Array) -> Array:
        product: Array = wide(a) * wide(b)
        return product.astype(a.dtype)


@dataclass(frozen=True)
class AddTo(Binary):
    """a += alpha * b."""

    in_place = True
    alpha: float = 1.0

    def run(self, a: Array, b: Array) -> Array:
        a[...] = wide(a) + np.float32(self.alpha) * wide(b)
        return a


@dataclass(frozen=True)
class MulTo(Binary):
    """a *= b."""

    in_place = True

    def run(self, a: Array, b: Array) -> Array:
        a[...] = wide(a) * wide(b)
        return a


@dataclass(frozen=True)
class Swiglu(Operator):
    """The SiLU of the first half of the last axis, times the second half."""

    def infer_shape(self, x: TensorType) -> TensorType:
        self.require_floats(x=x)
        width = self.require_width(x)
        self.require(width % 2 == 0, f"a last axis of even length, got {x}")
        return x.with_shape(*x.shape[:-1], width // 2)

    def run(self, x: Array) -> Array:
        gate, up = np.split(wide(x), 2, axis=-1)
        product: Array = silu(gate) * up
        return product.astype(x.dtype)

    def row_inputs(self, *inputs: TensorType) -> tuple[int, ...]:
        return (0,) if len(inputs[0].shape) > 1 else ()


def silu(x: Array) -> Array:
    with np.errstate(over="ignore"):  # An infinite denominator gives the right limit.
        result: Array = x / (1 + np.exp(-x))
    return result
