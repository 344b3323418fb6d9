"""What a device must do to take part in a plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from oploom.errors import DeviceError
from oploom.graph import Node
from oploom.host.memory import reserve
from oploom.ops.paged import plain_cache_type
from oploom.runtime.context import KernelContext
from oploom.tensor import Tensor, TensorType

Segment: TypeAlias = Callable[[list[float] | None], None]
"""Runs some kernels. Given a list, it adds the seconds that each took."""


class Device(ABC):
    """Turns nodes into its own kernels, and runs stretches of them. Its memory is the host's."""

    type: str
    ids: tuple[int, ...] = ()
    threads: int = 1
    quants: tuple[str, ...] = ("none",)
    """The weight formats that it offers, its choice for models first."""

    @property
    def name(self) -> str:
        return self.type

    @property
    def signature(self) -> str:
        """Changes whenever constants that this device has prepared would."""
        return self.name

    @abstractmethod
    def can_run(self, node: Node) -> bool:
        """Whether it has a kernel for this operator on these types. It has no side effects."""

    def lower(self, node: Node, quant: str) -> list[Node]:
        """The kernels that compute the node's outputs.

        Those that read only constants, such as one that packs weights, run once, at compile time.
        """
        return [node]

    @abstractmethod
    def bind(self, contexts: Sequence[KernelContext]) -> Segment:
        """A call that runs these kernels in order, on whatever their slots then hold."""

    def check_quant(self, quant: str) -> None:
        if quant not in self.quants:
            offered = " or ".join(map(repr, self.quants))
            raise DeviceError(f"The {self.name} device takes quant={offered}, not {quant!r}.")

    def weight_bytes(self, weight: TensorType, quant: str) -> int:
        """The memory that a Linear's weight takes here."""
        return weight.nbytes

    def cache_type(self, pages: int, kv_heads: int, head_size: int) -> TensorType:
        """The cache that its paged operators use. It starts as zeros."""
        return plain_cache_type(pages, kv_heads, head_size)

    def allocate(self, wanted: TensorType, sparse: bool = False) -> Tensor:
        """Aligned zeros, freed with the last reference. `sparse` ones may stay mostly untouched."""
        memory = np.asarray(reserve(wanted.nbytes, sparse))
        return Tensor.share(memory, wanted.max_shape, wanted.dtype)
