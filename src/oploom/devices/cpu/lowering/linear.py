"""Linear layers: how their weights are held, and the kernels that pack and multiply them."""

from dataclasses import replace

from oploom import ops
from oploom.devices.cpu.kernels.block_layout import BlockStrip, PackBlocks
from oploom.devices.cpu.kernels.block_matmul import BlockMatmul
from oploom.devices.cpu.kernels.groups import Groups
from oploom.devices.cpu.kernels.linear_layout import Columns, Depth, Strip
from oploom.devices.cpu.kernels.matmul import PackedMatmul
from oploom.devices.cpu.kernels.packing import PackActivations, PackWeights, SignedRoot
from oploom.devices.cpu.kernels.rounding import ROT4, RoundRows
from oploom.devices.cpu.kernels.tiles import Bfloat16Pairs, Bytes, Floats, Products, int8_products
from oploom.devices.cpu.lowering.base import Lowering, Settings, flat
from oploom.devices.cpu.lowering.copies import split
from oploom.devices.cpu.lowering.products import product
from oploom.graph import Node, Value
from oploom.graph.blocks import stored_blocks
from oploom.ops.fused import as_fused
from oploom.tensor import BFLOAT16, TensorType
from oploom.tensor.encodings import ENCODINGS, WIDER


def choose_strip(
    settings: Settings, weight: TensorType, encoding: str | None, biased: bool
) -> Strip:
    target, quant, width = settings.target, settings.quant, weight.shape[1]
    blocks = ENCODINGS.get(encoding, WIDER) if encoding else ROT4 if quant == "int4" else None
    if blocks and quant != "none":
        groups = Groups(
            encoding=blocks, byte_pairs=target.byte_pairs, signed_bytes=target.signed_bytes
        )
        return BlockStrip(Depth(groups, width), biased)

    products: Products = Floats(weight.dtype)
    if quant == "int8":
        products = int8_products(target)
    elif weight.dtype == BFLOAT16 and target.bfloat16_pairs:
        products = Bfloat16Pairs()
    return Strip(Depth(products, width), biased)


def _is_worth_packing(node: Node) -> bool:
    roles = as_fused(node.op, len(node.inputs)).roles(node.inputs)
    is_constant = all(value.is_constant for value in [*roles.weights, *roles.biases])
    return is_constant or roles.x.type.dim is not None


def _linear(node: Node, settings: Settings) -> list[Node]:
    if not _is_worth_packing(node):
        return [product(ops.MatMulTransB(), node)]
    op, nodes = as_fused(node.op, len(node.inputs)), list[Node]()
    roles = op.roles(node.inputs)
    weights, biases, norm = [*roles.weights], [*roles.biases], [*roles.norm]
    first, stored = weights[0], stored_blocks(weights)

    def add(kernel: ops.Operator, *inputs: Value) -> Value:
        nodes.append(Node.infer(node.name, kernel, inputs))
        return nodes[-1].outputs[0]

    if not first.is_constant:
        settings = replace(settings, quant="none")
    strip = choose_strip(settings, first.type, stored.encoding if stored else None, op.biased)
    is_as_stored, channels = stored is not None and isinstance(strip, BlockStrip), list[Value]()
    if stored and is_as_stored:
        weights, channels = stored.data, stored.channels
    if op.gated and op.parts == 1:
        halves = [half for whole in [*weights, *biases] for half in _halves(whole)]
        nodes += [split(half.op, half) for half in halves]
        parts = [half.outputs[0] for half in halves]
        weights, biases = parts[:2], parts[2:]
    columns = Columns(tuple(weight.type.shape[0] for weight in weights), op.gated)

    is_rounded_here = isinstance(strip.depth.products, Bytes | Groups) and not is_as_stored
    if shared := [each for each in norm if each.is_constant and is_rounded_here]:
        norm = [add(SignedRoot(), *shared)]
    if isinstance(strip, BlockStrip):
        rows = weights if is_as_stored else [add(RoundRows(), each, *shared) for each in weights]
        packed = add(PackBlocks(strip, columns), *rows, *biases)
    else:
        packed = add(PackWeights(strip, columns, bool(shared)), *weights, *biases, *shared)
    activations = add(PackActivations(strip.depth, op.norm_eps), flat(roles.x), *norm, *channels)
    matmul = (
        BlockMatmul(strip, columns, op.residual)
        if isinstance(strip, BlockStrip)
        else PackedMatmul(strip, columns, op.residual)
    )
    inputs = [activations, packed, *map(flat, roles.residual)]
    return [*nodes, Node(node.name, matmul, inputs, [flat(value) for value in node.outputs])]


def _halves(whole: Value) -> list[Node]:
    half = whole.type.shape[0] // 2
    return [Node.infer(f"{whole.name}[{i}]", ops.Split(i, i + half, 0), [whole]) for i in (0, half)]


TABLE = {
    "FusedLinear": Lowering(lower=_linear, can_run=_is_worth_packing),
    "Linear": Lowering(lower=_linear),
}
