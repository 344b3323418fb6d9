"""What an operator is, and the checks that operators share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from oploom.errors import TensorError
from oploom.tensor import FLOAT32, FLOATS, INTEGERS, Array, Size, TensorType


@dataclass(frozen=True)
class Operator:
    """A computation with its parameters. `run` defines it, and every device is tested against that.

    Subclasses name their tensors as the arguments of `infer_shape` and `run`.
    """

    in_place: ClassVar[bool] = False
    """Whether it changes its first input, which is then also its output."""
    output_count: ClassVar[int] = 1

    @property
    def name(self) -> str:
        """The key of this operator in a device's table."""
        return type(self).__name__

    def can_run(self, *inputs: Any) -> bool:
        """Whether `run` takes tensors of these types."""
        return True

    def infer_shape(self, *inputs: Any, **named: Any) -> TensorType | tuple[TensorType, ...]:
        """Check the types of the inputs, and give those of the outputs."""
        first: TensorType = inputs[0]
        return first

    def run(self, *inputs: Any, **named: Any) -> Array | tuple[Array, ...]:
        """Compute with NumPy."""
        raise NotImplementedError(f"{self.name} has no NumPy definition.")

    def index_limits(self, *inputs: TensorType) -> Mapping[int, Size]:
        """For each input that holds indices, by position, the number that they must stay below."""
        return {}

    def row_inputs(self, *inputs: TensorType) -> tuple[int, ...]:
        """The inputs of which row i of the output needs only row i, if it works row by row."""
        return ()

    def require(self, holds: object, expectation: str) -> None:
        if not holds:
            raise TensorError(f"{self.name} needs {expectation}.")

    def require_floats(self, **tensors: TensorType) -> None:
        for name, tensor in tensors.items():
            self.require(
                tensor.dtype in FLOATS, f"{name} in float32, float16 or bfloat16, got {tensor}"
            )

    def require_indices(self, axes: int, **tensors: TensorType) -> None:
        for name, tensor in tensors.items():
            self.require(
                tensor.dtype in INTEGERS and len(tensor.shape) == axes,
                f"{name} as {axes}-D int32 or int64, got {tensor}",
            )

    def require_width(self, x: TensorType) -> int:
        """The length of the last axis, which must be fixed and not empty."""
        self.require(x.fixed_shape and x.shape[-1], f"a last axis of fixed length, got {x}")
        return x.fixed_shape[-1]


def wide(x: Array) -> Array:
    """Sums use float32, whatever is stored."""
    return x.astype(FLOAT32, copy=False)
