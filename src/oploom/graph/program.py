"""A graph once its types are known: a flat list of nodes, which passes rewrite."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from oploom.ops import Operator
from oploom.tensor import Array, TensorType


@dataclass(eq=False, slots=True)
class Value:
    """A tensor of a program. A view has a `base`; one bound at compile time has `data`."""

    name: str
    type: TensorType
    base: Value | None = None
    data: Array | None = None

    @property
    def storage(self) -> Value:
        """The value that owns this one's memory."""
        return self.base or self


@dataclass(eq=False, slots=True)
class Node:
    """One use of an operator. What it changes in place is both an input and an output."""

    name: str
    op: Operator
    inputs: list[Value]
    outputs: list[Value]

    @classmethod
    def infer(cls, name: str, op: Operator, inputs: Sequence[Value]) -> Node:
        """A node with new outputs of the types that `op` gives."""
        inferred = op.infer_shape(*(value.type for value in inputs))
        types = [inferred] if isinstance(inferred, TensorType) else inferred
        outputs = [Value(f"{name}:{op.name}.{i}", each) for i, each in enumerate(types)]
        if op.in_place:
            outputs[0] = inputs[0]
        return cls(name, op, list(inputs), outputs)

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


class Uses:
    """Who writes and who reads each storage of a program. It is stale once the nodes change."""

    def __init__(self, program: Program) -> None:
        self.writer: dict[Value, Node] = {}
        self.readers: defaultdict[Value, list[Node]] = defaultdict(list)
        self.mutated: set[Value] = set()
        self.results = {value.storage for value in program.outputs}
        for node in program.nodes:
            read = {value.storage for value in node.inputs}
            for storage in read:
                self.readers[storage].append(node)
            for value in node.outputs:
                if value.storage in read:
                    self.mutated.add(value.storage)
                else:
                    self.writer[value.storage] = node

    def is_movable(self, node: Node) -> bool:
        """Whether the node gives the same result wherever it runs, once its inputs exist."""
        return not any(value.storage in self.mutated for value in node.operands)

    def is_private(self, value: Value, *readers: Node) -> bool:
        """Whether nothing but `readers` ever sees the value."""
        storage = value.storage
        return storage not in self.results and all(n in readers for n in self.readers[storage])
