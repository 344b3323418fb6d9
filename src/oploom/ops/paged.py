"""Causal attention over a paged cache, for a ragged batch.

Row i of a batch is the token at `positions[i]` of sequence `sequences[i]`. Position p of sequence
s is kept in page `page_table[s, p // PAGE_TOKENS]`. A cache is [pages, kv heads, ...], and each
device chooses the rest: see `Device.cache_type`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from oploom.ops.base import Operator, wide
from oploom.tensor import FLOAT32, Array, Size, TensorType

PAGE_TOKENS = 64


def plain_cache_type(pages: int, kv_heads: int, head_size: int) -> TensorType:
    """The cache that the NumPy definitions use: keys, then values, in float32."""
    return TensorType((pages, kv_heads, 2, PAGE_TOKENS, head_size), FLOAT32)


@dataclass(frozen=True)
class Paged(Operator):
    """Inputs: a cache, tensors of [tokens, heads, size], positions, sequences, a page table."""

    def can_run(self, *inputs: TensorType) -> bool:
        cache, x = inputs[:2]
        return cache == plain_cache_type(cache.shape[0], cache.shape[1], x.shape[2])

    def index_limits(self, *inputs: TensorType) -> Mapping[int, Size]:
        cache, page_table, last = inputs[0], inputs[-1], len(inputs) - 1
        sequences, pages = page_table.shape
        return {last - 2: pages * PAGE_TOKENS, last - 1: sequences, last: cache.shape[0]}

    def _check(self, cache: TensorType, x: TensorType, *addresses: TensorType) -> None:
        positions, sequences, page_table = addresses
        self.require_floats(x=x)
        self.require(
            len(x.shape) == 3 and all(x.shape[1:]), f"tensors as [tokens, heads, size], got {x}"
        )
        self.require(
            len(cache.shape) > 2 and cache.shape[1], f"a cache [pages, kv heads, ...], got {cache}"
        )
        self.require_indices(1, positions=positions, sequences=sequences)
        self.require_indices(2, page_table=page_table)
        self.require(
            positions.shape == sequences.shape == x.shape[:1],
            f"a position and a sequence for each row of {x}, got {positions} and {sequences}",
        )


@dataclass(frozen=True)
class CacheWrite(Paged):
    """Store each token's keys and values."""

    in_place = True

    def infer_shape(
        self,
        cache: TensorType,
        k: TensorType,
        v: TensorType,
        positions: TensorType,
        sequences: TensorType,
        page_table: TensorType,
    ) -> TensorType:
        self._check(cache, k, positions, sequences, page_table)
        self.require(k == v, f"keys and values of one type, got {k} and {v}")
        self.require(k.shape[1] == cache.shape[1], f"{cache.shape[1]} heads for {cache}, got {k}")
        return cache

    def run(
        self,
        cache: Array,
        k: Array,
        v: Array,
        positions: Array,
        sequences: Array,
        page_table: Array,
    ) -> Array:
        pages = page_table[sequences, positions // PAGE_TOKENS]
        cache[pages, :, 0, positions % PAGE_TOKENS] = wide(k)
        cache[pages, :, 1, positions % PAGE_TOKENS] = wide(v)
        return cache


@dataclass(frozen=True)
class PagedAttention(Paged):
    """softmax(scale * q @ k.T) @ v over each token's sequence, up to and including itself.

    Consecutive query heads share a head of the cache.
    """

    scale: float = 1.0

    def infer_shape(
        self,
        cache: TensorType,
        q: TensorType,
        positions: TensorType,
        sequences: TensorType,
        page_table: TensorType,
    ) -> TensorType:
        self._check(cache, q, positions, sequences, page_table)
        self.require(self.scale > 0, f"a positive scale, got {self.scale}")
        self.require(
            q.shape[1] % cache.shape[1] == 0, f"a multiple of {cache.shape[1]} heads, got {q}"
        )
        return q

    def row_inputs(self, *inputs: TensorType) -> tuple[int, ...]:
        return (1, 2, 3)

    def run(
        self, cache: Array, q: Array, positions: Array, sequences: Array, page_table: Array
    ) -> Array:
        kv_heads, size = cache.shape[1], q.shape[2]
        out = np.empty_like(q)
        for sequence in np.unique(sequences):
            rows = np.flatnonzero(sequences == sequence)
            past = np.arange(positions[rows].max() + 1)
            pages, offsets = page_table[sequence, past // PAGE_TOKENS], past % PAGE_TOKENS
            k, v = cache[pages, :, :, offsets].transpose(2, 1, 0, 3)[:, :, None]
            queries = wide(q[rows]).transpose(1, 0, 2).reshape(kv_heads, -1, len(rows), size)
            scores = queries @ k.swapaxes(-1, -2) * np.float32(self.scale)
            scores[..., past > positions[rows, None]] = -np.inf
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            heads = weights @ v / weights.sum(axis=-1, keepdims=True)
            out[rows] = heads.reshape(-1, len(rows), size).transpose(1, 0, 2)
        return out
