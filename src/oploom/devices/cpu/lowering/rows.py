"""Operators that are one kernel over elements, rows or lines."""

import math
from dataclasses import replace
from typing import Any

from oploom import ops
from oploom.devices.cpu.jit.values import LANES
from oploom.devices.cpu.kernels.block_rows import DecodeRows
from oploom.devices.cpu.kernels.checks import RefuseBadIndices
from oploom.devices.cpu.kernels.dequantize import DequantizeRows
from oploom.devices.cpu.kernels.elementwise import FORMULAS, MapElements, PickRows, SwigluRows
from oploom.devices.cpu.kernels.lines import LayerNormLines, LogSoftMaxLines, SoftMaxLines
from oploom.devices.cpu.kernels.norms import RMSNormRows
from oploom.devices.cpu.kernels.ranking import RankRows
from oploom.devices.cpu.kernels.rotary import ComputeAngles, TurnByIds, TurnHeads
from oploom.devices.cpu.kernels.sampling import SampleRows
from oploom.devices.cpu.kernels.scores import AddAlibi, HideScores, ScaleByTable
from oploom.devices.cpu.lowering.base import (
    as_mask,
    flat,
    has_small_masks,
    on_flat,
    one_kernel,
    with_numbers,
)
from oploom.graph import Node
from oploom.ops.encoded import has_description
from oploom.ops.rotary import RotatePosition
from oploom.runtime.guards import CheckIndices


def _width(node: Node) -> int:
    return node.inputs[0].type.fixed_shape[-1]


def _lines(op: ops.SoftMax | ops.LayerNorm, node: Node) -> Node:
    shape = node.inputs[0].type.shape
    inner = math.prod(shape[op.axis :][1:])
    kind = {"SoftMax": SoftMaxLines, "LogSoftMax": LogSoftMaxLines}.get(op.name, LayerNormLines)
    return with_numbers(
        node, kind(inner == 1), {"length": shape[op.axis], "inner": inner, **vars(op)}
    )


def _mask(op: ops.AttentionMask | ops.AlibiMask, node: Node) -> Node:
    x, other = node.inputs
    batch, heads, queries, keys = x.type.shape
    numbers = {"rows": batch * heads * queries, "width": keys, "heads": heads, "queries": queries}
    kernel = AddAlibi() if isinstance(op, ops.AlibiMask) else HideScores()
    return with_numbers(replace(node, inputs=[x, as_mask(other)]), kernel, numbers | vars(op))


def _logn(op: Any, node: Node) -> Node:
    shape = node.inputs[0].type.shape
    numbers = {"rows": math.prod(shape[:2]), "width": math.prod(shape[2:])}
    return with_numbers(node, ScaleByTable(), numbers)


def _rotate(op: RotatePosition, node: Node) -> Node:
    outer, inner, heads, size = node.inputs[0].type.shape
    steps = (inner, 1, 0) if op.batch_first else (1, 2 * outer, outer)
    numbers = dict(zip(["outer_step", "inner_step", "part_step"], steps, strict=True))
    numbers |= {"tokens": outer * inner, "inner": inner, "heads": heads}
    numbers |= {"table_width": node.inputs[2].type.shape[1]}
    return with_numbers(node, TurnByIds(op.turn(size), size), numbers)


def _check(op: CheckIndices, node: Node) -> Node:
    indices, extent = node.inputs
    inputs = [indices if op.row_step > 1 else flat(indices), extent]
    return replace(node, op=RefuseBadIndices(op, op.row_step), inputs=inputs)


def _has_whole_groups(node: Node) -> bool:
    assert isinstance(node.op, ops.Dequantize)
    return node.op.group % LANES == 0 or node.op.group >= node.op.width


_ELEMENTS = one_kernel(lambda op, node: with_numbers(node, MapElements(op.name), vars(op)))

TABLE = {
    **dict.fromkeys(FORMULAS, _ELEMENTS),
    "AlibiMask": one_kernel(_mask),
    "ApplyLognAttn": one_kernel(_logn),
    "AttentionMask": one_kernel(_mask, can_run=lambda node: has_small_masks(node.input_types[1:])),
    "CheckIndices": one_kernel(_check),
    "DecodeBlocks": one_kernel(
        lambda op, node: DecodeRows(op.described), can_run=lambda node: has_description(node.op)
    ),
    "Dequantize": one_kernel(lambda op, node: DequantizeRows(op.group), can_run=_has_whole_groups),
    "Embedding": one_kernel(lambda op, node: PickRows()),
    "GatherRows": one_kernel(lambda op, node: PickRows()),
    "LayerNorm": one_kernel(_lines),
    "LlamaRotatePosition2D": one_kernel(_rotate),
    "LogSoftMax": one_kernel(_lines),
    "NearlyRotatePosition2D": one_kernel(_rotate),
    "RMSNorm": one_kernel(lambda op, node: on_flat(node, RMSNormRows(_width(node), op.eps))),
    "Rope": one_kernel(lambda op, node: TurnHeads()),
    "RotaryAngles": one_kernel(lambda op, node: ComputeAngles(op.scale)),
    "RotatePosition2D": one_kernel(_rotate),
    "Sample": one_kernel(lambda op, node: SampleRows()),
    "SoftMax": one_kernel(_lines),
    "Swiglu": one_kernel(lambda op, node: on_flat(node, SwigluRows(_width(node) // 2))),
    "TopK": one_kernel(
        lambda op, node: with_numbers(node, RankRows(), {"width": _width(node), "k": op.k}),
        can_run=lambda node: _width(node) < 1 << 32,
    ),
}
