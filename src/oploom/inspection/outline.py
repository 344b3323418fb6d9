"""The nodes of a plan, before and after its passes, as vertices and edges."""

from collections import Counter
from dataclasses import dataclass, field, replace

from oploom.graph import Node, Value
from oploom.inspection.findings import Vertex
from oploom.ops import Operator
from oploom.ops.fused import FusedLinear, unrotated
from oploom.ops.paged import Paged
from oploom.runtime.compiler import Lowered
from oploom.runtime.guards import CheckIndices


@dataclass(slots=True)
class Group:
    """What one vertex stands for: nodes, each with its kernels."""

    kernels_of: dict[Node, list[Node]] = field(default_factory=dict)

    @property
    def kernels(self) -> list[Node]:
        return [kernel for kernels in self.kernels_of.values() for kernel in kernels]


def running_groups(lowered: Lowered) -> list[Group]:
    # A transfer is a part of no fused node.
    return _group({k: lowered.origins.get(k, k) for k in lowered.program.nodes})


def written_vertices(lowered: Lowered) -> list[Vertex]:
    return _vertices(_group({node: node for node in lowered.written}))


def running_vertices(lowered: Lowered, groups: list[Group]) -> list[Vertex]:
    return [
        replace(vertex, device=lowered.devices[group.kernels[0]].name)
        for vertex, group in zip(_vertices(groups), groups, strict=True)
    ]


def _group(origins: dict[Node, Node]) -> list[Group]:
    groups: list[Group] = []
    homes: dict[Node, Group] = {}
    for kernel, node in origins.items():
        if node not in homes:
            if not homes or not _belong_together(next(reversed(homes)), node):
                groups.append(Group())
            homes[node] = groups[-1]
        homes[node].kernels_of.setdefault(node, []).append(kernel)
    return groups


def _belong_together(first: Node, second: Node) -> bool:
    """A batch is timed as a whole, and a row for each check would bury the real work."""
    are_checks = all(isinstance(node.op, CheckIndices) for node in (first, second))
    return are_checks or (first.batch is not None and first.batch is second.batch)


def _vertices(groups: list[Group]) -> list[Vertex]:
    vertices: list[Vertex] = []
    writers: dict[Value, int] = {}
    for position, group in enumerate(groups):
        read = {value.storage for kernel in group.kernels for value in kernel.inputs}
        sources = sorted({writers[storage] for storage in read if storage in writers})
        writers |= {value.storage: position for k in group.kernels for value in k.outputs}
        nodes = list(group.kernels_of)
        first, counts = nodes[0], Counter(_label(node.op) for node in nodes)
        is_check = isinstance(first.op, CheckIndices)
        vertex = Vertex(
            name="indices" if is_check else first.name,
            operator="+".join(_several(count, label) for label, count in counts.items()),
            layer=None if is_check and not sources else first.layer,
            inputs=tuple(_type(value, node) for node in nodes for value in node.inputs),
            outputs=tuple(_type(value, node) for node in nodes for value in node.outputs),
            sources=tuple(sources),
            node_count=len(nodes),
        )
        vertices.append(vertex)
    return vertices


def _type(value: Value, node: Node) -> str:
    # Each device has its own format of cache, which would keep equal layers from folding.
    is_cache = isinstance(unrotated(node.op), Paged) and value.storage is node.inputs[0].storage
    return "KV cache" if is_cache else repr(value.type)


def _label(op: Operator) -> str:
    if not isinstance(op, FusedLinear):
        return op.name
    parts = ["RMSNorm"] * (op.norm_eps is not None) + [_several(op.parts, "Linear")]
    return "+".join(parts + ["Swiglu"] * op.gated + ["Add"] * op.residual)


def _several(count: int, label: str) -> str:
    return label if count == 1 else f"{count}x{label}"
