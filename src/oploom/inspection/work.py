"""Counts the operations and the bytes that a node needs in one call.

Only products count as operations. Each operand counts once, and only the part that the node uses.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from oploom import ops
from oploom.devices.cpu.kernels.groups import Groups
from oploom.devices.cpu.kernels.matmul import PackedMatmul
from oploom.devices.cpu.kernels.tiles import Bytes
from oploom.graph import Node, Value
from oploom.inspection.findings import Work
from oploom.ops.fused import FusedLinear, unrotated
from oploom.ops.movement import Overwrite
from oploom.ops.paged import Paged
from oploom.runtime.guards import CheckIndices
from oploom.runtime.transfers import Transfer
from oploom.tensor import Array, Tensor, TensorType


def cache_bytes_per_token(cache: TensorType) -> int:
    return math.prod(cache.shape[1:]) * cache.dtype.itemsize // ops.PAGE_TOKENS


class WorkCounter:
    """`given` has the tensor for each input of the program."""

    def __init__(self, given: Mapping[Value, Tensor], nodes: Iterable[Node]) -> None:
        self._gathers = {n.outputs[0].storage: n for n in nodes if type(n.op) is ops.GatherRows}
        self._given = given
        self.lengths = {v.type.dim: tensor.shape[0] for v, tensor in given.items() if v.type.dim}

    def count(self, node: Node, kernels: list[Node]) -> Work | None:
        op, written = unrotated(node.op), self._bytes(*node.outputs)
        if node.outputs and not written:
            return Work()
        if isinstance(op, Paged):
            return self._paged(node)
        if isinstance(op, ops.Attention):
            return self._attention(node)
        if isinstance(op, ops.Linear | FusedLinear):
            return self._linear(node, kernels)
        if isinstance(op, ops.MatMul):
            products = self._elements(node.outputs[0]) * node.inputs[0].type.shape[-1]
            return Work(2 * products, self._bytes(*node.operands))
        if isinstance(op, ops.GatherRows | ops.Split):
            picked = self._elements(node.outputs[0]) * node.inputs[0].type.dtype.itemsize
            return Work(bytes=picked + self._bytes(*node.inputs[1:]) + written)
        if isinstance(op, ops.CatDirect | Overwrite):
            return Work(bytes=2 * self._bytes(node.inputs[1]))
        if isinstance(op, ops.CopyKVCache):
            source = node.inputs[1].type
            return Work(bytes=2 * op.count * math.prod(source.shape[1:]) * source.dtype.itemsize)
        if isinstance(op, Transfer):
            return Work(bytes=2 * written)
        if isinstance(op, CheckIndices):
            return Work()  # Its time is all overhead, so a speed would say nothing.
        # A table that indices point into is read only here and there.
        is_looked_up = bool(op.index_limits(*node.input_types))
        read = [value for value in node.inputs if not (is_looked_up and value.is_constant)]
        return Work(bytes=self._bytes(*read) + written)

    def _linear(self, node: Node, kernels: list[Node]) -> Work:
        x, op = node.inputs[0], node.op
        weights = op.roles(node.inputs).weights if isinstance(op, FusedLinear) else node.inputs[1:2]
        products = self._elements(x) * sum(weight.type.shape[0] for weight in weights)
        # The kernels' own inputs, since they read the weights as packed.
        made = {value.storage for kernel in kernels for value in kernel.outputs}
        made -= {value.storage for value in node.inputs}
        read = {v.storage: v for kernel in kernels for v in kernel.inputs if v.storage not in made}
        is_int8 = any(
            isinstance(k.op, PackedMatmul) and isinstance(k.op.strip.depth.products, Bytes | Groups)
            for k in kernels
        )
        return Work(2 * products, self._bytes(*read.values(), *node.outputs), is_int8)

    def _paged(self, node: Node) -> Work | None:
        cache, x, *rest = node.inputs
        token_bytes = cache_bytes_per_token(cache.type)
        if isinstance(unrotated(node.op), ops.CacheWrite):
            return Work(bytes=self._bytes(x, rest[0]) + self._shape(x)[0] * token_bytes)
        positions, sequences = self._values(rest[0]), self._values(rest[1])
        if positions is None or sequences is None:
            return None
        positions, sequences = positions.ravel(), sequences.ravel()
        seen = positions.astype(np.int64) + 1
        cached = sum(int(seen[sequences == each].max()) for each in np.unique(sequences))
        # Each key that a query sees takes one product for its score, and one for its value.
        products = 2 * int(seen.sum()) * math.prod(x.type.shape[1:])
        return Work(2 * products, cached * token_bytes + self._bytes(x, *node.outputs))

    def _attention(self, node: Node) -> Work | None:
        q, k, v, *masks = node.inputs
        heads, queries, size = q.type.shape
        pairs = heads * queries * k.type.shape[1]
        if masks and pairs:
            if (mask := self._values(masks[0])) is None:
                return None
            pairs = pairs // mask.size * int(np.count_nonzero(mask == 0))
        return Work(2 * pairs * (size + v.type.shape[2]), self._bytes(*node.operands))

    def _values(self, value: Value) -> Array | None:
        """What an input, a constant or rows of one hold. Intermediates are gone after a call."""
        if gather := self._gathers.get(value.storage):
            source, rows = map(self._values, gather.inputs)
            return None if source is None or rows is None else source[rows]
        tensor = self._given.get(value.storage, value.storage.data)
        return None if tensor is None else tensor.copied_to(None).numpy()

    def _shape(self, value: Value) -> tuple[int, ...]:
        dim = value.type.dim
        return (self.lengths[dim], *value.type.fixed_shape) if dim else value.type.shape

    def _elements(self, value: Value) -> int:
        return math.prod(self._shape(value))

    def _bytes(self, *values: Value) -> int:
        return sum(self._elements(value) * value.type.dtype.itemsize for value in values)
