"""Weights that a file holds in another form than a graph reads. A plan converts them, once."""

from dataclasses import dataclass
from typing import TypeAlias

from oploom.tensor.dtypes import FLOAT32, DType
from oploom.tensor.tensor import Tensor
from oploom.tensor.types import TensorType


@dataclass(frozen=True, eq=False)
class PairedRows:
    """A tensor whose `heads` runs of rows are each stored with their two halves interleaved."""

    stored: Tensor
    heads: int

    @property
    def type(self) -> TensorType:
        return self.stored.type

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def dtype(self) -> DType:
        return self.stored.dtype


@dataclass(frozen=True, eq=False)
class Encoded:
    """A float32 matrix [rows, width], held as uint8 [rows, bytes] in one of BLOCK_SIZES' types.

    A rotated one has `channels`, a float32 factor for each column. Matrices that read the same
    input run as one product if they have the same encoding and share that tensor's memory.
    """

    data: Tensor | PairedRows
    encoding: str
    width: int
    channels: Tensor | None = None

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape[0], self.width

    @property
    def dtype(self) -> DType:
        return FLOAT32


Weight: TypeAlias = Tensor | PairedRows | Encoded
