"""Traced pointers and variables."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir

from oploom.devices.cpu.jit import halves
from oploom.devices.cpu.jit.values import (
    F32,
    I64,
    LANES,
    U8,
    U16,
    Index,
    Number,
    Value,
    builder,
    call_declared,
    constant,
    ir_type,
    lanes_below,
    shuffle,
    traced,
)
from oploom.tensor import BFLOAT16, FLOAT16, Array, DType

CACHE_LINE = 64
POINTER = ir.PointerType()


class Pointer:
    """An address of elements of one type, at any alignment. Offsets count elements.

    float16 and bfloat16 elements are loaded as float32, and stored from it.
    """

    __slots__ = ("dtype", "ir")

    def __init__(self, handle: ir.Value, dtype: DType) -> None:
        self.ir, self.dtype = handle, dtype

    @classmethod
    def at(cls, address: Value, dtype: DType = U8) -> Pointer:
        return cls(builder().inttoptr(address.ir, POINTER), dtype)

    @classmethod
    def to_table(cls, table: Array) -> Pointer:
        """Constants that become part of the kernel's code."""
        module, data = builder().module, bytearray(table.tobytes())
        kind = ir.ArrayType(ir.IntType(8), len(data))
        variable = ir.GlobalVariable(module, kind, module.get_unique_name("table"))
        variable.initializer, variable.align = kind(data), CACHE_LINE
        variable.linkage, variable.global_constant = "private", True
        return cls(_opaque(variable), table.dtype)

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.ir, ir_type(I64)), I64)

    def view(self, dtype: DType) -> Pointer:
        return Pointer(self.ir, dtype)

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        steps = [traced(offset).to(I64).ir]
        return Pointer(builder().gep(self.ir, steps, source_etype=ir_type(self._bits)), self.dtype)

    def __getitem__(self, offset: Index) -> Value:
        return self.load(offset, 1, lanes=1)

    def __setitem__(self, offset: Index, number: Number) -> None:
        self.store(offset, number if isinstance(number, Value) else constant(number, self._held))

    def load(self, offset: Index = 0, count: Index = LANES, lanes: int = LANES) -> Value:
        """`count` elements, followed by zeros if the vector has more lanes."""
        address = (self + offset).ir
        if isinstance(count, Value):
            zeros = constant(0, self._bits, lanes)
            handle = _masked("load", zeros, zeros.ir.type, [address], count, [zeros.ir])
            value = Value(handle, self._bits, lanes)
        else:
            handle = builder().load(address, align=1, typ=ir_type(self._bits, count))
            value = Value(handle, self._bits, count)
            if count < lanes:
                zeros = constant(0, self._bits, count)
                value = shuffle(value, zeros, [min(lane, count) for lane in range(lanes)])
        return value if self._bits == self.dtype else halves.widen(value, self.dtype)

    def store(self, offset: Index, value: Value, count: Index | None = None) -> None:
        """Write the vector, or its first `count` lanes."""
        if value.dtype != self._held:
            raise TypeError(f"Cannot store {value.dtype} through a pointer to {self.dtype}.")
        if self._bits != self.dtype:
            value = halves.narrow(value, self.dtype)
        if isinstance(count, Value):
            _masked("store", value, ir.VoidType(), [value.ir, (self + offset).ir], count, [])
        else:
            whole = count is None or count == value.lanes
            builder().store((value if whole else value[:count]).ir, (self + offset).ir, align=1)

    def prefetch(self, offset: Index = 0) -> None:
        """Start to bring a line into the second-level cache. Any address is safe."""
        read, level_two, data = map(ir.IntType(32), (0, 2, 1))
        call_declared(
            "llvm.prefetch.p0", ir.VoidType(), [(self + offset).ir, read, level_two, data]
        )

    def atomic_load(self) -> Value:
        kind = ir_type(self.dtype)
        return Value(builder().load_atomic(self.ir, "acquire", 8, typ=kind), self.dtype)

    def atomic_store(self, number: Index) -> None:
        # llvmlite's own method asks the pointer for a type, which an opaque one lacks.
        store = ir.StoreAtomicInstr(builder().block, traced(number).ir, self.ir, "release", 8)
        builder()._insert(store)

    def atomic_add(self, number: Index) -> Value:
        """Add, and give the value from before."""
        return Value(builder().atomic_rmw("add", self.ir, traced(number).ir, "acq_rel"), self.dtype)

    @property
    def _bits(self) -> DType:
        return U16 if self.dtype in (FLOAT16, BFLOAT16) else self.dtype

    @property
    def _held(self) -> DType:
        return self.dtype if self._bits == self.dtype else F32


class Var:
    """A value that loops and branches may change. It lives in registers."""

    __slots__ = ("_cell", "_dtype", "_lanes")

    def __init__(self, start: Number) -> None:
        value = traced(start)
        self._dtype, self._lanes = value.dtype, value.lanes
        entry = ir.IRBuilder(builder().function.entry_basic_block)
        entry.position_before(entry.block.terminator)
        self._cell = entry.alloca(value.ir.type)
        self.value = value

    @property
    def value(self) -> Value:
        return Value(builder().load(self._cell), self._dtype, self._lanes)

    @value.setter
    def value(self, value: Value) -> None:
        builder().store(value.ir, self._cell)


class Scratch:
    """Memory that belongs to one thread for the length of one task. It starts undefined."""

    def __init__(self, start: Pointer) -> None:
        self._start = start.view(U8)
        self.size = 0

    def take(self, dtype: DType, count: int) -> Pointer:
        piece = (self._start + self.size).view(dtype)
        self.size += -(-count * np.dtype(dtype).itemsize // CACHE_LINE) * CACHE_LINE
        return piece


def _masked(
    access: str, like: Value, result: ir.Type, before: list[Any], count: Value, after: list[Any]
) -> Any:
    element = f"{'f' if like.dtype.kind == 'f' else 'i'}{8 * like.dtype.itemsize}"
    arguments = [*before, ir.IntType(32)(1), lanes_below(count, like.lanes).ir, *after]
    return call_declared(f"llvm.masked.{access}.v{like.lanes}{element}.p0", result, arguments)


def _opaque(variable: Any) -> ir.Value:
    return builder().inttoptr(builder().ptrtoint(variable, ir_type(I64)), POINTER)
