"""An operation compiled for repeated calls."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oploom.errors import GraphError, TensorError
from oploom.graph import Graph, GraphBuilder, Operation, Value
from oploom.graph.flatten import flatten
from oploom.graph.signatures import input_names
from oploom.graph.workspace import plan_workspace
from oploom.host.locks import ForkSafeLock
from oploom.ops import Operator
from oploom.runtime.compiler import Lowered, lower
from oploom.runtime.constants import Store, compute_constants, remembering
from oploom.runtime.executable import Executable
from oploom.runtime.executor import Executor
from oploom.tensor import Dim, Tensor, TensorType

_KEPT_SIGNATURES = 16


class Plan:
    """Call it with the inputs that are not constants, in order.

    It is specialised to the types of its inputs when it first sees them. `dims` names inputs whose
    leading axis varies up to a limit: one specialisation serves all their lengths.
    """

    def __init__(
        self,
        operation: Operation,
        executor: Executor,
        *,
        constants: Mapping[str, Any] | None = None,
        quant: str = "none",
        dims: Mapping[str, Dim] | None = None,
        fusion: bool = True,
        store: Store | None = None,
    ) -> None:
        if not isinstance(operation, Operator | Graph):
            raise GraphError(f"{operation!r} is neither an operator nor a built graph.")
        executor.devices[0].check_quant(quant)
        self._operation = operation
        self._executor = executor
        self._constants = {name: _as_tensor(data) for name, data in (constants or {}).items()}
        self._quant = quant
        self._dims = dims or {}
        self._fusion = fusion
        self._store = store or remembering()
        self._lock = ForkSafeLock()
        self._free_inputs: dict[int, tuple[Graph, list[str]]] = {}
        self._executables: OrderedDict[tuple[TensorType, ...], Executable] = OrderedDict()

    def __call__(self, *inputs: Any) -> Any:
        """A Tensor, or a tuple of them if the operation has several outputs."""
        tensors = [_as_tensor(data) for data in inputs]
        types, lengths = self._signature(tensors)
        outputs = self.specialize(types).run(tensors, lengths)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def workspace_size(self, *inputs: Any) -> int:
        """The bytes that the intermediates take for inputs like these."""
        types, _ = self._signature([_as_tensor(data) for data in inputs])
        return plan_workspace(self.lower(types).program).size

    def lower(self, types: Sequence[TensorType]) -> Lowered:
        """The kernels for inputs of these types. Nothing is compiled, allocated or run."""
        graph, names = self._graph(len(types))
        values = {name: Value(name, each) for name, each in zip(names, types, strict=True)}
        for name, tensor in self._constants.items():
            values[name] = Value(name, tensor.type, data=np.asarray(tensor))
        program = flatten(graph, [values[name] for name in graph.inputs])
        return lower(program, self._executor, self._quant, self._fusion)

    def specialize(self, types: tuple[TensorType, ...]) -> Executable:
        """Compile for inputs of these types, unless that is done."""
        with self._lock:
            if (executable := self._executables.get(types)) is None:
                lowered = self.lower(types)
                compute_constants(lowered, self._store)
                executable = self._executables[types] = Executable(lowered.program, lowered.devices)
                if len(self._executables) > _KEPT_SIGNATURES:
                    self._executables.popitem(last=False)
            return executable

    def close(self) -> None:
        """Free the workspaces and whatever else the slots hold."""
        with self._lock:
            while self._executables:
                self._executables.popitem()[1].close()

    def _graph(self, count: int) -> tuple[Graph, list[str]]:
        """The operation as a graph, and the names of the `count` inputs that a call gives."""
        if count not in self._free_inputs:
            graph = _as_graph(self._operation, count + len(self._constants))
            if unknown := (self._constants.keys() | self._dims.keys()) - set(graph.inputs):
                raise GraphError(f"{graph.name} has no input named {min(unknown)!r}.")
            names = [name for name in graph.inputs if name not in self._constants]
            if len(names) != count:
                raise GraphError(f"{graph.name} takes ({', '.join(names)}), got {count} inputs.")
            self._free_inputs[count] = graph, names
        return self._free_inputs[count]

    def _signature(self, inputs: list[Tensor]) -> tuple[tuple[TensorType, ...], dict[Dim, int]]:
        types = []
        lengths: dict[Dim, int] = {}
        for name, tensor in zip(self._graph(len(inputs))[1], inputs, strict=True):
            shape: tuple[Any, ...] = tensor.shape
            if dim := self._dims.get(name):
                if not shape or shape[0] > dim.limit:
                    raise TensorError(f"{name!r} has shape {shape}; {dim} is at most {dim.limit}.")
                if lengths.setdefault(dim, shape[0]) != shape[0]:
                    raise TensorError(f"{name!r} has shape {shape}, but {dim} is {lengths[dim]}.")
                shape = (dim, *shape[1:])
            types.append(TensorType(shape, tensor.dtype))
        return tuple(types), lengths


def _as_graph(operation: Operation, count: int) -> Graph:
    if isinstance(operation, Graph):
        return operation
    inputs = input_names(operation, count)
    outputs = [f"{operation.name}.{i}" for i in range(operation.output_count)]
    if operation.in_place:
        outputs[:1] = inputs[:1]
    builder = GraphBuilder(operation.name, inputs, outputs)
    builder.add(operation, inputs, outputs)
    return builder.build()


def _as_tensor(data: Any) -> Tensor:
    if isinstance(data, Tensor):
        return data
    if isinstance(data, np.ndarray) and not data.flags.c_contiguous:
        copy = Tensor.copy(data)
        # A change in place would not reach the caller's array, so it is refused.
        frozen = np.asarray(copy)
        frozen.flags.writeable = False
        return Tensor(frozen)
    return Tensor.share(data)
