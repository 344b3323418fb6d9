"""From what callers pass to tensors, and to the values of a program."""

from typing import Any

import numpy as np

from oploom.errors import TensorError
from oploom.graph import Node, Value
from oploom.graph.flatten import Argument
from oploom.ops import Dequantize, Operator, Quantized
from oploom.ops.encoded import DecodeBlocks, UnpairRows
from oploom.tensor import FLOAT32, Dim, Encoded, PairedRows, Tensor, TensorType, as_array, as_dtype


def collect(data: Any, tensors: list[Tensor]) -> Any:
    """Add the tensors in one argument to a list. Give all that a program depends on of them."""
    if type(data) is np.ndarray and data.flags.c_contiguous:
        tensors.append(Tensor(data))
        return data.shape, data.dtype
    if data is None:
        return None
    if isinstance(data, Quantized | Encoded | PairedRows):
        op, parts = _conversion(data)
        return op, collect(parts, tensors)
    if isinstance(data, list | tuple) and all(
        x is None or (hasattr(x, "shape") and not isinstance(x, np.generic)) for x in data
    ):
        return list, *(collect(each, tensors) for each in data)
    tensors.append(tensor := _as_tensor(data))
    described = tensor.type
    if described.capacity or tensor.device or tensor.pinned:
        return described, tensor.device, tensor.pinned
    return described.shape, described.dtype


def with_dim(name: str, key: Any, dim: Dim, lengths: dict[Dim, int]) -> tuple[Any, ...]:
    """The key of a tensor whose leading axis varies. Its length goes into `lengths`."""
    if key and type(held := key[0]) is TensorType and not held.capacity:  # On a device, or pinned.
        shape, _ = with_dim(name, (held.shape, held.dtype), dim, lengths)
        return held.with_shape(*shape), *key[1:]
    if not key or type(shape := key[0]) is not tuple or not shape:
        raise TensorError(f"{name!r} has the Dim {dim}, so it must be a plain tensor with an axis.")
    if shape[0] > dim.limit:
        raise TensorError(f"{name!r} has shape {shape}, but {dim} is at most {dim.limit}.")
    if lengths.setdefault(dim, shape[0]) != shape[0]:
        raise TensorError(f"{name!r} has shape {shape}, but {dim} is {lengths[dim]} elsewhere.")
    return (dim, *shape[1:]), key[1]


def declare(name: str, key: Any, values: list[Value], nodes: list[Node]) -> Argument:
    """The argument that a key stands for. It adds a value for each tensor that `collect` added."""
    if key is None:
        return None
    first, *rest = key
    if first is list:
        return [declare(f"{name}[{i}]", each, values, nodes) for i, each in enumerate(rest)]
    if isinstance(first, Operator):
        parts: Any = declare(name, rest[0], values, nodes)
        nodes.append(node := Node.infer(name, first, parts))
        node.outputs[0].decoded_by = node if isinstance(first, DecodeBlocks) else None
        return node.outputs[0]
    if isinstance(first, TensorType):
        values.append(Value(name, first, home=rest[0], is_pinned=rest[1]))
    else:
        values.append(Value(name, TensorType(first, as_dtype(rest[0]))))
    return values[-1]


def _conversion(data: Quantized | Encoded | PairedRows) -> tuple[Operator, list[Any]]:
    """The operator that gives the tensor which `data` stands for, and its inputs."""
    if isinstance(data, Quantized):
        return Dequantize(data.width, data.group), [_as_tensor(data.codes), _as_tensor(data.scales)]
    if isinstance(data, PairedRows):
        return UnpairRows(data.heads), [data.stored]
    channels = [] if data.channels is None else [data.channels]
    return DecodeBlocks(data.encoding, data.width), [data.data, *channels]


def _as_tensor(data: Any) -> Tensor:
    if isinstance(data, Tensor):
        return data
    array = as_array(data)
    if isinstance(data, list | tuple | float) and array.dtype.kind == "f":
        array = array.astype(FLOAT32)
    if not array.flags.c_contiguous:
        # A change in place would not reach the caller's array, so it will be refused.
        array = array.copy(order="C")
        array.flags.writeable = False
    return Tensor(array)
