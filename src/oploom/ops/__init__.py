"""Operators: what can be computed, each with a definition in NumPy."""

from oploom.ops.attention import AlibiMask, ApplyLognAttn, Attention, AttentionMask
from oploom.ops.base import Operator
from oploom.ops.batch import (
    AttentionBatch,
    CatBatch,
    CatDirectBatch,
    MatMulBatch,
    MatMulTransBBatch,
    MulBatch,
    PerEntry,
    SoftmaxBatch,
    SplitBatch,
)
from oploom.ops.dense import Linear, MatMul, MatMulTransB
from oploom.ops.elementwise import Add, AddTo, GeluNew, Mul, Multiply, MulTo, Silu, Swiglu
from oploom.ops.movement import CatDirect, Concat, Copy, CopyKVCache, PermuteSelf, Split
from oploom.ops.norms import LayerNorm, LogSoftMax, RMSNorm, SoftMax, TopK
from oploom.ops.paged import PAGE_TOKENS, CacheWrite, PagedAttention
from oploom.ops.quantized import Dequantize, Quantized
from oploom.ops.rotary import (
    LlamaRotatePosition2D,
    NearlyRotatePosition2D,
    Rope,
    RotaryAngles,
    RotatePosition2D,
)
from oploom.ops.rows import Embedding, GatherRows
from oploom.ops.sampling import Sample
from oploom.ops.tables import alibi_slopes, logn_table, rotary_tables

__all__ = [
    "PAGE_TOKENS",
    "Add",
    "AddTo",
    "AlibiMask",
    "ApplyLognAttn",
    "Attention",
    "AttentionBatch",
    "AttentionMask",
    "CacheWrite",
    "CatBatch",
    "CatDirect",
    "CatDirectBatch",
    "Concat",
    "Copy",
    "CopyKVCache",
    "Dequantize",
    "Embedding",
    "GatherRows",
    "GeluNew",
    "LayerNorm",
    "Linear",
    "LlamaRotatePosition2D",
    "LogSoftMax",
    "MatMul",
    "MatMulBatch",
    "MatMulTransB",
    "MatMulTransBBatch",
    "Mul",
    "MulBatch",
    "MulTo",
    "Multiply",
    "NearlyRotatePosition2D",
    "Operator",
    "PagedAttention",
    "PerEntry",
    "PermuteSelf",
    "Quantized",
    "RMSNorm",
    "Rope",
    "RotaryAngles",
    "RotatePosition2D",
    "Sample",
    "Silu",
    "SoftMax",
    "SoftmaxBatch",
    "Split",
    "SplitBatch",
    "Swiglu",
    "TopK",
    "alibi_slopes",
    "logn_table",
    "rotary_tables",
]
