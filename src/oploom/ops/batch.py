"""Operators over lists, with an entry for each request. Entries may differ in shape.

Each is defined by a plain operator. A plan has a node of that for each entry, marked as one batch,
so a device that has the plain operator has these too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from oploom.errors import TensorError
from oploom.ops.attention import Attention
from oploom.ops.base import Operator
from oploom.ops.dense import MatMul, MatMulTransB
from oploom.ops.elementwise import Mul
from oploom.ops.movement import CatDirect, Concat, Split
from oploom.ops.norms import SoftMax
from oploom.tensor import TensorType

Apply: TypeAlias = Callable[..., Any]
"""Applies an operator to types, to arrays or to the values of a program."""
Describe: TypeAlias = Callable[[Any], TensorType]


@dataclass(frozen=True)
class Batch(Operator):
    def expand(self, apply: Apply, type_of: Describe, *inputs: Any) -> Any:
        """The result in terms of plain operators."""
        raise NotImplementedError

    def infer_shape(self, *inputs: Any) -> Any:
        return self.expand(lambda op, *types: op.infer_shape(*types), lambda each: each, *inputs)

    def run(self, *inputs: Any) -> Any:
        def type_of(array: Any) -> TensorType:
            return TensorType(array.shape, array.dtype)

        return self.expand(lambda op, *arrays: op.run(*arrays), type_of, *inputs)

    def require_lists(self, lists: Sequence[Any]) -> None:
        self.require(all(isinstance(each, list) for each in lists), "lists of tensors")
        lengths = [len(each) for each in lists]
        self.require(len(set(lengths)) == 1, f"lists of equal length, got lengths {lengths}")


@dataclass(frozen=True)
class PerEntry(Batch):
    """`plain` on each entry, with the same parameters. An optional last input may be None."""

    plain: ClassVar[type[Operator]]

    def expand(self, apply: Apply, type_of: Describe, *inputs: Any) -> list[Any]:
        self.require_lists(inputs)
        op, results = self.plain(**vars(self)), []
        for number, entry in enumerate(zip(*inputs, strict=True)):
            try:
                results.append(apply(op, *(entry[:-1] if entry[-1] is None else entry)))
            except TensorError as error:
                raise TensorError(f"Entry {number} of {self.name}: {error}") from None
        return results


@dataclass(frozen=True)
class MulBatch(PerEntry):
    plain = Mul
    v: float = 1.0


@dataclass(frozen=True)
class MatMulBatch(PerEntry):
    plain = MatMul
    alpha: float = 1.0


@dataclass(frozen=True)
class MatMulTransBBatch(PerEntry):
    plain = MatMulTransB
    alpha: float = 1.0


@dataclass(frozen=True)
class SoftmaxBatch(PerEntry):
    plain = SoftMax
    axis: int = -1


@dataclass(frozen=True)
class CatDirectBatch(PerEntry):
    plain = CatDirect
    in_place = True
    axis: int = -1


@dataclass(frozen=True)
class AttentionBatch(PerEntry):
    plain = Attention
    group: int = 1
    scale: float = 1.0


@dataclass(frozen=True)
class SplitBatch(Batch):
    """A list with a tensor for each index of the axis, which stays, with a length of one."""

    axis: int = -1

    def expand(self, apply: Apply, type_of: Describe, *inputs: Any) -> list[Any]:
        x = inputs[0]
        self.require(len(inputs) == 1 and not isinstance(x, list), "one tensor")
        length = type_of(x).shape[self.require_axis(type_of(x), self.axis)]
        return [apply(Split(i, i + 1, self.axis), x) for i in range(length)]


@dataclass(frozen=True)
class CatBatch(Batch):
    """The inverse of SplitBatch."""

    axis: int = -1

    def expand(self, apply: Apply, type_of: Describe, *inputs: Any) -> Any:
        self.require_lists(inputs)
        parts = inputs[0]
        self.require(len(inputs) == 1 and parts, "one list that is not empty")
        for part in parts:
            self.require(part is not None, "a tensor in every entry")
            shape = type_of(part).shape
            is_single = shape[self.require_axis(type_of(part), self.axis)] == 1
            self.require(is_single, f"a length of one on axis {self.axis}, got {type_of(part)}")
        return apply(Concat(self.axis), *parts)
