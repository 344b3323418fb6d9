"""Operators: what can be computed, each with a definition in NumPy."""

from oploom.ops.base import Operator
from oploom.ops.dense import Linear, RMSNorm
from oploom.ops.elementwise import Add, AddTo, Mul, Multiply, MulTo, Silu, Swiglu
from oploom.ops.paged import PAGE_TOKENS, CacheWrite, PagedAttention
from oploom.ops.rotary import Rope, RotaryAngles
from oploom.ops.rows import Embedding, GatherRows

__all__ = [
    "PAGE_TOKENS",
    "Add",
    "AddTo",
    "CacheWrite",
    "Embedding",
    "GatherRows",
    "Linear",
    "Mul",
    "MulTo",
    "Multiply",
    "Operator",
    "PagedAttention",
    "RMSNorm",
    "Rope",
    "RotaryAngles",
    "Silu",
    "Swiglu",
]
