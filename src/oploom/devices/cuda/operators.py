"""The entries for every operator but linear layers and paged attention."""

from collections.abc import Callable, Iterable, Sequence

import torch

from oploom import ops
from oploom.devices.cuda.kernels import (
    attention,
    elementwise,
    lines,
    matrices,
    ranking,
    rotary,
    rows,
    sampling,
    scores,
)
from oploom.devices.cuda.kernels.copying import Move, copy, set_aside
from oploom.devices.cuda.launching import Entry, Launcher, Use, one_by_one
from oploom.graph import Node


def _mover(moves: Callable[..., Iterable[Move]]) -> Entry:
    """The entry for an operator that is the copies `moves(launcher, operator, *operands)`."""

    def launch(launcher: Launcher, uses: Sequence[Use]) -> None:
        copy(launcher, [move for op, operands in uses for move in moves(launcher, op, *operands)])

    return Entry(launch=launch, can_run=_fits_words, takes_strides=lambda node, position: True)


def _split(launcher: Launcher, op: ops.Split, x: torch.Tensor, out: torch.Tensor) -> list[Move]:
    return [(x.narrow(op.axis, op.bounds(x.shape).start, out.shape[op.axis]), out)]


def _concat(launcher: Launcher, op: ops.Concat, *operands: torch.Tensor) -> Iterable[Move]:
    *parts, out = operands
    return zip(parts, out.split([part.shape[op.axis] for part in parts], op.axis), strict=True)


def _append(launcher: Launcher, op: ops.CatDirect, *operands: torch.Tensor) -> list[Move]:
    a, b, out = operands
    return [(b, out.narrow(op.axis, a.shape[op.axis], b.shape[op.axis]))]


def _copy_cache(launcher: Launcher, op: ops.CopyKVCache, *operands: torch.Tensor) -> list[Move]:
    dst, src, _ = operands
    source = src.narrow(0, op.src_start, op.count)
    target = dst.narrow(0, op.dst_start, op.count).narrow(1, op.offset, src.shape[1])
    return [(set_aside(launcher, source) if src.data_ptr() == dst.data_ptr() else source, target)]


def _permute(launcher: Launcher, op: ops.PermuteSelf, *operands: torch.Tensor) -> list[Move]:
    permuted, out = operands[0].permute(op.axes), operands[1]
    return [] if permuted.is_contiguous() else [(set_aside(launcher, permuted), out)]


def _fits_words(node: Node) -> bool:
    """PyTorch has no view of larger elements."""
    return all(each.dtype.itemsize <= 8 for each in node.input_types)


def _can_attend(node: Node) -> bool:
    sizes = [each.shape[2] for each in node.input_types[:3]]
    return max(sizes) <= attention.LARGEST_HEAD and _fits_words(node)


def _can_rank(node: Node) -> bool:
    assert isinstance(node.op, ops.TopK)
    return node.op.k <= ranking.MOST_K and node.input_types[0].shape[-1] < 1 << 30


def _takes_cached_b(node: Node, position: int) -> bool:
    return position == 1 and len(node.input_types[1].shape) <= 3


_LINES = Entry(launch=lines.normalize)
_PRODUCT = Entry(launch=matrices.multiply, takes_strides=_takes_cached_b)
_ROTATION = one_by_one(rotary.turn_by_ids)
_WHOLE = _mover(lambda launcher, op, *operands: [operands[-2:]])

TABLE: dict[str, Entry] = {
    **dict.fromkeys(elementwise.FORMULAS, Entry(launch=elementwise.map_elements)),
    "AlibiMask": one_by_one(scores.hide),
    "ApplyLognAttn": one_by_one(scores.scale_by_table),
    "Attention": Entry(
        launch=attention.attend,
        can_run=_can_attend,
        takes_strides=lambda node, position: position in (1, 2),
    ),
    "AttentionMask": one_by_one(scores.hide, can_run=_fits_words),
    "CatDirect": _mover(_append),
    "Concat": _mover(_concat),
    "Copy": _WHOLE,
    "CopyKVCache": _mover(_copy_cache),
    "Dequantize": one_by_one(rows.dequantize),
    "Embedding": one_by_one(rows.gather),
    "GatherRows": one_by_one(rows.gather),
    "LayerNorm": _LINES,
    "LlamaRotatePosition2D": _ROTATION,
    "LogSoftMax": _LINES,
    "MatMul": _PRODUCT,
    "MatMulTransB": _PRODUCT,
    "NearlyRotatePosition2D": _ROTATION,
    "Overwrite": _WHOLE,
    "PermuteSelf": _mover(_permute),
    "RMSNorm": _LINES,
    "Rope": one_by_one(rotary.turn_heads),
    "RotaryAngles": one_by_one(rotary.compute_angles),
    "RotatePosition2D": _ROTATION,
    "Sample": one_by_one(
        sampling.sample,
        lower=sampling.with_working_rows,
        can_run=lambda node: node.input_types[0].shape[1] <= sampling.MOST_TOKENS,
    ),
    "SoftMax": _LINES,
    "Split": _mover(_split),
    "TopK": one_by_one(ranking.top_k, can_run=_can_rank),
}
