"""The CUDA device."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import xxhash

from oploom.devices.cuda.gpu import Gpu, open_gpu
from oploom.devices.cuda.launching import Entry
from oploom.devices.cuda.linear import choose_encoding, packed_type
from oploom.devices.cuda.memory import Memory
from oploom.devices.cuda.segment import Segment as CudaSegment
from oploom.devices.cuda.self_check import self_check
from oploom.devices.cuda.table import TABLE, cache_type
from oploom.errors import DeviceError
from oploom.graph import Node
from oploom.runtime import Device, Implementation, KernelContext, Segment
from oploom.runtime.device import PythonKernel
from oploom.tensor import Array, Encoded, TensorType, Weight

_SCRATCH_BYTES_PER_TOKEN = 512 << 10


class CudaDevice(Device):
    type = "cuda"
    operators: Mapping[str, Implementation | PythonKernel] = TABLE
    quants = ("none", "int8", "int4", "stored")
    has_host_memory = False
    queues_work = True

    def __init__(self, index: int = 0) -> None:
        self.ids = [index]
        self._opened: tuple[list[int], Gpu, Memory] | None = None
        self._check_lock = threading.RLock()
        self._is_checked = False

    @property
    def gpu(self) -> Gpu:
        return self._open()[0]

    @property
    def memory(self) -> Memory:
        return self._open()[1]

    @cached_property
    def signature(self) -> str:
        sources = sorted(Path(__file__).parent.rglob("*.py"))
        return f"cuda {xxhash.xxh3_64_hexdigest(b''.join(map(Path.read_bytes, sources)))}"

    @property
    def step_tokens(self) -> int:
        # Their activations take about a gigabyte in an 8B model, which a small card cannot spare.
        return 4096 if self.gpu.total_bytes > 20 << 30 else 1024

    def free_bytes(self) -> int:
        return self.gpu.free_bytes() - self.step_tokens * _SCRATCH_BYTES_PER_TOKEN

    def lower(self, node: Node, quant: str) -> list[Node]:
        entry = self.implementation(node.op)
        return entry.lower(node, quant) if isinstance(entry, Entry) and entry.lower else [node]

    def bind(self, contexts: Sequence[KernelContext]) -> Segment:
        """One graph, unless kernels in Python split it."""
        self._check_once()
        found = {
            id(each): self.implementation(each.node.operator) for each in contexts if each.node
        }
        entries = {key: entry for key, entry in found.items() if isinstance(entry, Entry)}
        in_python = super().bind
        return self.joined(
            [
                CudaSegment(*self._open(), list(run), entries) if is_ours else in_python(list(run))
                for is_ours, run in itertools.groupby(contexts, lambda each: id(each) in entries)
            ]
        )

    def weight_bytes(self, weight: Weight, quant: str) -> int:
        encoding = choose_encoding(quant, weight.encoding if isinstance(weight, Encoded) else None)
        return (packed_type(encoding, *weight.shape) if encoding else weight.type).nbytes

    def cache_type(self, pages: int, kv_heads: int, head_size: int) -> TensorType:
        return cache_type(pages, kv_heads, head_size)

    def allocate_bytes(self, size: int) -> int:
        return self.memory.allocate(size)

    def free(self, address: int) -> None:
        self.memory.free(address)

    def copy_from_host(self, address: int, data: Array) -> None:
        self.memory.copy_from_host(address, data)

    def copy_to_host(self, data: Array, address: int) -> None:
        self.memory.copy_to_host(data, address)

    def copy_within(self, target: int, source: int, size: int) -> None:
        self.memory.copy(target, source, size)

    def _check_once(self) -> None:
        with self._check_lock:
            if not self._is_checked:
                self._is_checked = True  # The check binds a plan too.
                try:
                    self_check(self)
                except BaseException:
                    self._is_checked = False
                    raise

    def _open(self) -> tuple[Gpu, Memory]:
        if self._opened is None:
            if len(self.ids) != 1:
                raise DeviceError(
                    f"{self.name} names several GPUs. Share a model between them with a map, "
                    'such as {"cuda:0": 1, "cuda:1": 1}.'
                )
            gpu = open_gpu(self.ids[0])
            self._opened = list(self.ids), gpu, Memory(gpu)
        if self._opened[0] != list(self.ids):
            raise DeviceError(f"This device is in use on another GPU, so it cannot be {self.name}.")
        return self._opened[1:]
