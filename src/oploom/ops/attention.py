"""Attention over plain tensors, and the steps of its unfused form. In a mask, nonzero is hidden."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from oploom.ops.base import Operator, wide
from oploom.tensor import Array, Size, TensorType


@dataclass(frozen=True)
class Attention(Operator):
    """softmax(scale * q @ k.T) @ v for q [H, S, D], k [H / group, T, D], v [H / group, T, Dv].

    The mask is optional: [S, T], or [B, S, T] for B equal runs of heads. A hidden key has no weight
    at all, and a query that sees none gives zeros.
    """

    group: int = 1
    scale: float = 1.0

    def infer_shape(
        self, q: TensorType, k: TensorType, v: TensorType, mask: TensorType | None = None
    ) -> TensorType:
        self.require_floats(q=q, k=k, v=v)
        self.require_axes(3, q=q, k=k, v=v)
        heads, queries, size = q.shape
        self.require(
            self.group > 0 and heads == self.group * k.shape[0] and size == k.shape[2],
            f"group={self.group} heads of q for each of k, all of one size, got {q} and {k}",
        )
        self.require(v.shape[:2] == k.shape[:2], f"a value for each key, got {v} and {k}")
        if mask is not None:
            _require_mask(self, mask)
            runs = mask.shape[0] if len(mask.shape) == 3 else 1
            self.require(
                mask.shape[-2:] == (queries, k.shape[1])
                and len(mask.shape) <= 3
                and runs
                and heads % runs == 0,
                f"a mask of [{queries}, {k.shape[1]}], or of a number of those that divides "
                f"{heads} heads, got {mask}",
            )
        return q.with_shape(heads, queries, v.shape[2])

    def run(self, q: Array, k: Array, v: Array, mask: Array | None = None) -> Array:
        keys, values = (np.repeat(wide(x), self.group, axis=0) for x in (k, v))
        scores = wide(q) @ keys.swapaxes(1, 2) * np.float32(self.scale)
        hidden = np.zeros(scores.shape, bool)
        if mask is not None:
            hidden |= mask != 0 if mask.ndim == 2 else np.repeat(mask != 0, len(q) // len(mask), 0)
        scores[hidden] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(np.float32).min))
        with np.errstate(invalid="ignore"):
            out: Array = weights @ values
            # Zero times a hidden NaN or infinity is not zero.
            for head, query in np.argwhere(~np.isfinite(out).all(-1)):
                seen = ~hidden[head, query]
                out[head, query] = weights[head, query, seen] @ values[head, seen]
        # The best key that is seen has a weight of one, so only an empty total is below that.
        out /= np.maximum(weights.sum(-1, keepdims=True), 1)
        return out.astype(q.dtype, copy=False)


@dataclass(frozen=True)
class AttentionMask(Operator):
    """In every head of x [B, H, S, T], replace the scores that mask [B, S, T] hides by `value`."""

    in_place = True
    value: float = -10000.0

    def infer_shape(self, x: TensorType, mask: TensorType) -> TensorType:
        self.require_floats(x=x)
        self.require_axes(4, x=x)
        _require_mask(self, mask)
        wanted = (x.shape[0], *x.shape[2:])
        self.require(mask.shape == wanted, f"a mask of {list(wanted)} for {x}, got {mask}")
        return x

    def run(self, x: Array, mask: Array) -> Array:
        x[...] = np.where(mask[:, None] != 0, np.float32(self.value), wide(x))
        return x


@dataclass(frozen=True)
class AlibiMask(Operator):
    """In x [B, H, S, T], add slopes[h] * j for key j, or set `value` if it is after the query.

    The queries are the last S of the T tokens.
    """

    in_place = True
    value: float = -10000.0

    def infer_shape(self, x: TensorType, slopes: TensorType) -> TensorType:
        self.require_floats(x=x, slopes=slopes)
        self.require_axes(4, x=x)
        self.require(slopes.shape == x.shape[1:2], f"a slope for each head of {x}, got {slopes}")
        return x

    def run(self, x: Array, slopes: Array) -> Array:
        queries, keys = x.shape[2:]
        biased = wide(x) + wide(slopes)[:, None, None] * np.arange(keys, dtype=np.float32)
        is_seen = np.tri(queries, keys, keys - queries, dtype=bool)
        x[...] = np.where(is_seen, biased, np.float32(self.value))
        return x


@dataclass(frozen=True)
class ApplyLognAttn(Operator):
    """q[b, s] *= table[ids[b, s]], for q [B, S, H, D]."""

    in_place = True

    def infer_shape(self, q: TensorType, table: TensorType, ids: TensorType) -> TensorType:
        self.require_floats(q=q, table=table)
        self.require_axes(4, q=q)
        self.require_axes(1, table=table)
        self.require_indices(2, ids=ids)
        self.require(ids.shape == q.shape[:2], f"an id for each token of {q}, got {ids}")
        return q

    def run(self, q: Array, table: Array, ids: Array) -> Array:
        q[...] = wide(q) * wide(table)[ids][..., None, None]
        return q

    def index_limits(self, *inputs: TensorType) -> Mapping[int, Size]:
        return {2: inputs[1].shape[0]}


def _require_mask(op: Operator, mask: TensorType) -> None:
    op.require_fixed(mask=mask)
    op.require(mask.dtype.kind != "S", f"a mask of numbers or booleans, got {mask}")
