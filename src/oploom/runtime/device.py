"""What a device must do to take part in a plan."""

import ctypes
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TypeAlias

import numpy as np

from oploom.errors import DeviceError
from oploom.graph import Node
from oploom.host.memory import reserve
from oploom.ops import Operator
from oploom.ops.paged import plain_cache_type
from oploom.runtime.context import KernelContext
from oploom.tensor import Array, Tensor, TensorType, Weight, address_of

Segment: TypeAlias = Callable[[list[float] | None], None]
"""Runs some kernels. Given a list, it adds the seconds that each took."""
PythonKernel: TypeAlias = Callable[[KernelContext], object]

_host_blocks: dict[int, Array] = {}


@dataclass(frozen=True, slots=True)
class Implementation:
    """An entry of a device's table: `run` fills the outputs of a context."""

    run: PythonKernel | None = None
    can_run: Callable[[Node], bool] = lambda node: True
    takes_strides: Callable[[Node, int], bool] = lambda node, position: False
    """Whether an input may have gaps from reserved room. If not, the plan passes a copy."""


class Device:
    """A type, a table of operators and, unless it shares the host's, four calls for its memory.

    That is all that a device needs. One that compiles kernels also overrides `lower` and `bind`.
    """

    type: str
    operators: Mapping[str, Implementation | PythonKernel] = MappingProxyType({})
    ids: Sequence[int] = ()
    threads: int = 1
    quants: tuple[str, ...] = ("none",)
    """The weight formats that it offers, its choice for models first."""
    has_host_memory = True
    queues_work = False
    """Whether a segment returns before its kernels have run. Copies to the host wait for them."""

    @property
    def name(self) -> str:
        return f"{self.type}:{','.join(map(str, self.ids))}" if self.ids else self.type

    @property
    def step_tokens(self) -> int:
        """The most tokens that one step of a model should hold."""
        return 512

    def free_bytes(self) -> int | None:
        """What weights and a KV cache may take of its own memory, if it knows."""
        return None

    @property
    def signature(self) -> str:
        """Changes whenever constants that this device has prepared would."""
        return self.type

    def __repr__(self) -> str:
        return f"<Device {self.name}>"

    def implementation(self, op: Operator) -> Implementation | None:
        entry = self.operators.get(op.name)
        return Implementation(entry) if callable(entry) else entry

    def can_run(self, node: Node) -> bool:
        """Whether it has a kernel for this operator on these types. It has no side effects."""
        entry = self.implementation(node.op)
        return entry is not None and entry.can_run(node)

    def lower(self, node: Node, quant: str) -> list[Node]:
        """The kernels that compute the node's outputs.

        Those that read only constants, such as one that packs weights, run once, at compile time.
        """
        return [node]

    def bind(self, contexts: Sequence[KernelContext]) -> Segment:
        """A call that runs these kernels in order, on whatever their slots then hold."""
        kernels = [(self._kernel(context), context) for context in contexts]

        def run_all(seconds: list[float] | None) -> None:
            for kernel, context in kernels:
                start = time.perf_counter()
                kernel(context)
                if seconds is not None:
                    seconds.append(time.perf_counter() - start)

        return run_all

    @staticmethod
    def joined(parts: Sequence[Segment]) -> Segment:
        def run_all(seconds: list[float] | None) -> None:
            for part in parts:
                part(seconds)

        return parts[0] if len(parts) == 1 else run_all

    def weight_bytes(self, weight: Weight, quant: str) -> int:
        """The memory that a Linear's weight takes here."""
        return weight.type.nbytes

    def cache_type(self, pages: int, kv_heads: int, head_size: int) -> TensorType:
        """The cache that its paged operators use."""
        return plain_cache_type(pages, kv_heads, head_size)

    def allocate(self, wanted: TensorType, sparse: bool = False) -> Tensor:
        """A tensor that is freed with its last reference. A `sparse` one may stay mostly unused."""
        if not self.has_host_memory:
            return Tensor.empty(wanted, self)
        return Tensor(np.asarray(reserve(wanted.nbytes, sparse))).carve(0, wanted)

    def allocate_bytes(self, size: int) -> int:
        """The address of new memory, aligned to 64 bytes. `size` may be 0."""
        self._require_host_memory("allocate_bytes")
        block = np.asarray(reserve(max(size, 1)))
        _host_blocks[address_of(block)] = block
        return address_of(block)

    def free(self, address: int) -> None:
        self._require_host_memory("free")
        if _host_blocks.pop(address, None) is None:
            raise DeviceError(f"The {self.name} device has no allocation at {address:#x}.")

    def copy_from_host(self, address: int, data: Array) -> None:
        """`data` is a contiguous array of bytes, and `address` may lie inside an allocation."""
        self._require_host_memory("copy_from_host")
        ctypes.memmove(address, data.tobytes(), data.nbytes)

    def copy_to_host(self, data: Array, address: int) -> None:
        self._require_host_memory("copy_to_host")
        copied = np.frombuffer(ctypes.string_at(address, data.nbytes), data.dtype)
        data[...] = copied.reshape(data.shape)

    def copy_within(self, target: int, source: int, size: int) -> None:
        """Between two of its own addresses."""
        self.copy_to_host(data := np.empty(size, np.uint8), source)
        self.copy_from_host(target, data)

    def _require_host_memory(self, call: str) -> None:
        if not self.has_host_memory:
            raise self._lacks(call)

    def _kernel(self, context: KernelContext) -> PythonKernel:
        assert context.node is not None
        entry = self.implementation(context.node.operator)
        if entry is None or entry.run is None:
            raise self._lacks(f"a kernel for {context.node.op_type}")
        return entry.run

    def _lacks(self, what: str) -> DeviceError:
        return DeviceError(f"The {self.name} device does not define {what}.")
