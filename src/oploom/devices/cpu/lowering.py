"""The CPU's table of operators: which kernels compute each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from oploom import ops
from oploom.devices.cpu.kernel import Kernel
from oploom.devices.cpu.kernels.attention import AttendPages, MergeSpans, partials_type
from oploom.devices.cpu.kernels.checks import RefuseBadIndices
from oploom.devices.cpu.kernels.elementwise import FORMULAS, MapElements, PickRows, SwigluRows
from oploom.devices.cpu.kernels.kv_pages import PageFormat, WritePages
from oploom.devices.cpu.kernels.linear_layout import Columns, Depth, Strip, choose_products
from oploom.devices.cpu.kernels.matmul import PackedMatmul
from oploom.devices.cpu.kernels.norms import RMSNormRows
from oploom.devices.cpu.kernels.packing import PackActivations, PackWeights, SignedRoot
from oploom.devices.cpu.kernels.rotary import ComputeAngles, TurnHeads
from oploom.devices.cpu.targets import Target
from oploom.graph import Node, Value
from oploom.ops.fused import FusedLinear, Rotated


@dataclass(frozen=True, slots=True)
class Settings:
    target: Target
    quant: str


@dataclass(frozen=True, slots=True)
class Lowering:
    lower: Callable[[Node, Settings], list[Node]]
    accepts: Callable[[Node], bool] = lambda node: True


def _as_kernel(choose: Callable[[Any, Node], Kernel]) -> Lowering:
    """One kernel with the inputs and outputs of the operator."""
    return Lowering(lambda node, settings: [replace(node, op=choose(node.op, node))])


def _linear(node: Node, settings: Settings) -> list[Node]:
    op = node.op if isinstance(node.op, FusedLinear) else FusedLinear(biased=len(node.inputs) == 3)
    roles = op.roles(node.inputs)
    first = roles.weights[0]
    quantized = settings.quant == "int8" and first.storage.data is not None
    products = choose_products(settings.target, quantized, first.type.dtype)
    depth = Depth(products, first.type.shape[1])
    columns = Columns(tuple(weight.type.shape[0] for weight in roles.weights), op.gated)
    strip = Strip(depth, op.biased)
    splits_norm = quantized and any(each.storage.data is not None for each in roles.norm)
    roots = [Node.infer(node.name, SignedRoot(), roles.norm)] if splits_norm else []
    norm = roots[0].outputs if roots else roles.norm
    constants = [*roles.weights, *roles.biases, *(roles.norm if roots else [])]
    weights = Node.infer(node.name, PackWeights(strip, columns, splits_norm), constants)
    rows = Node.infer(node.name, PackActivations(depth, op.norm_eps), [roles.x, *norm])
    inputs = [*rows.outputs, *weights.outputs, *roles.residual]
    product = Node(node.name, PackedMatmul(strip, columns, op.residual), inputs, node.outputs)
    return [*roots, weights, rows, product]


def _attention(node: Node, settings: Settings) -> list[Node]:
    op = node.op.paged if isinstance(node.op, Rotated) else node.op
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


_ATTENTION = Lowering(_attention, _has_cpu_cache)
_CACHE_WRITE = replace(_as_kernel(lambda op, node: WritePages()), accepts=_has_cpu_cache)

LOWERINGS: dict[str, Lowering] = {
    **{kind.__name__: _as_kernel(lambda op, node: MapElements(op)) for kind in FORMULAS},
    "CacheWrite": _CACHE_WRITE,
    "CheckIndices": _as_kernel(lambda op, node: RefuseBadIndices(op)),
    "Embedding": _as_kernel(lambda op, node: PickRows()),
    "FusedLinear": Lowering(_linear),
    "GatherRows": _as_kernel(lambda op, node: PickRows()),
    "Linear": Lowering(_linear),
    "PagedAttention": _ATTENTION,
    "RMSNorm": _as_kernel(lambda op, node: RMSNormRows(node.inputs[0].type.shape[-1], op.eps)),
    "Rope": _as_kernel(lambda op, node: TurnHeads()),
    "Rope+CacheWrite": _CACHE_WRITE,
    "Rope+PagedAttention": _ATTENTION,
    "RotaryAngles": _as_kernel(lambda op, node: ComputeAngles(op.scale)),
    "Swiglu": _as_kernel(lambda op, node: SwigluRows(node.outputs[0].type.shape[-1])),
}
