"""Traced scalars and vectors. Each operation on one adds an instruction to the current function.

Floating-point operations are never reordered or fused behind a kernel's back, so one expression
gives the same bits wherever it is emitted.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from oploom.tensor import FLOAT16, FLOAT32, INT32, INT64, UINT8, DType

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
I16: DType = np.dtype(np.int16)
U16: DType = np.dtype(np.uint16)
U32: DType = np.dtype(np.uint32)
F64: DType = np.dtype(np.float64)
U8, I32, I64, F16, F32 = UINT8, INT32, INT64, FLOAT16, FLOAT32

LANES = 16
"""Kernels think in vectors of 16 words on every CPU; LLVM splits them to fit the registers."""


@dataclass(frozen=True, slots=True)
class Tracing:
    builder: ir.IRBuilder
    converts_half: bool


tracing: ContextVar[Tracing] = ContextVar("tracing")


def builder() -> ir.IRBuilder:
    return tracing.get().builder


def ir_type(dtype: DType, lanes: int = 1) -> ir.Type:
    if dtype.kind == "f":
        element = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


class Value:
    """A scalar or a vector. Python numbers and scalars widen to fit the other operand.

    Integer `//` and `%` round towards zero. Use `eq` and `ne` to compare for equality.
    """

    __slots__ = ("dtype", "ir", "lanes")

    def __init__(self, handle: ir.Value, dtype: DType, lanes: int = 1) -> None:
        self.ir, self.dtype, self.lanes = handle, dtype, lanes

    def __bool__(self) -> bool:
        raise TypeError("A traced value is unknown until the kernel runs; use `when` or `select`.")

    def __add__(self, other: Number) -> Value:
        return _binary(self, other, "fadd", "add")

    def __sub__(self, other: Number) -> Value:
        return _binary(self, other, "fsub", "sub")

    def __rsub__(self, other: Number) -> Value:
        return _binary(other, self, "fsub", "sub")

    def __mul__(self, other: Number) -> Value:
        return _binary(self, other, "fmul", "mul")

    def __truediv__(self, other: Number) -> Value:
        return _binary(self, other, "fdiv", None)

    def __rtruediv__(self, other: Number) -> Value:
        return _binary(other, self, "fdiv", None)

    def __floordiv__(self, other: Number) -> Value:
        return _binary(self, other, None, "sdiv")

    def __rfloordiv__(self, other: Number) -> Value:
        return _binary(other, self, None, "sdiv")

    def __mod__(self, other: Number) -> Value:
        return _binary(self, other, None, "srem")

    def __and__(self, other: Number) -> Value:
        return _binary(self, other, None, "and_")

    def __or__(self, other: Number) -> Value:
        return _binary(self, other, None, "or_")

    def __xor__(self, other: Number) -> Value:
        return _binary(self, other, None, "xor")

    def __lshift__(self, other: Number) -> Value:
        return _binary(self, other, None, "shl")

    def __rshift__(self, other: Number) -> Value:
        return _binary(self, other, None, "ashr" if self.dtype.kind == "i" else "lshr")

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        return self._like(builder().fneg(self.ir)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __abs__(self) -> Value:
        return self.apply("fabs") if self.dtype.kind == "f" else maximum(self, -self)

    def __lt__(self, other: Number) -> Value:
        return _compare("<", self, other)

    def __le__(self, other: Number) -> Value:
        return _compare("<=", self, other)

    def __gt__(self, other: Number) -> Value:
        return _compare(">", self, other)

    def __ge__(self, other: Number) -> Value:
        return _compare(">=", self, other)

    def eq(self, other: Number) -> Value:
        return _compare("==", self, other)

    def ne(self, other: Number) -> Value:
        return ~self.eq(other)

    def __getitem__(self, lanes: int | slice | Iterable[int]) -> Value:
        """One lane, or the lanes of a slice or a list as a new vector."""
        if isinstance(lanes, int):
            lanes = [lanes]
        return shuffle(self, self, range(self.lanes)[lanes] if isinstance(lanes, slice) else lanes)

    def splat(self, lanes: int) -> Value:
        return self if self.lanes == lanes else self[[0] * lanes]

    def to(self, dtype: DType) -> Value:
        """Convert each lane. Floats become integers by truncation."""
        source = self.dtype
        grows = dtype.itemsize > source.itemsize or source == BOOL
        if source.kind == "f" and dtype.kind == "f":
            instruction = "fpext" if grows else "fptrunc"
        elif source.kind == "f" or dtype.kind == "f":
            instruction = "fptosi" if source.kind == "f" else "sitofp"
            instruction = instruction if source.kind in "fi" else "uitofp"
        else:
            instruction = ("sext" if source.kind == "i" else "zext") if grows else "trunc"
        if ir_type(source) == ir_type(dtype):
            return Value(self.ir, dtype, self.lanes)
        converted = getattr(builder(), instruction)(self.ir, ir_type(dtype, self.lanes))
        return Value(converted, dtype, self.lanes)

    def view(self, dtype: DType) -> Value:
        """The same bits as other lanes."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Value(builder().bitcast(self.ir, ir_type(dtype, lanes)), dtype, lanes)

    def apply(self, name: str, *others: Value) -> Value:
        """One of LLVM's lane-wise float intrinsics, such as "sqrt"."""
        suffix = (f"v{self.lanes}" if self.lanes > 1 else "") + f"f{8 * self.dtype.itemsize}"
        return intrinsic(f"llvm.{name}.{suffix}", self.dtype, self.lanes, self, *others)

    def _like(self, handle: ir.Value) -> Value:
        return Value(handle, self.dtype, self.lanes)


