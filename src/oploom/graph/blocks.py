"""Passes that keep quantized weights from being decoded whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from oploom.graph.program import Node, Program, Uses, Value
from oploom.ops import Embedding, GatherRows
from oploom.ops.encoded import DecodeBlocks, WidenBlocks
from oploom.tensor.encodings import WIDER


@dataclass(frozen=True, slots=True)
class StoredBlocks:
    """The bytes of each of a layer's weights, and the channels that they share, if any."""

    encoding: str
    data: list[Value]
    channels: list[Value]


def stored_blocks(weights: Sequence[Value]) -> StoredBlocks | None:
    """What a kernel may read in place of these weights. Fusion joins only those stored alike."""
    decoders = [weight.decoded_by for weight in weights if weight.decoded_by]
    if not decoders or not isinstance(op := decoders[0].op, DecodeBlocks):
        return None
    return StoredBlocks(op.encoding, [each.inputs[0] for each in decoders], decoders[0].inputs[1:])


def decode_late(program: Program) -> None:
    """Pick rows of quantized blocks before decoding them, so that no table is decoded whole."""
    for value in Uses(program).mutated:
        value.decoded_by = None
    nodes = []
    for node in program.nodes:
        if type(node.op) in (GatherRows, Embedding) and (decoder := node.inputs[0].decoded_by):
            data, *channels = decoder.inputs
            nodes.append(Node.infer(node.name, GatherRows(), [data, node.inputs[1]], node.layer))
            node = replace(node, op=decoder.op, inputs=[*nodes[-1].outputs, *channels], batch=None)
        nodes.append(node)
    program.nodes = nodes


def widen_blocks(program: Program) -> None:
    """Let constants of a type that no kernel reads pass through one that they do."""
    nodes = []
    for node in program.nodes:
        op, is_constant = node.op, all(value.is_constant for value in node.inputs)
        if isinstance(op, DecodeBlocks) and not op.described and is_constant:
            nodes.append(wider := Node.infer(node.name, WidenBlocks(op), node.inputs))
            node = replace(node, op=DecodeBlocks(WIDER.name, op.width), inputs=wider.outputs)
            node.outputs[0].decoded_by = node.outputs[0].decoded_by and node
        nodes.append(node)
    program.nodes = nodes
