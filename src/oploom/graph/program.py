"""A graph once its types are known: a flat list of nodes, which passes rewrite."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from oploom.errors import TensorError
from oploom.ops import Operator
from oploom.tensor import Allocator, Tensor, TensorType, as_types


@dataclass(eq=False, slots=True)
class Value:
    """A tensor of a program. A view has a `base`; one bound at compile time has `data`.

    `home` is the device whose memory holds it, or None for the host.
    """

    name: str
    type: TensorType
    base: Value | None = None
    data: Tensor | None = None
    home: Allocator | None = None
    is_derived_constant: bool = False
    is_pinned: bool = False
    decoded_by: Node | None = None
    """The node that makes it of quantized blocks, whose inputs a kernel may read instead."""

    @property
    def is_constant(self) -> bool:
        return self.storage.data is not None or self.storage.is_derived_constant

    def view(self, described: TensorType) -> Value:
        return Value(self.name, described, base=self.storage)

    @property
    def storage(self) -> Value:
        """The value that owns this one's memory."""
        return self.base or self


@dataclass(eq=False, slots=True)
class Node:
    """One use of an operator. What it changes in place is both an input and an output.

    Neighbours that have the same `batch` are independent, so a device may run them at once.
    """

    name: str
    op: Operator
    inputs: list[Value]
    outputs: list[Value]
    layer: int | None = None
    batch: object = None

    @classmethod
    def infer(
        cls, name: str, op: Operator, inputs: Sequence[Value], layer: int | None = None
    ) -> Node:
        """A node with new outputs of the types that `op` gives."""
        inferred = op.infer_shape(*(v.type if op.sees_capacity else v.type.dense for v in inputs))
        try:
            types = as_types(inferred)
        except TensorError:
            types = None
        if types is None or len(types) != op.output_count:
            raise TensorError(
                f"{op.name}.infer_shape must give {op.output_count} TensorType, not {inferred!r}."
            )
        derived = all(value.is_constant for value in inputs)
        outputs = [
            Value(f"{name}:{op.name}.{i}", each, is_derived_constant=derived)
            for i, each in enumerate(types)
        ]
        if op.in_place:
            changed = inputs[0]
            if types[0].dtype != changed.type.dtype or types[0].nbytes > changed.type.nbytes:
                raise TensorError(f"{op.name} cannot turn {changed.type} into {types[0]} in place.")
            is_same = types[0].shape == changed.type.shape
            outputs[0] = changed if is_same else changed.view(types[0])
        return cls(name, op, list(inputs), outputs, layer)

    @property
    def input_types(self) -> list[TensorType]:
        return [value.type for value in self.inputs]

    @property
    def operands(self) -> list[Value]:
        return [*self.inputs, *self.outputs]


@dataclass(slots=True)
class Program:
    """Nodes in the order that they run. `inputs` are those given with each call."""

    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]
    reshaped: dict[Value, TensorType] = field(default_factory=dict)
    """The inputs whose shape the program changes, and the types that they end with."""


class Uses:
    """Who writes and who reads each storage of a program. It is stale once the nodes change."""

    def __init__(self, program: Program) -> None:
        self.writer: dict[Value, Node] = {}
        self.readers: defaultdict[Value, list[Node]] = defaultdict(list)
        self.mutated: defaultdict[Value, list[int]] = defaultdict(list)
        """The positions of the nodes that change a storage which already holds something."""
        self.position = {node: position for position, node in enumerate(program.nodes)}
        self.results = {value.storage for value in program.outputs}
        for position, node in enumerate(program.nodes):
            read = {value.storage for value in node.inputs}
            for storage in read:
                self.readers[storage].append(node)
            for storage in (value.storage for value in node.outputs):
                if storage in read or storage in self.writer:
                    self.mutated[storage].append(position)
                else:
                    self.writer[storage] = node

    def is_movable(self, node: Node) -> bool:
        """Whether the node gives the same result wherever it runs, once its inputs exist."""
        return not any(value.storage in self.mutated for value in node.operands)

    def can_move(self, node: Node, to: Node) -> bool:
        """Whether its inputs are the same there. It must change nothing in place itself."""
        start, stop = self.position[node], self.position[to]
        passed = range(start, stop) if start < stop else range(stop, start + 1)
        changes = (self.mutated.get(value.storage, ()) for value in node.inputs)
        return not any(position in passed for positions in changes for position in positions)

    def is_private(self, value: Value, *readers: Node) -> bool:
        """Whether nothing but `readers` ever sees the value."""
        storage = value.storage
        return storage not in self.results and all(n in readers for n in self.readers[storage])

    def feeder(self, value: Value, reader: Node) -> Node | None:
        """The node that makes `value`, if only `reader` sees it before it is overwritten."""
        if value not in self.writer or self.readers[value][0] is not reader:
            return None
        is_overwritten = self.position[reader] in self.mutated.get(value, ())
        return self.writer[value] if is_overwritten or self.is_private(value, reader) else None
