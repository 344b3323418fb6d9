"""What a CPU kernel is, and how it meets the slots of a plan."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_int64
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, TypeAlias

from oploom.devices.cpu.jit import loader
from oploom.devices.cpu.jit.flow import Module, loop
from oploom.devices.cpu.jit.maths import ceil_div
from oploom.devices.cpu.jit.memory import Pointer, Scratch
from oploom.devices.cpu.jit.values import F32, I64, Index, Value, maximum, minimum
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
    specialised to the kernel's fields and to its operands' dtypes and row shapes.
    """

    streams: ClassVar[int | None] = None
    """An input of [STREAMS, rows, bytes] whose rows tasks read in order. Idle threads fetch it."""

    def task_count(self, *operands: Any, **named: Any) -> Index:
        """If it is negative, the plan stops here, and calls `run` to raise the reason."""
        raise NotImplementedError

    def task(self, *index_scratch_target_operands: Any, **named: Any) -> None:
        """Takes the task's index, a Scratch and the Target, then the operands."""
        raise NotImplementedError


class Numbers:
    """Sizes and factors that a kernel reads when it runs, so that new ones need no compiling.

    They are an input of float64, in the order of `names`. As attributes they are integers.
    """

    def __init__(self, names: Sequence[str], operand: Operand) -> None:
        self._values = {name: operand.data[i] for i, name in enumerate(names)}

    def __getattr__(self, name: str) -> Value:
        return self._values[name].to(I64)

    def real(self, name: str) -> Value:
        return self._values[name].to(F32)


@dataclass(frozen=True)
class Parametric(Kernel):
    """A kernel whose first input holds its Numbers."""

    names: tuple[str, ...] = field(default=(), kw_only=True)

    def tasks(self, *numbers_operands: Any, **named: Any) -> Index:
        raise NotImplementedError

    def work(self, *numbers_index_scratch_target_operands: Any, **named: Any) -> None:
        raise NotImplementedError

    def task_count(self, numbers: Operand, *operands: Operand) -> Index:
        return self.tasks(Numbers(self.names, numbers), *operands)

    def task(
        self, index: Value, scratch: Scratch, target: Target, numbers: Operand, *operands: Operand
    ) -> None:
        self.work(Numbers(self.names, numbers), index, scratch, target, *operands)


@dataclass(frozen=True, slots=True)
class Shares:
    """Shares out `items`, each of about `cost` elements, in tasks of a worthwhile size."""

    items: Value
    cost: Index

    @property
    def grain(self) -> Value:
        return maximum(TASK_ELEMENTS // maximum(self.cost, 1), 1)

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


def compile_kernel(kernel: Kernel, signature: Signature, target: Target) -> Code:
    if type(kernel).__module__.startswith("oploom."):
        return _built_in(kernel, signature, target)
    # Another package's kernel may depend on any file or variable, so its trace is its key.
    emit = emitter(kernel, signature, target)
    emit(module := Module("", target.converts_half))
    return _load(str(module.ir), target, emit, kernel.name)


@cache
def _built_in(kernel: Kernel, signature: Signature, target: Target) -> Code:
    return _load(f"{kernel} {signature}", target, emitter(kernel, signature, target), kernel.name)


def _load(description: str, target: Target, emit: Callable[[Module], None], label: str) -> Code:
    address = loader.load(description, target, emit, label)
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
