"""A lowered program with its memory: slots, kernel contexts and the segments that run them."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from oploom.errors import TensorError
from oploom.graph import Node, Program, Uses, Value
from oploom.graph.workspace import plan_workspace
from oploom.host.locks import ForkSafeLock
from oploom.host.memory import reserve
from oploom.runtime.context import KernelContext, KernelInfo, NodeInfo, leading_size
from oploom.runtime.device import Device, Segment
from oploom.runtime.slots import adjacent_slots, close_all
from oploom.tensor import Dim, Shape, Tensor


class Executable:
    """Calls from several threads take turns, as they share the workspace."""

    def __init__(self, program: Program, devices: Mapping[Node, Device]) -> None:
        self._program = program
        self._lock = ForkSafeLock()
        uses = Uses(program)
        self._changed = uses.mutated
        self._fresh = [value for value in uses.writer if value in uses.results]
        self._make_slots()
        self.contexts = [self._context(node, devices[node]) for node in program.nodes]
        placed = zip(program.nodes, self.contexts, strict=True)
        self._segments: list[Segment] | None = [
            device.bind([context for _, context in stretch])
            for device, stretch in itertools.groupby(placed, lambda pair: devices[pair[0]])
        ]

    def run(
        self,
        inputs: Sequence[Tensor],
        lengths: Mapping[Dim, int],
        seconds: list[float] | None = None,
    ) -> list[Tensor]:
        """Run on inputs of the program's types. The outputs are new, unless changed in place."""
        passed = dict(zip(self._program.inputs, inputs, strict=True))
        for value, tensor in passed.items():
            self._check_writable(value, tensor)
        for value in self._fresh:
            passed[value] = Tensor(np.empty(_shape(value, lengths), value.type.dtype))
        with self._lock:
            if self._segments is None:
                raise TensorError("The plan is closed.")
            try:
                for dim, length in lengths.items():
                    self._lengths[dim].set(length)
                for value, tensor in passed.items():
                    self._slots[value].set(tensor)
                for segment in self._segments:
                    segment(seconds)
                return [self._result(value, lengths) for value in self._program.outputs]
            finally:
                for value in passed:
                    self._slots[value].close()

    def close(self) -> None:
        with self._lock:
            self._segments = None
            close_all(self._slots.values())

    def _make_slots(self) -> None:
        program = self._program
        operands = [value for node in program.nodes for value in node.operands]
        values = [*program.inputs, *operands, *program.outputs]
        storages = dict.fromkeys(value.storage for value in values)
        sizes = dict.fromkeys(leading_size(value.type) for value in values)
        slots = iter(adjacent_slots(len(sizes) + len(storages)))
        self._lengths = {size: next(slots) for size in sizes}
        self._slots = {storage: next(slots) for storage in storages}
        for size, slot in self._lengths.items():
            slot.set(0 if isinstance(size, Dim) else size)

        workspace = plan_workspace(program)
        memory = np.asarray(reserve(workspace.size))
        for value, slot in self._slots.items():
            if value in workspace.offsets:
                start = memory[workspace.offsets[value] :]
                slot.set(Tensor.share(start, value.type.max_shape, value.type.dtype))
            elif value.data is not None:
                slot.set(Tensor(value.data))
                self._check_writable(value, slot.value)

    def _context(self, node: Node, device: Device) -> KernelContext:
        return KernelContext(
            inputs=[self._slots[value.storage] for value in node.inputs],
            outputs=[self._slots[value.storage] for value in node.outputs],
            node=NodeInfo(node.name, node.op, node.input_types, [v.type for v in node.outputs]),
            kernel=KernelInfo(node.op.name, device.type),
            lengths=self._lengths,
        )

    def _check_writable(self, value: Value, tensor: Tensor) -> None:
        if value in self._changed and not np.asarray(tensor).flags.writeable:
            raise TensorError(
                f"{value.name!r} is changed in place, so it must be writable and contiguous."
            )

    def _result(self, value: Value, lengths: Mapping[Dim, int]) -> Tensor:
        whole: Tensor = self._slots[value.storage].value
        return Tensor(np.asarray(whole).reshape(_shape(value, lengths))) if value.base else whole


def _shape(value: Value, lengths: Mapping[Dim, int]) -> Shape:
    dim = value.type.dim
    return (lengths[dim], *value.type.fixed_shape) if dim else value.type.shape
