"""The passes that take a program to kernels on devices, in order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from oploom.graph import Node, Program, Uses, Value
from oploom.graph.blocks import decode_late, widen_blocks
from oploom.graph.fusion import fuse
from oploom.graph.pruning import drop_unused, gather_early
from oploom.ops.movement import Copy, Overwrite
from oploom.runtime.device import Device
from oploom.runtime.guards import CheckIndices, guard_indices
from oploom.runtime.numpy_device import NumpyDevice
from oploom.runtime.placement import Placer
from oploom.runtime.transfers import Transfer, insert_transfers

_HOST = NumpyDevice()


@dataclass(frozen=True, slots=True)
class Lowered:
    """Kernels and where they run. `setup` runs once, for constants; `program` with every call."""

    written: list[Node]
    """The nodes before any pass."""
    fused: dict[Node, Device]
    """The nodes after the passes that know no kernels."""
    setup: list[Node]
    program: Program
    devices: dict[Node, Device]
    origins: dict[Node, Node]
    """The fused node that each kernel of the program is a part of."""
    uploads: dict[Value, Value]
    """Constants in a device's memory, each with the one that it copies."""


def lower(
    program: Program,
    placer: Placer,
    quant: str,
    fusion: bool,
    quant_of: Mapping[str, str],
    results_stay: bool,
) -> Lowered:
    """`quant_of` overrides `quant` for the nodes that read the values that it names."""
    written = list(program.nodes)
    layers = 1 + max((node.layer or 0 for node in written), default=0)

    def place(node: Node) -> Device:
        # Indices are checked whatever the caller's choice of devices.
        if isinstance(node.op, CheckIndices):
            return placer.first_to_accept([node], layers) or _HOST
        return placer.place([node], layers)

    def place_copy(node: Node, user: Device) -> Device:
        """A copy that closes or restores gaps runs beside the kernel that needs it, if it can."""
        for device in [user, *(each for each in placer.devices if each.has_host_memory)]:
            entry = device.implementation(node.op)
            if entry and device.can_run(node) and entry.takes_strides(node, 0):
                return device
        return _HOST

    def is_runnable(fused: Node, parts: list[Node]) -> bool:
        """Fusion must neither move work to another device nor join two layers' devices."""
        device = placer.first_to_accept([fused], layers)
        return device is not None and all(
            placer.first_to_accept([p], layers) is device for p in parts
        )

    decode_late(program)
    drop_unused(program)
    if quant != "none":
        widen_blocks(program)
    if fusion:
        fuse(program, is_runnable)
    gather_early(program)
    checked = guard_indices(program)
    fused: dict[Node, Device] = {}
    for node in program.nodes:
        device = place(node)
        for part in _without_gaps(node, device):
            fused[part] = device if part.op is node.op else place_copy(part, device)

    origins: dict[Node, Node] = {}
    for node, device in fused.items():
        wanted = next((quant_of[v.name] for v in node.inputs if v.name in quant_of), quant)
        kernels = device.lower(node, wanted if wanted in device.quants else "none")
        if len(kernels) > 1:  # They may depend on each other.
            kernels = [replace(k, batch=None) if k.batch is node.batch else k for k in kernels]
        origins |= dict.fromkeys(kernels, node)
    devices = {kernel: fused[node] for kernel, node in origins.items()}
    program.nodes = list(origins)
    setup = _take_constant_nodes(program, checked)

    uploads: dict[Value, Value] = {}
    homes = (value.storage.home for node in program.nodes for value in node.inputs)
    if any(homes) or not all(device.has_host_memory for device in devices.values()):
        before = list(program.nodes)
        uploads = insert_transfers(program, devices, results_stay)
        kept = (node for node in program.nodes if not isinstance(node.op, Transfer))
        origins = {new: origins[old] for new, old in zip(kept, before, strict=True)}
    return Lowered(written, fused, setup, program, devices, origins, uploads)


def _without_gaps(node: Node, device: Device) -> Iterator[Node]:
    """The node, on contiguous copies of the reserved tensors that its kernel cannot take."""
    entry, inputs = device.implementation(node.op), list(node.inputs)
    for position, value in enumerate(node.inputs):
        is_taken = node.op.sees_capacity or (entry and entry.takes_strides(node, position))
        if not value.type.is_contiguous and not is_taken:
            yield (copy := Node.infer(value.name, Copy(), [value], node.layer))
            inputs[position] = copy.outputs[0]
    if inputs == node.inputs:
        yield node
        return
    # Unlike `in_place`, this also finds a fused node that writes over its residual.
    copies = dict(zip((value.storage for value in node.inputs), inputs, strict=True))
    changed = [
        out for out in node.outputs if copies.get(out.storage, out).storage is not out.storage
    ]
    outputs = [copies[v.storage].view(v.type.dense) if v in changed else v for v in node.outputs]
    yield replace(node, inputs=inputs, outputs=outputs, batch=None)
    for value, result in zip(node.outputs, outputs, strict=True):
        if value in changed:
            yield Node(node.name, Overwrite(), [value, result], [value], node.layer)


def _take_constant_nodes(program: Program, checked: set[Value]) -> list[Node]:
    """Remove and return the nodes that read nothing but bound tensors which never change."""
    uses = Uses(program)
    constant: dict[Node, None] = {}

    def is_known(storage: Value) -> bool:
        # Indices are checked only when the plan is called.
        is_fixed = storage.data is not None or uses.writer.get(storage) in constant
        return is_fixed and storage not in checked

    for node in program.nodes:
        if (
            all(is_known(value.storage) for value in node.inputs)
            and not any(out.type.dim or out.storage in uses.results for out in node.outputs)
            and uses.is_movable(node)
        ):
            constant[node] = None
    program.nodes = [node for node in program.nodes if node not in constant]
    return list(constant)
