"""A lowered program with its memory: slots, kernel contexts and the segments that run them."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from oploom.errors import GraphError, TensorError
from oploom.graph import Node, Program, Uses, Value
from oploom.graph.workspace import plan_workspace
from oploom.host.locks import ForkSafeLock
from oploom.host.memory import reserve
from oploom.runtime.context import KernelContext, KernelInfo, NodeInfo, leading_size
from oploom.runtime.device import Device
from oploom.runtime.slots import Slot, adjacent_slots, close_all, take_back
from oploom.tensor import UINT8, Dim, Tensor, TensorType


class Executable:
    """Calls from several threads take turns, as they share the workspace."""

    def __init__(self, program: Program, devices: Mapping[Node, Device]) -> None:
        self._lock = ForkSafeLock()
        self._is_closed = False
        self._lent: list[Tensor] | None = None
        self._make_slots(program)
        self.contexts = [self._context(node, devices[node]) for node in program.nodes]
        slots = [*self._slots.values(), *(context.state for context in self.contexts)]
        self._teardown = weakref.finalize(self, close_all, slots)
        self._teardown.atexit = False  # Another thread may still be inside a kernel then.
        placed = zip(program.nodes, self.contexts, strict=True)
        self._segments = [
            device.bind([context for _, context in stretch])
            for device, stretch in itertools.groupby(placed, lambda pair: devices[pair[0]])
        ]

        uses = Uses(program)
        for storage in uses.mutated:
            if storage.data is not None:
                _check_writable(storage, storage.data)
        self._fresh = [value for value in uses.writer if value in uses.results]
        self._passed = [self._slots[value] for value in [*program.inputs, *self._fresh]]
        self._changed = {i: v for i, v in enumerate(program.inputs) if v in uses.mutated}
        self._reshaped = {program.inputs.index(v): new for v, new in program.reshaped.items()}
        # What each result is, unless it is simply the tensor in its slot.
        self._results = [
            (
                self._slots[v.storage],
                None if v.type == program.reshaped.get(v.storage, v.storage.type) else v.type,
            )
            for v in program.outputs
        ]

    def run(
        self,
        inputs: Sequence[Tensor],
        lengths: Mapping[Dim, int],
        seconds: list[float] | None = None,
    ) -> list[Tensor]:
        """Run on inputs of the program's types. The outputs are new, unless changed in place."""
        tensors = list(inputs)
        if self._changed:
            self._separate(tensors)
        for value in self._fresh:
            tensors.append(Tensor.empty(_now(value.type, lengths), value.home))
        with self._lock:
            try:
                self._execute(tensors, [(self._lengths[d], n) for d, n in lengths.items()], seconds)
                for position, described in self._reshaped.items():
                    inputs[position].become(inputs[position].described_as(described))
                return [
                    slot.value.described_as(_now(view, lengths)) if view else slot.value
                    for slot, view in self._results
                ]
            finally:
                self._lent = None
                take_back(self._passed)

    def bind(
        self, inputs: Sequence[Tensor], longest: Mapping[Dim, int]
    ) -> tuple[Callable[..., None], list[Tensor]]:
        """A function of each Dim's length that runs on these inputs, and the outputs it fills."""
        if self._changed or [slot for slot, _ in self._results] != self._passed[len(inputs) :]:
            raise GraphError("Only a plan that gives new tensors and changes none can be bound.")
        outputs = [Tensor.empty(_now(value.type, longest), value.home) for value in self._fresh]
        tensors, limits = [*inputs, *outputs], list(longest.values())
        slots = [self._lengths[dim] for dim in longest]

        def run(*lengths: int) -> None:
            for length, limit in zip(lengths, limits, strict=True):
                if not 0 <= length <= limit:
                    raise TensorError(f"The lengths {lengths} do not fit in {dict(longest)}.")
            with self._lock:
                self._execute(tensors, zip(slots, lengths, strict=True), None)

        return run, outputs

    def close(self) -> None:
        """Run the deleters of all slots. That also happens when the executable is dropped."""
        with self._lock:
            self._is_closed = True
            self._teardown()

    def _execute(
        self,
        tensors: list[Tensor],
        lengths: Iterable[tuple[Slot, int]],
        seconds: list[float] | None,
    ) -> None:
        if self._is_closed:
            raise GraphError("The plan is closed.")
        if tensors is not self._lent:
            self._lent = None
            for position, slot in enumerate(self._passed):
                slot.lend(tensors[position], tensors[position].data_ptr)
            self._lent = tensors
        for slot, length in lengths:
            slot.lend(length, length)
        for segment in self._segments:
            segment(seconds)

    def _separate(self, tensors: list[Tensor]) -> None:
        """Kernels take their inputs to be apart, so copy those that overlap one that is changed."""
        addresses = [tensor.data_ptr for tensor in tensors]
        for position, value in self._changed.items():
            _check_writable(value, tensors[position])
        sizes, reaching = [tensor.memory_bytes for tensor in tensors], list[int]()
        for later in sorted(range(len(tensors)), key=addresses.__getitem__):
            start = addresses[later]
            reaching = [i for i in reaching if addresses[i] <= start < addresses[i] + sizes[i]]
            for earlier in reaching if sizes[later] else ():
                written = {earlier, later} & self._changed.keys()
                if written and tensors[earlier].device is tensors[later].device:
                    if len(written) == 2:
                        names = " and ".join(repr(self._changed[i].name) for i in written)
                        raise TensorError(f"{names} are both changed in place, but share memory.")
                    read = later if earlier in written else earlier
                    tensors[read] = tensors[read].copied_to(tensors[read].device)
                    addresses[read] = tensors[read].data_ptr
            reaching.append(later)

    def _make_slots(self, program: Program) -> None:
        operands = [value for node in program.nodes for value in node.operands]
        values = [*program.inputs, *operands, *program.outputs]
        storages = dict.fromkeys(value.storage for value in values)
        sizes = dict.fromkeys(leading_size(value.type) for value in values)
        slots = iter(adjacent_slots(len(sizes) + len(storages)))
        self._lengths = {size: next(slots) for size in sizes}
        self._slots = {storage: next(slots) for storage in storages}
        for size, slot in self._lengths.items():
            slot.set(0 if isinstance(size, Dim) else size)
        for value, slot in self._slots.items():
            if value.data is not None:
                slot.set(value.data)
        self.workspace_bytes = 0
        for home in {value.home for value in storages}:
            workspace = plan_workspace(program, home)
            self.workspace_bytes += workspace.size
            if home and workspace.offsets:
                memory = Tensor.empty(TensorType((workspace.size,), UINT8), home)
            elif workspace.offsets:
                memory = Tensor(np.asarray(reserve(workspace.size)))
            for value, offset in workspace.offsets.items():
                self._slots[value].set(memory.carve(offset, value.type))

    def _context(self, node: Node, device: Device) -> KernelContext:
        outputs = [value.type for value in node.outputs]
        return KernelContext(
            inputs=[self._slots[value.storage] for value in node.inputs],
            outputs=[self._slots[value.storage] for value in node.outputs],
            node=NodeInfo(node.name, node.op, node.input_types, outputs, node.layer, node.batch),
            kernel=KernelInfo(node.op.name, device.type),
            lengths=self._lengths,
        )


def _check_writable(value: Value, tensor: Tensor) -> None:
    if not tensor.device and not tensor.numpy().flags.writeable:
        raise TensorError(
            f"{value.name!r} is changed in place, so it must be writable and contiguous, "
            "not read-only or a strided view."
        )


def _now(described: TensorType, lengths: Mapping[Dim, int]) -> TensorType:
    dim = described.dim
    return described.with_shape(lengths[dim], *described.fixed_shape) if dim else described
