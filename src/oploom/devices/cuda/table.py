"""The device's table of operators."""

from oploom.devices.cuda import linear, operators
from oploom.devices.cuda.kernels import paged
from oploom.devices.cuda.launching import one_by_one
from oploom.graph import Node
from oploom.ops.paged import plain_cache_type
from oploom.runtime import Implementation
from oploom.runtime.device import PythonKernel
from oploom.tensor import FLOAT16, TensorType


def cache_type(pages: int, kv_heads: int, head_size: int) -> TensorType:
    return TensorType(plain_cache_type(pages, kv_heads, head_size).shape, FLOAT16)


def _has_our_cache(node: Node) -> bool:
    cache, x = node.input_types[:2]
    _, heads, size = x.shape
    fits = size <= paged.LARGEST_HEAD and heads <= paged.LARGEST_GROUP * cache.shape[1]
    return fits and cache == cache_type(cache.shape[0], cache.shape[1], size)


_WRITE = one_by_one(paged.write_pages, can_run=_has_our_cache)
_ATTEND = one_by_one(paged.attend_pages, can_run=_has_our_cache)

TABLE: dict[str, Implementation | PythonKernel] = {
    **linear.TABLE,
    **operators.TABLE,
    "CacheWrite": _WRITE,
    "PagedAttention": _ATTEND,
    "Rope+CacheWrite": _WRITE,
    "Rope+PagedAttention": _ATTEND,
    "Transfer": one_by_one(lambda *operands: None),  # A Segment makes its own copies.
}
