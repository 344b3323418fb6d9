"""What an inspection finds, as plain data that holds on to no tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

from oploom.devices.cpu.limits import Limits


@dataclass(frozen=True, slots=True)
class Vertex:
    """A node, or the nodes of a batch, which run as one."""

    name: str
    operator: str
    layer: int | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    sources: tuple[int, ...]
    """The positions of the vertices whose results it reads."""
    node_count: int
    device: str | None = None


@dataclass(frozen=True, slots=True)
class Work:
    """The least that a node must do. A multiply and its add are two operations."""

    operations: int = 0
    bytes: int = 0
    is_int8: bool = False

    @staticmethod
    def total(parts: Sequence["Work | None"]) -> "Work | None":
        known = [part for part in parts if part is not None]
        if len(known) < len(parts):
            return None
        return Work(
            sum(part.operations for part in known),
            sum(part.bytes for part in known),
            all(part.is_int8 for part in known),
        )


@dataclass(frozen=True, slots=True)
class KernelTime:
    name: str
    seconds: float


@dataclass(frozen=True, slots=True)
class Cost:
    """Of one vertex in one call. `work` is None if it depends on values that the plan computes."""

    kernels: tuple[KernelTime, ...]
    work: Work | None

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)


@dataclass(frozen=True, slots=True)
class Call:
    """One set of inputs. `seconds` is the whole call, and `costs` has an entry for each vertex."""

    name: str
    sizes: dict[str, int]
    seconds: float
    costs: list[Cost]

    @property
    def kernel_seconds(self) -> float:
        return sum(cost.seconds for cost in self.costs)


@dataclass(frozen=True, slots=True)
class Memory:
    """In bytes, over all devices."""

    packed_weights: int
    other_constants: int
    state: int
    """Bound tensors that calls change, such as a KV cache, whether in use or only reserved."""
    kv_cache_per_token: int
    workspace: int
    workspace_without_reuse: int


@dataclass(frozen=True, repr=False)
class Findings:
    title: str
    rounds: int
    written: list[Vertex]
    nodes: list[Vertex]
    """After fusion, in the order that they run, without those that ran once for constants."""
    setup_kernels: int
    memory: Memory
    limits: Limits | None
    """Of the CPU, if anything runs there."""
    calls: list[Call]
