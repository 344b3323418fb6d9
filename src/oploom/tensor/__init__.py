"""Tensors and their types: the layer beneath everything else."""

from oploom.tensor.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT32,
    INT64,
    INTEGERS,
    UINT8,
    Array,
    DType,
    as_dtype,
)
from oploom.tensor.lists import TensorList
from oploom.tensor.memory import Allocator, named_device
from oploom.tensor.stored import Encoded, PairedRows, Weight
from oploom.tensor.tensor import Layout, Tensor, address_of, as_array
from oploom.tensor.types import Dim, Shape, Size, TensorType, as_types

__all__ = [
    "BFLOAT16",
    "FLOAT16",
    "FLOAT32",
    "FLOATS",
    "INT32",
    "INT64",
    "INTEGERS",
    "UINT8",
    "Allocator",
    "Array",
    "DType",
    "Dim",
    "Encoded",
    "Layout",
    "PairedRows",
    "Shape",
    "Size",
    "Tensor",
    "TensorList",
    "TensorType",
    "Weight",
    "address_of",
    "as_array",
    "as_dtype",
    "as_types",
    "named_device",
]
