"""What an entry of the device's table is, and what it launches its kernels with."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from oploom.devices.cuda.gpu import Gpu
from oploom.graph import Node
from oploom.runtime import Implementation
from oploom.tensor import Array


class Use(NamedTuple):
    """An operator with its inputs and then its outputs. One changed in place is among both.

    A leading axis that varies may be longer than in this call, and its last rows then hold
    anything. A kernel that would follow them as indices must stop at `Launcher.length`.
    """

    op: Any
    operands: Sequence[torch.Tensor]


class Launcher:
    """Queues work that may be captured and replayed, so it must never read from the card."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.lengths: dict[int, torch.Tensor] = {}
        """By the `id` of each operand whose length varies."""
        self.constants: set[int] = set()
        """The `id` of each operand that no kernel writes."""
        self._staged: list[torch.Tensor] = []

    def run(self, kernel: Any, grid: Sequence[int], *arguments: Any, **options: Any) -> None:
        """Launch a Triton kernel, unless its grid is empty.

        One that has the parameter OVERLAP starts early where the card allows, and must call
        `await_inputs` before it touches anything but constants.
        """
        if "OVERLAP" in kernel.arg_names:
            overlaps = self.gpu.capability >= (9, 0)
            options |= {"OVERLAP": overlaps, "launch_pdl": overlaps}
        if math.prod(grid):
            self.gpu.launch(kernel, tuple(grid), *arguments, **options)

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.gpu.place)

    def table(self, numbers: Array) -> torch.Tensor:
        """A copy on the card of a small array, such as the addresses and sizes of a batch."""
        source = torch.from_numpy(numbers)
        staged = self.gpu.pinned(numbers.nbytes).view(source.dtype).view(source.shape)
        self._staged.append(staged.copy_(source))  # A replay reads it again.
        return self.scratch(*source.shape, dtype=source.dtype).copy_(staged, non_blocking=True)

    def length(self, operand: torch.Tensor) -> torch.Tensor:
        """One int32 on the card: how many of the operand's rows this call has."""
        if (known := self.lengths.get(id(operand))) is not None:
            return known
        return self.table(torch.tensor([len(operand)], dtype=torch.int32).numpy())


@dataclass(frozen=True, slots=True)
class Entry(Implementation):
    """`launch` gets one use, or all those of a batch operator, which are independent."""

    launch: Callable[[Launcher, Sequence[Use]], None] = field(kw_only=True)
    lower: Callable[[Node, str], list[Node]] | None = field(default=None, kw_only=True)


def one_by_one(launch: Callable[..., None], **options: Any) -> Entry:
    """The entry for `launch(launcher, operator, *operands)`."""

    def launch_each(launcher: Launcher, uses: Sequence[Use]) -> None:
        for op, operands in uses:
            launch(launcher, op, *operands)

    return Entry(launch=launch_each, **options)
