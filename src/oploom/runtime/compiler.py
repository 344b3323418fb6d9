"""The passes that take a program to kernels on devices, in order."""

from dataclasses import dataclass

from oploom.graph import Node, Program, Uses
from oploom.graph.fusion import fuse
from oploom.graph.pruning import drop_unused, gather_early
from oploom.runtime.device import Device
from oploom.runtime.executor import Executor
from oploom.runtime.guards import CheckIndices, guard_indices
from oploom.runtime.numpy_device import NumpyDevice
from oploom.tensor import INTEGERS

_HOST = NumpyDevice()


@dataclass(frozen=True, slots=True)
class Lowered:
    """Kernels and where they run. `setup` runs once, for constants; `program` with every call."""

    setup: list[Node]
    program: Program
    devices: dict[Node, Device]


def lower(program: Program, executor: Executor, quant: str, fusion: bool) -> Lowered:
    drop_unused(program)
    gather_early(program)
    if fusion:
        fuse(program, executor.can_run)
    guard_indices(program)

    devices: dict[Node, Device] = {}
    for node in program.nodes:
        is_orphan = isinstance(node.op, CheckIndices) and not executor.can_run(node)
        device = _HOST if is_orphan else executor.place(node)
        devices |= dict.fromkeys(device.lower(node, quant), device)
    program.nodes = list(devices)
    return Lowered(_take_constant_nodes(program), program, devices)


def _take_constant_nodes(program: Program) -> list[Node]:
    """Remove and return the nodes that read nothing but bound tensors which never change."""
    uses = Uses(program)

    def is_constant(node: Node) -> bool:
        return (
            # Indices are checked only when the plan is called.
            all(v.storage.data is not None and v.type.dtype not in INTEGERS for v in node.inputs)
            and not any(value.type.dim or value in uses.results for value in node.outputs)
            and uses.is_movable(node)
        )

    constant = dict.fromkeys(filter(is_constant, program.nodes))
    program.nodes = [node for node in program.nodes if node not in constant]
    return list(constant)
