"""An operation compiled for repeated calls."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from oploom.errors import GraphError
from oploom.graph import Graph, GraphBuilder, Node, Operation, Program, Value
from oploom.graph.builder import as_operation
from oploom.graph.flatten import Argument, flatten, leaves
from oploom.graph.signatures import input_names
from oploom.graph.workspace import plan_workspace
from oploom.host.locks import ForkSafeLock
from oploom.runtime.arguments import collect, declare, with_dim
from oploom.runtime.compiler import Lowered, lower
from oploom.runtime.constants import Store, compute_constants, is_described_whole, remembering
from oploom.runtime.executable import Executable
from oploom.runtime.placement import Placer
from oploom.tensor import Dim, Tensor, TensorList

_KEPT_SIGNATURES = 16

Signature = tuple[Hashable, ...]


@dataclass(frozen=True, slots=True)
class Specialized:
    lowered: Lowered
    executable: Executable
    list_lengths: list[int | None]
    """For each output that is a list, its length."""


class Plan:
    """Call it with the inputs that are not constants, in order.

    It is specialised to the types of its inputs when it first sees them. `dims` names inputs whose
    leading axis varies up to a limit: one specialisation serves all their lengths. One whose
    workspace has more bytes than `largest_kept` lasts only for its call. `quant_of` gives some
    constants another format than `quant`. With `results_stay`, none leaves the device that made it.
    """

    def __init__(
        self,
        operation: Any,
        placer: Placer,
        *,
        constants: Mapping[str, Any] | None = None,
        quant: str = "none",
        quant_of: Mapping[str, str] | None = None,
        dims: Mapping[str, Dim] | None = None,
        fusion: bool = True,
        store: Store | None = None,
        largest_kept: float = math.inf,
        results_stay: bool = False,
    ) -> None:
        self.operation = as_operation(operation)
        if quant != "none":
            placer.offering(quant)
        self._constants: dict[str, tuple[Hashable, list[Tensor]]] = {}
        for name, data in (constants or {}).items():
            tensors: list[Tensor] = []
            self._constants[name] = collect(data, tensors), tensors
        self._lower = partial(
            lower,
            placer=placer,
            quant=quant,
            fusion=fusion,
            quant_of=quant_of or {},
            results_stay=results_stay,
        )
        self._dims = dict(dims or {})
        self._largest_kept = largest_kept
        self._store = store
        self._in_memory = remembering()
        self._uploaded: dict[Any, Tensor] = {}
        self._lock = ForkSafeLock()
        self._graphs: dict[int, tuple[Graph, list[str]]] = {}
        self._specialized: dict[Signature, Specialized] = {}

    def __call__(self, *inputs: Any, seconds: list[float] | None = None) -> Any:
        """A Tensor or a TensorList, or a tuple of them if the operation has several outputs.

        A list given as `seconds` gets the time of each node of `prepare(...).lowered.program`.
        """
        signature, tensors, lengths = self._read(inputs)
        ready = self._specialized.get(signature) or self._specialize(signature)
        results = ready.executable.run(tensors, lengths, seconds)
        if ready.list_lengths == [None]:
            return results[0]
        outputs = tuple(_regroup(results, ready.list_lengths))
        return outputs[0] if len(outputs) == 1 else outputs

    def bind(self, *inputs: Any) -> tuple[Callable[..., None], list[Tensor]]:
        """For calls that must be cheap: a function that runs on these very inputs, and its outputs.

        The function takes a length for each Dim, in the order in which the inputs first have them,
        and reads so many rows. Each call overwrites the first rows of the outputs.
        """
        signature, tensors, longest = self._read(inputs)
        return self._specialize(signature).executable.bind(tensors, longest)

    def prepare(self, *inputs: Any) -> Specialized:
        """Compile for inputs like these, without running."""
        return self._specialize(self._read(inputs)[0])

    def program(self, *inputs: Any) -> Program:
        """The nodes for inputs like these, before any pass."""
        return self._flatten(self._read(inputs)[0])[0]

    def infer_shape(self, *inputs: Any) -> Any:
        """What a call would give, with a TensorType for each tensor."""
        outputs = self._flatten(self._read(inputs)[0])[1]
        types = [[v.type for v in out] if isinstance(out, list) else out.type for out in outputs]
        return types[0] if len(types) == 1 else tuple(types)

    def workspace_size(self, *inputs: Any) -> int:
        """The bytes that the intermediates take for inputs like these. Nothing runs."""
        program = self._lower(self.program(*inputs)).program
        homes = {value.storage.home for node in program.nodes for value in node.outputs}
        return sum(plan_workspace(program, home).size for home in homes)

    def close(self) -> None:
        """Free the workspaces and whatever else the slots hold."""
        with self._lock:
            self._uploaded.clear()
            while self._specialized:
                self._specialized.popitem()[1].executable.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self, inputs: tuple[Any, ...]) -> tuple[Signature, list[Tensor], dict[Dim, int]]:
        tensors: list[Tensor] = []
        lengths: dict[Dim, int] = {}
        keys = [collect(data, tensors) for data in inputs]
        if self._dims:
            for i, name in enumerate(self._graph(len(inputs))[1]):
                if dim := self._dims.get(name):
                    keys[i] = with_dim(name, keys[i], dim, lengths)
        return tuple(keys), tensors, lengths

    def _specialize(self, signature: Signature) -> Specialized:
        with self._lock:
            if (ready := self._specialized.get(signature)) is None:
                program, outputs = self._flatten(signature)
                lowered = self._lower(program)
                store = self._store if is_described_whole(lowered) else None
                compute_constants(lowered, store or self._in_memory, self._uploaded)
                lengths = [len(out) if isinstance(out, list) else None for out in outputs]
                ready = Specialized(lowered, Executable(lowered.program, lowered.devices), lengths)
                if ready.executable.workspace_bytes > self._largest_kept:
                    return ready
                if len(self._specialized) == _KEPT_SIGNATURES:
                    del self._specialized[next(iter(self._specialized))]
                self._specialized[signature] = ready
            return ready

    def _flatten(self, signature: Signature) -> tuple[Program, list[Any]]:
        graph, names = self._graph(len(signature))
        nodes: list[Node] = []
        inputs: list[Value] = []
        given: dict[str, Argument] = {
            name: declare(name, key, inputs, nodes)
            for name, key in zip(names, signature, strict=True)
        }
        for name, (key, tensors) in self._constants.items():
            bound: list[Value] = []
            given[name] = declare(name, key, bound, nodes)
            for value, tensor in zip(bound, tensors, strict=True):
                # A snapshot, so that a later `to` or `reserve` cannot take the memory away.
                value.data = tensor.described_as(value.type)
        for node in nodes:
            node.outputs[0].is_derived_constant = node.inputs[0].is_constant

        own_nodes, final = flatten(graph, [given[name] for name in graph.inputs])
        outputs = [final[name] for name in graph.outputs]
        program = Program(inputs, list(leaves(outputs)), nodes + own_nodes)
        for name in graph.inputs:
            for start, end in zip(leaves(given[name]), leaves(final[name]), strict=True):
                if start.type != end.type and start.is_constant:
                    raise GraphError(f"{name!r} changes shape, so it cannot be a constant.")
                if start.type != end.type:
                    program.reshaped[start] = end.type
        return program, outputs

    def _graph(self, count: int) -> tuple[Graph, list[str]]:
        """The operation as a graph, and the names of the `count` inputs that a call gives."""
        if count not in self._graphs:
            graph = _as_graph(self.operation, count + len(self._constants))
            if unknown := (self._constants.keys() | self._dims.keys()) - set(graph.inputs):
                raise GraphError(
                    f"{graph.name} has no input named {min(unknown)!r}, only {list(graph.inputs)}."
                )
            names = [name for name in graph.inputs if name not in self._constants]
            if len(names) != count:
                raise GraphError(f"{graph.name} takes ({', '.join(names)}), got {count} inputs.")
            self._graphs[count] = graph, names
        return self._graphs[count]


def _as_graph(operation: Operation, count: int) -> Graph:
    if isinstance(operation, Graph):
        return operation
    inputs = input_names(operation, count)
    outputs = [operation.name, *(f"{operation.name}.{i}" for i in range(1, operation.output_count))]
    if operation.in_place:
        outputs[:1] = inputs[:1]
    builder = GraphBuilder(operation.name, inputs, outputs)
    builder.add(operation, inputs, outputs)
    return builder.build()


def _regroup(results: list[Tensor], list_lengths: list[int | None]) -> Iterator[Any]:
    each = iter(results)
    for length in list_lengths:
        yield next(each) if length is None else TensorList([next(each) for _ in range(length)])
