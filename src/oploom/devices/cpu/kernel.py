"""What a CPU kernel is, and how it meets the slots of a plan."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_int64
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, TypeAlias

from oploom.devices.cpu.jit import loader
from oploom.devices.cpu.jit.flow import Module, loop
from oploom.devices.cpu.jit.maths import ceil_div
from oploom.devices.cpu.jit.memory import Pointer, Scratch
from oploom.devices.cpu.jit.values import I64, Index, Value, minimum
from oploom.devices.cpu.targets import Target
from oploom.ops import Operator
from oploom.tensor import DType, TensorType

# Handing out less work than this costs more than it saves.
TASK_ELEMENTS = 16384
STREAMS = 4


@dataclass(frozen=True, slots=True)
class Operand:
    """A tensor inside a kernel. The length of its leading axis is known only at run time."""

    data: Pointer
    length: Value
    row_shape: tuple[int, ...]

    @property
    def row_size(self) -> int:
        return math.prod(self.row_shape)

    @property
    def size(self) -> Value:
        return self.length * self.row_size

    def row(self, index: Index) -> Pointer:
        return self.data + index * self.row_size

    def index(self, offset: Index) -> Value:
        """An element of a tensor of indices."""
        return self.data[offset].to(I64)


@dataclass(frozen=True)
class Kernel(Operator):
    """Work split into tasks, which threads take in any order.

    Both methods are traced, with an Operand for each input and then for each output. The code is
    cached under the kernel's fields and its operands' dtypes and row shapes.
    """

    streams: ClassVar[int | None] = None
    """An input of [STREAMS, rows, bytes] whose rows tasks read in order. Idle threads fetch it."""

    def task_count(self, *operands: Any) -> Index:
        """If it is negative, the plan stops here, and calls `run` to raise the reason."""
        raise NotImplementedError

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Any) -> None:
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Split:
    """Shares out `items`, each of about `cost` elements, in tasks of a worthwhile size."""

    items: Value
    cost: int

    @property
    def grain(self) -> int:
        return max(1, TASK_ELEMENTS // max(1, self.cost))

    @property
    def task_count(self) -> Value:
        return ceil_div(self.items, self.grain)

    def bounds(self, task: Value) -> tuple[Value, Value]:
        return task * self.grain, minimum((task + 1) * self.grain, self.items)

    @contextmanager
    def each(self, task: Value) -> Iterator[Value]:
        with loop(*self.bounds(task)) as item:
            yield item


@dataclass(frozen=True, slots=True)
class Code:
    """The addresses of `count(arguments)` and `task(arguments, index, scratch)`.

    `arguments` lists, for each operand, the address of its slot and that of its length's slot.
    """

    count: int
    task: int
    scratch_bytes: int


Signature: TypeAlias = tuple[tuple[DType, tuple[int, ...]], ...]


def signature_of(types: Sequence[TensorType]) -> Signature:
    return tuple((each.dtype, each.shape[1:]) for each in types)


@cache
def compile_kernel(kernel: Kernel, signature: Signature, target: Target) -> Code:
    emit = emitter(kernel, signature, target)
    address = loader.load(f"{kernel} {signature}", target, emit, type(kernel))
    return Code(address("count"), address("task"), CFUNCTYPE(c_int64)(address("scratch_bytes"))())


def emitter(kernel: Kernel, signature: Signature, target: Target) -> Callable[[Module], None]:
    def operands(arguments: Value) -> Iterator[Operand]:
        slots = Pointer.at(arguments, I64)
        for i, (dtype, row_shape) in enumerate(signature):
            address, length = (Pointer.at(slots[2 * i + j], I64)[0] for j in range(2))
            yield Operand(Pointer.at(address, dtype), length, row_shape)

    def emit(module: Module) -> None:
        used: list[Scratch] = []

        def task(arguments: Value, index: Value, scratch: Value) -> None:
            used.append(Scratch(Pointer.at(scratch)))
            kernel.task(index, used[0], target, *operands(arguments))

        module.define("count", 1, lambda arguments: kernel.task_count(*operands(arguments)))
        module.define("task", 3, task)
        module.define("scratch_bytes", 0, lambda: used[0].size)

    return emit
