"""Matrix products and attention."""

import math
from dataclasses import replace

from oploom import ops
from oploom.devices.cpu.kernels.dense import Attend, MultiplyMatrices, product_blocks, query_block
from oploom.devices.cpu.kernels.kv_pages import PageFormat, WritePages
from oploom.devices.cpu.kernels.paged_attention import AttendPages, MergeSpans, partials_type
from oploom.devices.cpu.lowering.base import (
    Lowering,
    Settings,
    as_mask,
    has_small_masks,
    one_kernel,
    with_numbers,
)
from oploom.graph import Node, Value
from oploom.ops.fused import unrotated

# Each thread keeps a few rows of such sizes as scratch.
_LARGEST_HEAD = 4096


def product(op: ops.MatMul, node: Node) -> Node:
    a, b = node.input_types[:2]
    matrices, columns = math.prod(b.shape[:-2]), node.outputs[0].type.shape[-1]
    rows = math.prod(a.shape[:-1]) // max(matrices, 1)
    numbers = {"matrices": matrices, "rows": rows, "depth": a.shape[-1], "columns": columns}
    numbers |= {"alpha": op.alpha, "b_matrix": math.prod(b.max_shape[-2:]), "b_row": b.strides[-2]}
    numbers |= product_blocks(matrices, rows, columns, op.transposes)
    return with_numbers(node, MultiplyMatrices(op.transposes), numbers)


def _attention(op: ops.Attention, node: Node) -> Node:
    q, k, v, *masks = node.input_types
    heads, queries, size = q.shape
    runs = math.prod(masks[0].shape[:-2]) if masks else 1
    rows = op.group * queries
    numbers = {"kv_heads": k.shape[0], "rows": rows, "row_block": query_block(rows)}
    numbers |= {"queries": queries, "keys": k.shape[1], "mask_rows": heads // runs * queries}
    numbers |= {"k_head": k.strides[0], "k_row": k.strides[1], "scale": op.scale}
    numbers |= {"v_head": v.strides[0], "v_row": v.strides[1]}
    inputs = [*node.inputs[:3], *map(as_mask, node.inputs[3:])]
    return with_numbers(replace(node, inputs=inputs), Attend(size, v.shape[2]), numbers)


def _can_attend(node: Node) -> bool:
    return node.input_types[2].shape[2] <= _LARGEST_HEAD and has_small_masks(node.input_types[3:])


def _paged_attention(node: Node, settings: Settings) -> list[Node]:
    op = unrotated(node.op)
    assert isinstance(op, ops.PagedAttention)
    _, q, positions, _, page_table = node.inputs[:5]
    outputs = [
        *node.outputs,
        Value(f"{node.name}:partials", partials_type(q.type, page_table.type)),
    ]
    return [
        Node(node.name, AttendPages(op.scale), node.inputs, outputs),
        Node(node.name, MergeSpans(), [*outputs, positions], node.outputs),
    ]


def _has_cpu_cache(node: Node) -> bool:
    cache, x = node.input_types[:2]
    return cache == PageFormat(x.shape[2]).cache_type(*cache.shape[:2])


def _takes_cached_b(node: Node, position: int) -> bool:
    return position == 1 and len(node.input_types[1].shape) <= 3


_PRODUCT = one_kernel(product, takes_strides=_takes_cached_b)
_PAGED_ATTENTION = Lowering(lower=_paged_attention, can_run=_has_cpu_cache)
_CACHE_WRITE = one_kernel(lambda op, node: WritePages(), can_run=_has_cpu_cache)

TABLE = {
    "Attention": one_kernel(
        _attention, can_run=_can_attend, takes_strides=lambda node, position: position in (1, 2)
    ),
    "CacheWrite": _CACHE_WRITE,
    "MatMul": _PRODUCT,
    "MatMulTransB": _PRODUCT,
    "PagedAttention": _PAGED_ATTENTION,
    "Rope+CacheWrite": _CACHE_WRITE,
    "Rope+PagedAttention": _PAGED_ATTENTION,
}
