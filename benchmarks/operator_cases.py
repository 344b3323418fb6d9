"""Each operator at the sizes of a 1B model, beside the PyTorch code that does the same."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from oploom import Tensor, ops

WIDTH, MLP, VOCABULARY = 2048, 5632, 32000
HEADS, KV_HEADS, HEAD = 32, 8, 64
GROUP = HEADS // KV_HEADS
REQUESTS = 8

SIZES = {"decode": (1, 1024), "prefill": (256, 256)}
"""New tokens, and keys."""

_random = np.random.default_rng(0)


@dataclass
class Case:
    """`peer` gets a torch copy of each input and constant. `rewind` undoes a change of shape."""

    op: ops.Operator
    inputs: list[Any]
    peer: Callable[..., Any]
    constants: dict[str, Any] = field(default_factory=dict)
    rewind: Callable[[list[Any]], list[Any]] = lambda inputs: inputs


def floats(*shape: int) -> Any:
    return _random.standard_normal(shape, np.float32)


def cases(tokens: int, keys: int) -> Iterator[Case]:
    yield from _rows(tokens)
    yield from _attention(tokens, keys)
    yield from _positions(tokens)
    yield from _moves(tokens, keys)
    yield from _batches(tokens, keys)


def _rows(tokens: int) -> Iterator[Case]:
    x, wide, gain = floats(tokens, WIDTH), floats(tokens, MLP), floats(WIDTH)
    yield Case(ops.Linear(), [x], functional.linear, {"weight": floats(MLP, WIDTH)})
    yield Case(ops.RMSNorm(), [x, gain], lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5))
    yield Case(
        ops.LayerNorm(), [x, gain, gain], lambda x, g, b: functional.layer_norm(x, g.shape, g, b)
    )
    yield Case(ops.GeluNew(), [wide], lambda x: functional.gelu(x, approximate="tanh"))
    yield Case(ops.Silu(), [wide], functional.silu)
    yield Case(
        ops.Swiglu(),
        [floats(tokens, 2 * MLP)],
        lambda x: functional.silu(x[:, :MLP]).mul_(x[:, MLP:]),
    )
    yield Case(ops.Mul(0.5), [x], lambda x: x * 0.5)
    yield Case(ops.AddTo(), [x.copy(), x], torch.Tensor.add_)
    yield Case(ops.MulTo(), [wide.copy(), np.sign(wide)], torch.Tensor.mul_)
    yield Case(ops.TopK(40), [floats(tokens, VOCABULARY)], lambda x: x.topk(40))


def _causal(tokens: int, keys: int) -> Any:
    return ~np.tri(tokens, keys, keys - tokens, dtype=bool)


def _attend(q: Any, k: Any, v: Any, hidden: Any) -> Any:
    # Its fastest forms: a flag for a square mask, and one matrix of queries for each group.
    if hidden.shape[0] == 1:
        grouped = q.view(1, KV_HEADS, GROUP, HEAD)
        return functional.scaled_dot_product_attention(grouped, k[None], v[None]).view(q.shape)
    options = {"is_causal": True, "enable_gqa": True}
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], **options)[0]


def _attention_inputs(tokens: int, keys: int) -> list[Any]:
    k, v = floats(KV_HEADS, keys, HEAD), floats(KV_HEADS, keys, HEAD)
    return [floats(HEADS, tokens, HEAD), k, v, _causal(tokens, keys)]


def _attention(tokens: int, keys: int) -> Iterator[Case]:
    q, k, v, hidden = inputs = _attention_inputs(tokens, keys)
    scores = floats(HEADS, tokens, keys)

    def grouped(a: Any, b: Any) -> Any:
        return (a.view(KV_HEADS, -1, a.shape[-1]) @ b).view(HEADS, tokens, -1)

    ramp, after = torch.arange(keys, dtype=torch.float32), torch.from_numpy(hidden)
    yield Case(ops.Attention(GROUP, HEAD**-0.5), inputs, _attend)
    yield Case(ops.MatMulTransB(group=GROUP), [q, k], lambda q, k: grouped(q, k.mT))
    yield Case(ops.MatMul(group=GROUP), [scores, v], grouped)
    yield Case(ops.SoftMax(), [scores], lambda x: x.softmax(-1))
    yield Case(
        ops.AttentionMask(),
        [scores[None].copy(), hidden[None]],
        lambda x, m: x.masked_fill_(m[:, None], -10000),
    )
    yield Case(
        ops.AlibiMask(),
        [scores[None].copy(), ops.alibi_slopes(HEADS)],
        lambda x, slopes: x.add_(slopes[:, None, None] * ramp).masked_fill_(after, -10000),
    )


def _turn(a: Any, b: Any, ids: Any, sin: Any, cos: Any) -> None:
    s, c = (table[ids][..., None, : a.shape[-1]] for table in (sin, cos))
    turned = torch.addcmul(a * c, b, s, value=-1)
    b.mul_(c).addcmul_(a, s)
    a.copy_(turned)


def _positions(tokens: int) -> Iterator[Case]:
    x, ids, tables = (
        floats(tokens, HEADS, HEAD),
        np.arange(tokens)[None],
        ops.rotary_tables(4096, HEAD),
    )
    pair_ids = np.concatenate([ids, ids])

    def llama(x: Any, ids: Any, sin: Any, cos: Any) -> Any:
        _turn(*x.chunk(2, -1), ids, sin, cos)
        return x

    def halves(x: Any, ids: Any, sin: Any, cos: Any) -> Any:
        for half, channels in enumerate(x.chunk(2, -1)):
            _turn(*channels.chunk(2, -1), ids[half::2].T, sin, cos)
        return x

    def neighbours(x: Any, ids: Any, sin: Any, cos: Any) -> Any:
        turn = torch.complex(cos[ids[::2].T], sin[ids[::2].T])[..., None, :]
        torch.view_as_complex(x.unflatten(-1, (-1, 2))).mul_(turn)
        return x

    yield Case(ops.LlamaRotatePosition2D(), [x[None].copy(), ids, *tables], llama)
    yield Case(ops.RotatePosition2D(), [x[:, None].copy(), pair_ids, *tables], halves)
    yield Case(ops.NearlyRotatePosition2D(), [x[:, None].copy(), pair_ids, *tables], neighbours)
    yield Case(
        ops.ApplyLognAttn(),
        [x[None].copy(), ops.logn_table(4096, 2048), ids],
        lambda q, table, ids: q.mul_(table[ids][..., None, None]),
    )


def _empty_cache(capacity: int) -> Tensor:
    return Tensor.copy(floats(KV_HEADS, 0, HEAD)).reserve(capacity, axis=1)


def _emptied(cache: Tensor) -> Tensor:
    return cache.described_as(type(cache.type)((KV_HEADS, 0, HEAD), cache.dtype, cache.capacity))


def _appender(tokens: int) -> Callable[[Any, Any], Any]:
    cache = torch.zeros(KV_HEADS, 2 * tokens, HEAD)
    return lambda a, b: cache[:, :tokens].copy_(b)


def _moves(tokens: int, keys: int) -> Iterator[Case]:
    new = floats(KV_HEADS, tokens, HEAD)

    def permute(x: Any) -> Any:
        return x.view(HEADS, -1, HEAD).copy_(x.permute(1, 0, 2).contiguous())

    def copy_cache(dst: Any, src: Any) -> Any:
        dst[:, 8 : 8 + tokens] = src
        return dst

    yield Case(ops.Split(0, WIDTH), [floats(tokens, 3072)], lambda x: x[:, :WIDTH].clone())
    yield Case(ops.PermuteSelf([1, 0, 2]), [floats(max(tokens, REQUESTS), HEADS, HEAD)], permute)
    yield Case(
        ops.CopyKVCache(0, 0, KV_HEADS, 8), [floats(KV_HEADS, keys + 8, HEAD), new], copy_cache
    )
    yield Case(
        ops.CatDirect(1),
        [_empty_cache(2 * tokens), new],
        _appender(tokens),
        rewind=lambda inputs: [_emptied(inputs[0]), inputs[1]],
    )


def _batches(tokens: int, keys: int) -> Iterator[Case]:
    lengths = [keys * (i + 1) // REQUESTS for i in range(REQUESTS)]
    sizes = [(min(tokens, length), length) for length in lengths]
    q, k, v, hidden = map(list, zip(*(_attention_inputs(*size) for size in sizes), strict=True))
    grouped = [each.reshape(KV_HEADS, -1, HEAD) for each in q]
    scores = [floats(KV_HEADS, GROUP * new, length) for new, length in sizes]
    stacked, append = floats(REQUESTS, tokens, WIDTH), [_appender(tokens) for _ in sizes]

    def each(peer: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *lists: list(map(peer, *lists))

    yield Case(ops.AttentionBatch(GROUP, HEAD**-0.5), [q, k, v, hidden], each(_attend))
    yield Case(ops.MatMulTransBBatch(), [grouped, k], each(lambda q, k: q @ k.mT))
    yield Case(ops.MatMulBatch(), [scores, v], each(torch.bmm))
    yield Case(ops.SoftmaxBatch(), [scores], each(lambda x: x.softmax(-1)))
    yield Case(ops.MulBatch(0.5), [q], lambda xs: torch._foreach_mul(xs, 0.5))
    yield Case(ops.SplitBatch(0), [stacked], lambda x: torch.split_copy(x, 1))
    yield Case(ops.CatBatch(0), [np.split(stacked, REQUESTS)], torch.cat)
    yield Case(
        ops.CatDirectBatch(1),
        [
            [_empty_cache(2 * tokens) for _ in sizes],
            [floats(KV_HEADS, tokens, HEAD) for _ in sizes],
        ],
        lambda caches, news: [add(None, new) for add, new in zip(append, news, strict=True)],
        rewind=lambda inputs: [[_emptied(cache) for cache in inputs[0]], inputs[1]],
    )
