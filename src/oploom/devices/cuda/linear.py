"""The entries for linear layers and quantized blocks."""

from dataclasses import dataclass, replace

import torch

from oploom.devices.cuda.kernels.activations import Scaling, Share, rotate
from oploom.devices.cuda.kernels.block_files import decode_blocks, pack_blocks
from oploom.devices.cuda.kernels.block_layout import Layout
from oploom.devices.cuda.kernels.linear import Layer
from oploom.devices.cuda.launching import Launcher, one_by_one
from oploom.graph import Node, Value
from oploom.graph.blocks import stored_blocks
from oploom.ops import Operator
from oploom.ops.encoded import DecodeBlocks, has_description
from oploom.ops.fused import FusedLinear, as_fused
from oploom.tensor import UINT8, TensorType
from oploom.tensor.encodings import ENCODINGS, WIDER, Encoding

_ROUNDED_TO = {"int4": "rot4", "int8": "rot8"}
_FLOATS_AT_ONCE = 1 << 25


@dataclass(frozen=True)
class Repack(Operator):
    """A matrix in the card's layout, from its blocks, or from its floats and any norm's weight."""

    encoding: Encoding
    width: int

    def infer_shape(self, source: TensorType, *norm: TensorType) -> TensorType:
        return packed_type(self.encoding, source.shape[0], self.width)


@dataclass(frozen=True)
class BlockLinear(Operator):
    """A FusedLinear on repacked weights. Their channels' factors may follow its inputs."""

    layer: FusedLinear
    encoding: Encoding
    has_channels: bool
    share: Share


def choose_encoding(quant: str, stored: str | None) -> Encoding | None:
    if stored and quant != "none":
        return ENCODINGS.get(stored, WIDER)
    return ENCODINGS.get(_ROUNDED_TO.get(quant, ""))


def packed_type(encoding: Encoding, rows: int, width: int) -> TensorType:
    return TensorType((rows, Layout.of(encoding, width).row_bytes), UINT8)


def _lower(node: Node, quant: str) -> list[Node]:
    op = as_fused(node.op, len(node.inputs))
    roles = op.roles(node.inputs)
    first, channels, shared = roles.weights[0], list[Value](), list[Value]()
    stored = stored_blocks(roles.weights)
    encoding = choose_encoding(quant, stored.encoding if stored else None)
    if not first.is_constant or not encoding:
        return [node]
    if stored and stored.encoding == encoding.name:
        sources, channels = stored.data, stored.channels
    else:
        sources, shared = [*roles.weights], [each for each in roles.norm if each.is_constant]
    repack = Repack(encoding, first.type.shape[1])
    packs = [Node.infer(source.name, repack, [source, *shared]) for source in sources]
    packed = replace(roles, weights=[pack.outputs[0] for pack in packs]).flat()
    product = BlockLinear(op, encoding, bool(channels), Share.SIGNED_ROOT if shared else Share.ALL)
    return [*packs, replace(node, op=product, inputs=[*packed, *channels])]


def _linear(launcher: Launcher, op: Operator, *operands: torch.Tensor) -> None:
    blocks = op if isinstance(op, BlockLinear) else None
    layer = blocks.layer if blocks else as_fused(op, len(operands) - 1)
    count = 1 if layer.gated else layer.parts
    inputs, outs = list(operands[:-count]), operands[-count:]
    channels = inputs.pop() if blocks and blocks.has_channels else None
    roles = layer.roles(inputs)

    def parts(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(tensors[0].chunk(2) if layer.gated and len(tensors) == 1 else tensors)

    def matrix(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view(-1, tensor.shape[-1])

    norm, share = next(iter(roles.norm), None), blocks.share if blocks else Share.ALL
    Layer(
        launcher,
        x=matrix(roles.x),
        scaling=Scaling(norm, layer.norm_eps, channels, share),
        weights=parts([*roles.weights]),
        encoding=blocks.encoding if blocks else None,
        is_constant=all(id(weight) in launcher.constants for weight in roles.weights),
        biases=parts([*roles.biases]) or None,
        residual=next(map(matrix, roles.residual), None),
        outs=tuple(map(matrix, outs)),
    ).launch()


def _repack(launcher: Launcher, op: Repack, source: torch.Tensor, *rest: torch.Tensor) -> None:
    *norm, out = rest
    layout, padded = Layout.of(op.encoding, op.width), op.encoding.padded(op.width)
    if not source.is_floating_point():
        return pack_blocks(launcher, op.encoding, layout, source, out)
    count, scaling = (
        max(1, _FLOATS_AT_ONCE // padded),
        Scaling(next(iter(norm), None), share=Share.ROOT),
    )
    for rows, packed in zip(source.split(count), out.split(count), strict=True):
        rotate(launcher, rows, scaling, rotated := launcher.scratch(len(rows), padded))
        pack_blocks(launcher, op.encoding, layout, rotated, packed)


def _decode(launcher: Launcher, op: DecodeBlocks, data: torch.Tensor, *rest: torch.Tensor) -> None:
    *channels, out = rest
    encoding = ENCODINGS[op.encoding]
    values = launcher.scratch(len(out), encoding.padded(op.width)) if channels else out
    decode_blocks(launcher, encoding, data, values)
    if channels:
        rotate(launcher, values, Scaling(channels=channels[0]), out, undoes=True)


_LINEAR = one_by_one(_linear, lower=_lower)

TABLE = {
    "BlockLinear": one_by_one(_linear),
    "DecodeBlocks": one_by_one(_decode, can_run=lambda node: has_description(node.op)),
    "FusedLinear": _LINEAR,
    "Linear": _LINEAR,
    "Repack": one_by_one(_repack),
}
