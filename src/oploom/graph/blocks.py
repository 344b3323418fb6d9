"""Passes that keep quantized weights from being decoded whole."""

from dataclasses import replace

from oploom.graph.program import Node, Program, Uses
from oploom.ops import Embedding, GatherRows
from oploom.ops.encoded import DecodeBlocks, WidenBlocks
from oploom.tensor.encodings import WIDER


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
