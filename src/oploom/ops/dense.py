"""Matrix products."""

import math
from dataclasses import dataclass
from typing import ClassVar

from oploom.ops.base import Operator, wide
from oploom.tensor import Array, TensorType


@dataclass(frozen=True)
class Linear(Operator):
    """x @ weight.T + bias, with `weight` as [outputs, inputs]. The bias is optional."""

    def infer_shape(
        self, x: TensorType, weight: TensorType, bias: TensorType | None = None
    ) -> TensorType:
        self.require(weight.dtype.kind not in "iu", "integer weights as a Quantized, with scales")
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
class MatMul(Operator):
    """alpha * a @ b. Leading axes are flattened, and matrix i of a meets matrix i // group of b."""

    transposes: ClassVar[bool] = False
    alpha: float = 1.0
    group: int = 1

    def infer_shape(self, a: TensorType, b: TensorType) -> TensorType:
        self.require_floats(a=a, b=b)
        self.require_fixed(a=a, b=b)
        self.require(min(len(a.shape), len(b.shape)) >= 2, f"matrices, got {a} and {b}")
        depth, columns = b.shape[:-3:-1] if self.transposes else b.shape[-2:]
        self.require(a.shape[-1] == depth, f"matrices of equal depth, got {a} and {b}")
        self.require(
            self.group > 0 and math.prod(a.shape[:-2]) == self.group * math.prod(b.shape[:-2]),
            f"group={self.group} matrices in a for each in b, got {a} and {b}",
        )
        return a.with_shape(*a.shape[:-1], columns)

    def run(self, a: Array, b: Array) -> Array:
        count = math.prod(b.shape[:-2])
        right = wide(b).reshape(count, 1, *b.shape[-2:])
        left = wide(a).reshape(count, self.group, *a.shape[-2:])
        y: Array = left @ (right.swapaxes(-1, -2) if self.transposes else right) * self.alpha
        return y.reshape(*a.shape[:-1], y.shape[-1]).astype(a.dtype, copy=False)


@dataclass(frozen=True)
class MatMulTransB(MatMul):
    """alpha * a @ b.T, matched as in MatMul."""

    transposes = True
