"""The table of the conformance suite: for each operator, a way to draw a random use of it.

Sizes fall on both sides of the kernels' vector, tile and block lengths.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from oploom import ops
from oploom.ops.sampling import Choice
from oploom.tensor import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64, Array, DType, Tensor

T = TypeVar("T")
Use = tuple[ops.Operator, list[Any]]


@dataclass
class Draw:
    """Seeded choices. Seeds go through float32, float16 and bfloat16 in turn."""

    random: np.random.Generator
    dtype: DType

    @classmethod
    def seeded(cls, seed: int) -> "Draw":
        return cls(np.random.default_rng(seed), (FLOAT32, FLOAT16, BFLOAT16)[seed % 3])

    def choice(self, *options: T) -> T:
        return options[self.between(0, len(options) - 1)]

    def between(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high + 1))

    def small(self) -> int:
        return self.between(1, 4)

    def size(self) -> int:
        return self.choice(1, 3, 7, 16, 33, 64, 100, 197, 300)

    def factor(self) -> float:
        return float(self.choice(1, 0.25, -1.5, 0.7))

    def shape(self) -> list[int]:
        sizes = [self.size(), self.choice(2, 9, 17, 40), self.small(), self.small()]
        return [int(size) for size in self.random.permutation(sizes[: self.small()])]

    def axis(self, shape: Sequence[int]) -> int:
        return self.between(-len(shape), len(shape) - 1)

    def floats(self, *shape: int, scale: float = 1) -> Array:
        return (self.random.standard_normal(shape) * scale).astype(self.dtype)

    def ids(self, limit: int, *shape: int) -> Array:
        return self.random.integers(limit, size=shape).astype(self.choice(INT32, INT64))

    def mask(self, *shape: int) -> Array:
        """Random, or causal, with one row wholly hidden."""
        queries, keys = shape[-2:]
        causal = ~np.tri(queries, keys, self.choice(0, keys - queries), dtype=bool)
        hidden = np.array(
            np.broadcast_to(self.choice(causal, self.random.random(shape) < 0.4), shape)
        )
        hidden[..., self.between(0, queries - 1), :] = True
        return hidden.astype(self.choice(np.dtype(bool), self.dtype), order="C")

    def reserved(self, array: Array, axis: int, extra: int) -> Tensor:
        return Tensor.copy(array).reserve(array.shape[axis] + extra, axis)

    def cached(self, array: Array) -> Array | Tensor:
        """Sometimes with room to spare, as a KV cache has."""
        return self.reserved(array, -2, 5) if self.choice(True, False) else array


def _resized(shape: Sequence[int], axis: int, size: int) -> list[int]:
    resized = list(shape)
    resized[axis] = size
    return resized


def _unary(make: Callable[[Draw], ops.Operator], scale: float = 4) -> Callable[[Draw], Use]:
    return lambda d: (make(d), [d.floats(*d.shape(), scale=scale)])


def _binary(make: Callable[[Draw], ops.Operator]) -> Callable[[Draw], Use]:
    def use(d: Draw) -> Use:
        shape = d.shape()
        return make(d), [
            d.choice(d.floats(*shape), d.reserved(d.floats(*shape), -1, 2)),
            d.floats(*shape),
        ]

    return use


def _attention(d: Draw, group: int | None = None) -> Use:
    group, batch = group or d.small(), d.between(1, 2)
    kv_heads, queries, keys = (
        batch * d.between(1, 2),
        d.choice(1, 1, 5, 70),
        d.choice(1, 37, 300, 530),
    )
    size, value_size = d.choice((64, 64), (21, 70))
    q = d.floats(kv_heads * group, queries, size)
    k, v = (d.cached(d.floats(kv_heads, keys, each)) for each in (size, value_size))
    mask = d.choice(None, d.mask(queries, keys), d.mask(batch, queries, keys))
    return ops.Attention(group, d.factor() / 4), [q, k, v, mask]


def _product(d: Draw, kind: type[ops.MatMul], group: int | None = None) -> Use:
    group, count = group or d.between(1, 2), d.between(1, 3)
    rows, depth, columns = d.choice(1, 2, d.size()), d.size(), d.size()
    b = d.floats(count, *((columns, depth) if kind.transposes else (depth, columns)))
    a = d.floats(*d.choice([count * group], [count, group]), rows, depth, scale=depth**-0.5)
    return kind(d.factor(), group), [a, d.cached(b)]


def _linear(d: Draw) -> Use:
    width, outputs = d.choice(7, 100, 300), d.size()
    weight: Any = d.floats(outputs, width, scale=width**-0.5)
    if kind := d.choice(None, None, "int8", "int4"):
        weight = ops.Quantized.from_floats(weight, kind, d.choice(None, 32))
    x = d.floats(*d.choice([], [d.size()], [2, 5]), width)
    return ops.Linear(), [x, weight, *d.choice([], [d.floats(outputs)])]


def _layer_norm(d: Draw) -> Use:
    axis = d.axis(shape := d.shape())
    x = d.floats(*shape, scale=3) + d.dtype.type(5)
    return ops.LayerNorm(axis, d.choice(1e-5, 0.1)), [
        x,
        d.floats(shape[axis]),
        d.floats(shape[axis]),
    ]


def _rms_norm(d: Draw) -> Use:
    shape = d.shape()
    return ops.RMSNorm(d.choice(1e-5, 0.1)), [d.floats(*shape, scale=300), d.floats(shape[-1])]


def _softmax(d: Draw, kind: type[ops.SoftMax] = ops.SoftMax) -> Use:
    return kind(d.axis(shape := d.shape())), [d.floats(*shape, scale=d.choice(1, 50))]


def _top_k(d: Draw) -> Use:
    x = np.round(d.floats(*d.shape(), scale=d.choice(2, 100)))  # Rounding makes ties.
    return ops.TopK(d.choice(1, d.between(1, x.shape[-1]))), [x]


def _sample(d: Draw) -> Use:
    """Spans, ids and rows may all lie out of range."""
    size, rows = d.size(), d.small()
    ids = d.random.integers(-1, size + 1, 2 * size + 8).astype(INT32)
    biases = np.stack([ids[:4], d.floats(4, scale=3).astype(FLOAT32).view(INT32)], axis=1)
    mask = d.random.integers(1 << 32, size=-(-size // 32), dtype=np.uint32).view(INT32)
    words = np.concatenate([biases.reshape(-1), ids, mask])
    masks = len(words) - len(mask)

    def choice() -> list[float]:
        cuts = d.choice(0, 0, 1, 5, 500), d.choice(1, 1, 0, 0.31, 0.93), d.choice(0, 0, 0.11, 1)
        penalties = d.choice((1, 0, 0), (1.3, 0, 0), (0.8, 0.55, -0.27))
        key, end = d.random.integers(1 << 32, size=2), d.between(8, masks)
        spans = -3, d.between(0, 8), 8, end, d.between(8, end), end, masks, d.choice(0, 10**12)
        row = d.choice(0, 0, rows - 1, rows - 1, d.between(-1, rows))
        return [d.choice(0, 0.3, 1, 1, 4), *cuts, *penalties, row, *key, *spans]

    choices = np.array([choice() for _ in range(20)], np.float64).reshape(-1, Choice.WIDTH)
    return ops.Sample(), [d.floats(rows, size, scale=2), choices, words]


def _split(d: Draw) -> Use:
    axis = d.axis(shape := d.shape())
    start, end = d.between(-2, shape[axis] // 2), d.between(shape[axis] // 2, shape[axis] + 2)
    return ops.Split(start, end, axis), [d.floats(*shape)]


def _cat_direct(d: Draw, axis: int | None = None) -> Use:
    shape = d.shape()
    axis = d.axis(shape) if axis is None else axis
    a = d.floats(*_resized(shape, axis, d.choice(0, 1, 6)))
    return ops.CatDirect(axis), [
        d.reserved(a, axis, shape[axis] + d.choice(0, 3)),
        d.floats(*shape),
    ]


def _copy_cache(d: Draw) -> Use:
    count, length, size = d.small(), d.size(), d.choice(5, 64)
    op = ops.CopyKVCache(d.between(0, 2), d.between(0, 1), count, d.between(0, 9))
    return op, [d.cached(d.floats(count + 2, length + 9, size)), d.floats(count + 1, length, size)]


def _permute(d: Draw) -> Use:
    shape = d.shape()
    axes = [int(axis) - d.choice(0, len(shape)) for axis in d.random.permutation(len(shape))]
    return ops.PermuteSelf(axes), [d.choice(d.floats(*shape), d.reserved(d.floats(*shape), -1, 2))]


def _scores(d: Draw) -> Array:
    return d.floats(d.between(1, 2), d.small(), d.choice(1, 5, 40), d.size())


def _attention_mask(d: Draw) -> Use:
    x = _scores(d)
    return ops.AttentionMask(d.choice(-10000, -3)), [x, d.mask(x.shape[0], *x.shape[2:])]


def _alibi(d: Draw) -> Use:
    x = _scores(d)
    return ops.AlibiMask(d.choice(-10000, -3)), [x, ops.alibi_slopes(x.shape[1])]


def _rotation(kind: Any, *rotary_dims: int | None) -> Callable[[Draw], Use]:
    def use(d: Draw) -> Use:
        first, second, op = d.choice(1, 3, 20), d.small(), kind(d.choice(*rotary_dims))
        ids = d.ids(50, first, second) if kind.batch_first else d.ids(50, 2 * second, first)
        return op, [d.floats(first, second, d.small(), 72), ids, *ops.rotary_tables(50, 72)]

    return use


def _logn(d: Draw) -> Use:
    q = d.floats(d.small(), d.small(), d.small(), d.size())
    return ops.ApplyLognAttn(), [q, ops.logn_table(50, 4), d.ids(50, *q.shape[:2])]


def _split_batch(d: Draw) -> Use:
    axis = d.axis(shape := d.shape())
    return ops.SplitBatch(axis), [d.floats(*_resized(shape, axis, d.between(1, 9)))]


def _cat_batch(d: Draw) -> Use:
    axis = d.axis(shape := d.shape())
    return ops.CatBatch(axis), [
        [d.floats(*_resized(shape, axis, 1)) for _ in range(d.between(1, 9))]
    ]


def _batch(
    make: Callable[[Draw], ops.Operator], entry: Callable[[Draw], Use]
) -> Callable[[Draw], Use]:
    def use(d: Draw) -> Use:
        entries = [entry(d)[1] for _ in range(d.small())]
        return make(d), [list(column) for column in zip(*entries, strict=True)]

    return use


def _gather(kind: type[ops.GatherRows]) -> Callable[[Draw], Use]:
    return lambda d: (kind(), [d.floats(9, d.choice(5, 70)), d.ids(9, d.size())])


def _rope(d: Draw) -> Use:
    tokens, pairs = d.size(), d.choice(9, 21)
    return ops.Rope(), [d.floats(tokens, 2, 42), d.floats(tokens, 2, pairs)]


def _concat(d: Draw) -> Use:
    axis = d.axis(shape := d.shape())
    return ops.Concat(axis), [d.floats(*_resized(shape, axis, d.between(0, 5))) for _ in range(3)]


CASES: dict[str, Callable[[Draw], Use]] = {
    "Add": _binary(lambda d: ops.Add()),
    "AddTo": _binary(lambda d: ops.AddTo(d.factor())),
    "AlibiMask": _alibi,
    "ApplyLognAttn": _logn,
    "Attention": _attention,
    "AttentionBatch": _batch(lambda d: ops.AttentionBatch(2, 0.2), lambda d: _attention(d, 2)),
    "AttentionMask": _attention_mask,
    "CatBatch": _cat_batch,
    "CatDirect": _cat_direct,
    "CatDirectBatch": _batch(lambda d: ops.CatDirectBatch(-1), lambda d: _cat_direct(d, -1)),
    "Concat": _concat,
    "Copy": lambda d: (ops.Copy(), [d.reserved(d.floats(*d.shape()), -1, 3)]),
    "CopyKVCache": _copy_cache,
    "Embedding": _gather(ops.Embedding),
    "GatherRows": _gather(ops.GatherRows),
    "GeluNew": _unary(lambda d: ops.GeluNew()),
    "LayerNorm": _layer_norm,
    "Linear": _linear,
    "LlamaRotatePosition2D": _rotation(ops.LlamaRotatePosition2D, None, 20),
    "LogSoftMax": lambda d: _softmax(d, ops.LogSoftMax),
    "MatMul": lambda d: _product(d, ops.MatMul),
    "MatMulBatch": _batch(
        lambda d: ops.MatMulBatch(d.factor()), lambda d: _product(d, ops.MatMul, 1)
    ),
    "MatMulTransB": lambda d: _product(d, ops.MatMulTransB),
    "MatMulTransBBatch": _batch(
        lambda d: ops.MatMulTransBBatch(d.factor()), lambda d: _product(d, ops.MatMulTransB, 1)
    ),
    "Mul": _unary(lambda d: ops.Mul(d.factor())),
    "MulBatch": _batch(lambda d: ops.MulBatch(d.factor()), _unary(lambda d: ops.Mul())),
    "MulTo": _binary(lambda d: ops.MulTo()),
    "Multiply": _binary(lambda d: ops.Multiply()),
    "NearlyRotatePosition2D": _rotation(ops.NearlyRotatePosition2D, 64, 38),
    "PermuteSelf": _permute,
    "RMSNorm": _rms_norm,
    "Rope": _rope,
    "RotaryAngles": lambda d: (ops.RotaryAngles(1.1), [d.ids(9000, d.size()), abs(d.floats(21))]),
    "RotatePosition2D": _rotation(ops.RotatePosition2D, None, 20),
    "Sample": _sample,
    "Silu": _unary(lambda d: ops.Silu(), scale=40),
    "SoftMax": _softmax,
    "SoftmaxBatch": _batch(lambda d: ops.SoftmaxBatch(d.choice(0, -1)), _softmax),
    "Split": _split,
    "SplitBatch": _split_batch,
    "Swiglu": lambda d: (
        ops.Swiglu(),
        [d.floats(*d.shape()[1:], 2 * d.choice(1, 16, 37), scale=3)],
    ),
    "TopK": _top_k,
}
