"""Copies tensors between memories, only where a program crosses from one to another."""

from collections import defaultdict
from dataclasses import dataclass, replace

from oploom.graph import Node, Program, Uses, Value
from oploom.ops import Operator
from oploom.runtime.context import KernelContext
from oploom.runtime.device import Device
from oploom.tensor import Allocator


@dataclass(frozen=True)
class Transfer(Operator):
    """Its output is its input in another memory. An output that exists already is also an input."""


def _transfer(context: KernelContext) -> None:
    assert context.node is not None
    described = context.type_now(context.node.inputs[0])
    source, copy = context.inputs[0].value, context.outputs[0].value
    copy.described_as(described).fill_from(source.described_as(described))


class _Mover(Device):
    type = "transfer"
    operators = {"Transfer": _transfer}  # noqa: RUF012


_MOVER = _Mover()


def _mover(node: Node) -> Device:
    """A device that lists Transfer takes its copies from the host as part of its own work."""
    source, target = node.inputs[0].home, node.outputs[0].home
    if source is None and isinstance(target, Device) and target.implementation(node.op):
        return target
    return _MOVER


def insert_transfers(
    program: Program, devices: dict[Node, Device], results_stay: bool = False
) -> dict[Value, Value]:
    """Rewrite the nodes to use replicas in their own device's memory, and add them to `devices`.

    Outputs end where the first input is, unless they stay where they are made. What is changed in
    place ends where it began. Give the replicas of constants, each with its source: those are
    filled once.
    """
    uses = Uses(program)
    replicas: dict[Value, dict[Allocator | None, Value]] = {}
    current: dict[Value, list[Value]] = {}
    uploads: dict[Value, Value] = {}
    nodes: list[Node] = []

    def fetch(value: Value, home: Allocator | None) -> Value:
        storage = value.storage
        known = replicas.setdefault(storage, {storage.home: storage})
        valid = current.setdefault(storage, [storage])
        is_new = home not in known
        if is_new:
            known[home] = Value(
                f"{storage.name}@{home.name if home else 'host'}", storage.type, home=home
            )
        if (replica := known[home]) not in valid:
            is_fixed = storage not in uses.writer and storage not in uses.mutated
            if is_fixed and storage not in program.inputs and storage not in uses.results:
                uploads[replica] = storage
            else:
                inputs = [valid[0]] if is_new else [valid[0], replica]
                nodes.append(Node(replica.name, Transfer(), inputs, [replica]))
                devices[nodes[-1]] = _mover(nodes[-1])
            valid.append(replica)
        return value if replica is storage else replica.view(value.type)

    batches: defaultdict[object, list[Node]] = defaultdict(list)
    for node in program.nodes:
        batches[node.batch or node, devices[node]].append(node)
    for node in program.nodes:
        device = devices[node]
        home = None if device.has_host_memory else device
        # A batch's copies all come first, so that its nodes stay neighbours.
        for other in batches.pop((node.batch or node, device), ()):
            for value in other.inputs:
                if value.storage in current or value.storage not in uses.writer:
                    fetch(value, home)
        for value in node.outputs:
            if uses.writer.get(value.storage) is node:
                value.storage.home = home
        inputs, outputs = ([fetch(v, home) for v in side] for side in (node.inputs, node.outputs))
        for value, local in zip(node.outputs, outputs, strict=True):
            current[value.storage] = [local.storage]
        nodes.append(replace(node, inputs=inputs, outputs=outputs))
        devices[nodes[-1]] = device

    for storage in uses.mutated:
        if storage not in uses.writer:
            fetch(storage, storage.home)
    results_home = program.inputs[0].home if program.inputs else None
    program.outputs = [
        fetch(value, value.storage.home if results_stay else results_home)
        if value.storage in uses.writer
        else value
        for value in program.outputs
    ]
    program.nodes = nodes
    return uploads
