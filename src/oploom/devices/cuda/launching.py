"""What an entry of the device's table is, and what it launches its kernels with."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from oploom.devices.cuda.gpu import IS_INTERPRETED, Gpu
from oploom.graph import Node
from oploom.runtime import Implementation
from oploom.tensor import INT32, Array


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
        self._tables = 0

    def restart(self) -> None:
        """Before the same work is queued again. A capture could not pin memory for its tables."""
        self._tables = 0

    def run(self, kernel: Any, grid: Sequence[int], *arguments: Any, **options: Any) -> None:
        """Launch a Triton kernel, unless its grid is empty.

        One that has the parameter OVERLAP starts early where the card allows, and must call
        `await_inputs` before it touches anything but constants.
        """
        if "OVERLAP" in kernel.arg_names:
            overlaps = self.gpu.capability >= (9, 0)
            options |= {"OVERLAP": overlaps, "launch_pdl": overlaps}
        if not IS_INTERPRETED:
            arguments = tuple(map(_for_compiler, arguments))
        if math.prod(grid):
            self.gpu.launch(kernel, tuple(grid), *arguments, enable_fp_fusion=True, **options)

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.gpu.place)

    def table(self, numbers: Array) -> torch.Tensor:
        """A copy on the card of a small array, such as the addresses and sizes of a batch."""
        source = torch.from_numpy(numbers)
        if self._tables == len(self._staged):
            self._staged.append(self.gpu.pinned(numbers.nbytes).view(source.dtype))
        staged = self._staged[self._tables].view(source.shape).copy_(source)
        self._tables += 1
        return self.scratch(*source.shape, dtype=source.dtype).copy_(staged, non_blocking=True)

    def constant(self, key: Hashable, make: Callable[..., Array]) -> torch.Tensor:
        """An array that is copied to the card once, and kept."""
        if key not in self.gpu.constants:
            self.gpu.constants.setdefault(key, torch.from_numpy(make()).to(self.gpu.place))
        return self.gpu.constants[key]

    def length(self, operand: torch.Tensor) -> torch.Tensor:
        """One int32 on the card: how many of the operand's rows this call has."""
        if (known := self.lengths.get(id(operand))) is not None:
            return known
        return self.table(np.array([len(operand)], INT32))


def _for_compiler(argument: Any) -> Any:
    """Triton's compiler computes only with numbers that are wrapped, even inside a constexpr."""
    is_record: bool = is_dataclass(argument)
    return _wrapped(argument) if is_record else argument


@cache
def _wrapped(record: Any) -> Any:
    return replace(record, **{k: tl.constexpr(_for_compiler(v)) for k, v in vars(record).items()})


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