Number: TypeAlias = Value | int | float
Index: TypeAlias = Value | int


def constant(number: float | Sequence[float], dtype: DType, lanes: int = 1) -> Value:
    """One number in every lane, or a list with one for each."""
    numbers = list(number) if isinstance(number, Sequence) else [number] * lanes
    numbers = [float(dtype.type(n)) if dtype.kind == "f" else int(n) for n in numbers]
    lanes = len(numbers)
    return Value(ir_type(dtype, lanes)(numbers if lanes > 1 else numbers[0]), dtype, lanes)


def traced(number: Number) -> Value:
    """A Python int as int64, and a Python float as float32."""
    if isinstance(number, Value):
        return number
    return constant(number, F32 if isinstance(number, float) else I64)


def lane_numbers(lanes: int = LANES) -> Value:
    return constant(range(lanes), I32)


def lanes_below(count: Index, lanes: int = LANES) -> Value:
    """A mask of the first `count` lanes."""
    return lane_numbers(lanes) < traced(count).to(I32)


def select(condition: Value, if_true: Number, if_false: Number) -> Value:
    a, b = _unify(if_true, if_false, lanes=condition.lanes)
    return a._like(builder().select(condition.ir, a.ir, b.ir))


def maximum(a: Number, b: Number) -> Value:
    """`b` if either is NaN."""
    return select(_compare(">", a, b), a, b)


def minimum(a: Number, b: Number) -> Value:
    """`b` if either is NaN."""
    return select(_compare("<", a, b), a, b)


def fma(a: Number, b: Number, c: Number) -> Value:
    """a * b + c, rounded once where the CPU can."""
    first, *others = _unify(a, b, c)
    return first.apply("fmuladd", *others)


def shuffle(a: Value, b: Value, lanes: Iterable[int]) -> Value:
    """Pick lanes from `a` followed by `b`."""
    picks, emit = list(lanes), builder()
    first, second = (_as_vector(value) for value in (a, b))
    mask = ir.VectorType(ir.IntType(32), len(picks))(picks)
    picked = emit.shuffle_vector(first, second, mask)
    if len(picks) == 1:
        picked = emit.extract_element(picked, ir.IntType(32)(0))
    return Value(picked, a.dtype, len(picks))


def join(parts: Sequence[Value]) -> Value:
    """A power of two of equal vectors, end to end."""
    if len(parts) == 1:
        return parts[0]
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return shuffle(low, high, range(2 * low.lanes))


def intrinsic(name: str, dtype: DType, lanes: int, *arguments: Value) -> Value:
    return Value(
        call_declared(name, ir_type(dtype, lanes), [a.ir for a in arguments]), dtype, lanes
    )


def call_declared(name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> Any:
    module = builder().module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return builder().call(function, arguments)


def _as_vector(value: Value) -> ir.Value:
    if value.lanes > 1:
        return value.ir
    empty = ir.VectorType(value.ir.type, 1)(ir.Undefined)
    return builder().insert_element(empty, value.ir, ir.IntType(32)(0))


def _unify(*numbers: Number, lanes: int = 1) -> list[Value]:
    values = [number for number in numbers if isinstance(number, Value)] or [traced(numbers[0])]
    dtype, lanes = values[0].dtype, max(lanes, *(value.lanes for value in values))
    if any(value.dtype != dtype or value.lanes not in (1, lanes) for value in values):
        raise TypeError(f"Cannot combine {[f'{v.lanes} x {v.dtype}' for v in values]}.")
    return [n.splat(lanes) if isinstance(n, Value) else constant(n, dtype, lanes) for n in numbers]


def _binary(left: Number, right: Number, on_floats: str | None, on_integers: str | None) -> Value:
    a, b = _unify(left, right)
    instruction = on_floats if a.dtype.kind == "f" else on_integers
    if instruction is None:
        raise TypeError(f"{on_floats or on_integers} is not defined for {a.dtype}.")
    return a._like(getattr(builder(), instruction)(a.ir, b.ir))


def _compare(relation: str, left: Number, right: Number) -> Value:
    a, b = _unify(left, right)
    instruction = {"f": "fcmp_ordered", "i": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
    return Value(getattr(builder(), instruction)(relation, a.ir, b.ir), BOOL, a.lanes)
