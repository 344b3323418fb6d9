"""Operators that fusion makes of several others. Each is defined by those that it replaces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from oploom.ops.base import Operator
from oploom.ops.paged import Paged
from oploom.tensor import Size, TensorType

T = TypeVar("T")


@dataclass(frozen=True)
class Fused(Operator):
    """It exists only on devices with a kernel for it; the others run what it was made of."""

    def can_run(self, *inputs: TensorType) -> bool:
        return False


@dataclass(frozen=True)
class LinearInputs(Generic[T]):
    """The inputs of a FusedLinear, by role. A role that is not used is empty."""

    x: T
    norm: Sequence[T]
    weights: Sequence[T]
    biases: Sequence[T]
    residual: Sequence[T]

    def flat(self) -> list[T]:
        return [self.x, *self.norm, *self.weights, *self.biases, *self.residual]


@dataclass(frozen=True)
class FusedLinear(Fused):
    """`parts` Linears of one input, which first passes an RMSNorm if `norm_eps` is set.

    Each part is an output, unless `gated` joins two, or the halves of one, as Silu(first) * second.
    With `residual`, a tensor is added to the only output, and may be that output.
    """

    parts: int = 1
    biased: bool = False
    norm_eps: float | None = None
    gated: bool = False
    residual: bool = False

    def roles(self, inputs: Sequence[T]) -> LinearInputs[T]:
        weights = 1 + (self.norm_eps is not None)
        biases = weights + self.parts
        rest = biases + self.parts * self.biased
        return LinearInputs(
            inputs[0], inputs[1:weights], inputs[weights:biases], inputs[biases:rest], inputs[rest:]
        )

    def row_inputs(self, *inputs: TensorType) -> tuple[int, ...]:
        roles = self.roles(range(len(inputs)))
        return (roles.x, *roles.residual) if len(inputs[0].shape) > 1 else ()


def as_fused(op: Operator, input_count: int) -> FusedLinear:
    """A Linear or a FusedLinear, as the latter."""
    return op if isinstance(op, FusedLinear) else FusedLinear(biased=input_count == 3)


@dataclass(frozen=True)
class Rotated(Fused):
    """A paged operator whose keys or queries first pass a Rope. The angles are the last input."""

    paged: Paged

    @property
    def name(self) -> str:
        return f"Rope+{self.paged.name}"

    def index_limits(self, *inputs: TensorType) -> Mapping[int, Size]:
        return self.paged.index_limits(*inputs[:-1])

    def row_inputs(self, *inputs: TensorType) -> tuple[int, ...]:
        own = self.paged.row_inputs(*inputs[:-1])
        return (*own, len(inputs) - 1) if own else ()


def unrotated(op: Operator) -> Operator:
    return op.paged if isinstance(op, Rotated) else op
