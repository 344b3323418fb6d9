"""What an operator is, and the checks that operators share."""

from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, ClassVar, get_args

from oploom.errors import TensorError
from oploom.tensor import FLOAT32, FLOATS, INTEGERS, Array, Size, TensorType

_built_in_names: set[str] = set()


class Operator:
    """A computation with its parameters. `run` defines it, and every device is tested against that.

    Subclasses are frozen dataclasses of their parameters. They name their tensors as the arguments
    of `infer_shape` and `run`.
    """

    in_place: ClassVar[bool] = False
    """Whether it changes its first input, which is then also its output."""
    output_count: ClassVar[int] = 1
    sees_capacity: ClassVar[bool] = False
    """Whether `infer_shape` is told of reserved room."""
    index_row_step: ClassVar[int] = 1
    """It reads only every so many rows of its indices."""

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("oploom.ops."):
            _built_in_names.add(cls.__name__)

    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            kinds = get_args(field.type) if isinstance(field.type, UnionType) else (field.type,)
            value = getattr(self, field.name)
            if kinds[0] in (int, float) and not (value is None and NoneType in kinds):
                is_valid = isinstance(value, Integral if kinds[0] is int else Real)
                self.require(is_valid, f"{field.name} as {kinds[0].__name__}, got {value!r}")
                try:
                    object.__setattr__(self, field.name, kinds[0](value))
                except OverflowError:
                    self.require(False, f"{field.name} within the range of a float")

    @property
    def name(self) -> str:
        return self.key()

    @classmethod
    def key(cls) -> str:
        """Its name in a device's table. A namesake of a built-in operator also has its module's."""
        is_namesake = cls.__name__ in _built_in_names and not cls.__module__.startswith("oploom.")
        return f"{cls.__module__}.{cls.__name__}" if is_namesake else cls.__name__

    def can_run(self, *inputs: Any) -> bool:
        """Whether `run` takes tensors of these types."""
        return True

    def infer_shape(self, *inputs: Any, **named: Any) -> Any:
        """Check the TensorTypes of the inputs. Give that of the output, or a tuple of several."""
        return inputs[0]

    def run(self, *inputs: Any, **named: Any) -> Any:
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

    def require_axes(self, count: int, **tensors: TensorType) -> None:
        """Exactly so many axes, all of fixed length."""
        for name, tensor in tensors.items():
            self.require(len(tensor.shape) == count, f"{name} with {count} axes, got {tensor}")
        self.require_fixed(**tensors)

    def require_fixed(self, **tensors: TensorType) -> None:
        for name, tensor in tensors.items():
            self.require(tensor.dim is None, f"{name} of a fixed shape, got {tensor}")

    def require_axis(self, x: TensorType, axis: int) -> int:
        """The axis counted from the front. Its length must be fixed."""
        self.require(-len(x.shape) <= axis < len(x.shape), f"an axis of {x}, got {axis}")
        self.require(x.dim is None or axis % len(x.shape), f"an axis of fixed length in {x}")
        return axis % len(x.shape)

    def require_width(self, x: TensorType) -> int:
        """The length of the last axis, which must be fixed and not empty."""
        self.require(
            x.fixed_shape and x.shape[-1], f"a last axis of fixed length, 1 or more, got {x}"
        )
        return x.fixed_shape[-1]


def wide(x: Array) -> Array:
    """Sums use float32, whatever is stored."""
    return x.astype(FLOAT32, copy=False)
