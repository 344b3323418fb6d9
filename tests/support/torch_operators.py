"""Each operator once more, in PyTorch. It shares no code with the NumPy definitions.

A function takes the operator, for its parameters, and tensors whose floats are float64.
"""

import numpy as np
import torch
from torch.nn import functional
from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb as rotate_neighbours
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb as rotate_halves

from oploom import Quantized
from oploom.tensor import FLOATS


def to_torch(data):
    if data is None:
        return None
    if isinstance(data, list):
        return [to_torch(each) for each in data]
    if isinstance(data, Quantized):
        return dequantize(data)
    array = np.asarray(data)
    return torch.from_numpy(array.astype(np.float64 if array.dtype in FLOATS else array.dtype))


def dequantize(weight):
    codes = torch.from_numpy(weight.codes)
    if codes.dtype == torch.uint8:
        codes = torch.stack([codes % 16, codes // 16], -1).flatten(1).long() - 8
    scales = to_torch(weight.scales).repeat_interleave(weight.group, 1)
    return codes[:, : weight.width] * scales[:, : weight.width]


def attention(op, q, k, v, mask=None):
    heads = []
    for h in range(len(q)):
        own = mask if mask is None or mask.ndim == 2 else mask[h // (len(q) // len(mask))]
        seen = None if own is None else own == 0
        keys, values = k[h // op.group], v[h // op.group]
        out = functional.scaled_dot_product_attention(q[h] * op.scale, keys, values, seen, scale=1)
        heads.append(out if seen is None else out.where(seen.any(-1, keepdim=True), 0))
    return torch.stack(heads)


def alibi(op, x, slopes):
    queries, keys = x.shape[2:]
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    return (x + slopes.view(-1, 1, 1) * j).masked_fill(j > keys - queries + i, op.value)


def matmul(op, a, b):
    right = b.reshape(-1, *b.shape[-2:]).repeat_interleave(getattr(op, "group", 1), 0)
    product = torch.bmm(a.reshape(-1, *a.shape[-2:]), right)
    return op.alpha * product.reshape(*a.shape[:-1], -1)


def layer_norm(op, x, gamma, beta):
    last = x.transpose(op.axis, -1)
    return functional.layer_norm(last, gamma.shape, gamma, beta, op.eps).transpose(op.axis, -1)


def split(op, x):
    start, end = (min(max(bound, 0), x.shape[op.axis]) for bound in (op.start, op.end))
    return x.narrow(op.axis, start, max(end - start, 0))


def copy_cache(op, dst, src):
    for i in range(op.count):
        dst[op.dst_start + i, op.offset : op.offset + src.shape[1]] = src[op.src_start + i]
    return dst


def top_k(op, x):
    ranked = x.sort(descending=True, stable=True)
    return ranked.values[..., : op.k], ranked.indices[..., : op.k]


def rope(x, cos, sin):
    """x is [..., heads, size], and the others are [..., pairs]."""
    turned = 2 * cos.shape[-1]
    part = x[..., :turned]
    part, _ = rotate_halves(part, part, cos.tile(2), sin.tile(2), unsqueeze_dim=-2)
    return torch.cat([part, x[..., turned:]], -1)


def llama_rotation(op, x, ids, sin, cos):
    pairs = (op.rotary_dim or x.shape[-1]) // 2
    return rope(x, cos[ids, :pairs], sin[ids, :pairs])


def glm_rotation(op, x, ids, sin, cos):
    quarter = x.shape[-1] // 4
    pairs = (op.rotary_dim or 2 * quarter) // 2
    for b in range(x.shape[1]):
        for half in (0, 1):
            positions = ids[2 * b + half]
            turn = torch.complex(cos[positions, :pairs], sin[positions, :pairs])[:, None]
            real, imag = (x[:, b].narrow(-1, (2 * half + i) * quarter, pairs) for i in (0, 1))
            turned = torch.complex(real, imag) * turn
            real[:], imag[:] = turned.real, turned.imag
    return x


def neighbour_rotation(op, x, ids, sin, cos):
    positions, r = ids[::2].T, op.rotary_dim
    tables = (table[positions, : r // 2] for table in (sin, cos))
    return torch.cat([rotate_neighbours(x[..., :r], *tables), x[..., r:]], -1)


def rotary_angles(op, positions, frequencies):
    angles = torch.outer(positions.float(), frequencies.float()).double()
    return op.scale * torch.stack([angles.cos(), angles.sin()], 1)


def per_entry(name):
    return lambda op, *lists: [IN_TORCH[name](op, *entry) for entry in zip(*lists, strict=True)]


IN_TORCH = {
    "Add": lambda op, a, b: a + b,
    "AddTo": lambda op, a, b: a.add_(b, alpha=op.alpha),
    "AlibiMask": alibi,
    "ApplyLognAttn": lambda op, q, table, ids: torch.einsum("bshd,bs->bshd", q, table[ids]),
    "Attention": attention,
    "AttentionBatch": per_entry("Attention"),
    "AttentionMask": lambda op, x, mask: x.masked_fill_(mask.bool().unsqueeze(1), op.value),
    "CatBatch": lambda op, parts: torch.cat(parts, op.axis),
    "CatDirect": lambda op, a, b: torch.cat([a, b], op.axis),
    "CatDirectBatch": per_entry("CatDirect"),
    "Concat": lambda op, *parts: torch.cat(parts, op.axis),
    "Copy": lambda op, x: x,
    "CopyKVCache": copy_cache,
    "Embedding": lambda op, table, ids: functional.embedding(ids, table),
    "GatherRows": lambda op, x, rows: x.index_select(0, rows),
    "GeluNew": lambda op, x: functional.gelu(x, approximate="tanh"),
    "LayerNorm": layer_norm,
    "Linear": lambda op, *inputs: functional.linear(*inputs),
    "LlamaRotatePosition2D": llama_rotation,
    "MatMul": matmul,
    "MatMulBatch": per_entry("MatMul"),
    "MatMulTransB": lambda op, a, b: matmul(op, a, b.mT),
    "MatMulTransBBatch": per_entry("MatMulTransB"),
    "Mul": lambda op, x: op.v * x,
    "MulBatch": per_entry("Mul"),
    "MulTo": lambda op, a, b: a.mul_(b),
    "Multiply": lambda op, a, b: a * b,
    "NearlyRotatePosition2D": neighbour_rotation,
    "PermuteSelf": lambda op, x: x.permute(op.axes),
    "RMSNorm": lambda op, x, weight: functional.rms_norm(x, weight.shape, weight, op.eps),
    "Rope": lambda op, x, angles: rope(x, *angles.unbind(1)),
    "RotaryAngles": rotary_angles,
    "RotatePosition2D": glm_rotation,
    "Silu": lambda op, x: functional.silu(x),
    "LogSoftMax": lambda op, x: x.log_softmax(op.axis),
    "SoftMax": lambda op, x: x.softmax(op.axis),
    "SoftmaxBatch": per_entry("SoftMax"),
    "Split": split,
    "SplitBatch": lambda op, x: list(x.split(1, op.axis)),
    "Swiglu": lambda op, x: functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "TopK": top_k,
}
