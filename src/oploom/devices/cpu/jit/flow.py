"""Traced functions, loops and branches. A Python loop, by contrast, unrolls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from oploom.devices.cpu.jit.memory import Pointer, Var
from oploom.devices.cpu.jit.values import (
    I64,
    LANES,
    Index,
    Tracing,
    Value,
    builder,
    ir_type,
    traced,
    tracing,
)


class Module:
    """Functions that are compiled together. Each takes and returns 64-bit words."""

    def __init__(self, prefix: str, converts_half: bool) -> None:
        self.ir = ir.Module()
        self._prefix = prefix
        self._converts_half = converts_half

    def define(self, name: str, arity: int, body: Callable[..., Index | None]) -> None:
        function = ir.Function(self.ir, _signature(arity), self._prefix + name)
        function.attributes.add("nounwind")
        entry, start = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(start)
        token = tracing.set(Tracing(ir.IRBuilder(start), self._converts_half))
        try:
            result = body(*(Value(argument, I64) for argument in function.args))
            builder().ret(traced(0 if result is None else result).ir)
        finally:
            tracing.reset(token)


def call(address: Value, *arguments: Index) -> Value:
    """Call the function at an address."""
    kind = _signature(len(arguments)).as_pointer()
    function = builder().inttoptr(address.ir, kind)
    return Value(builder().call(function, [traced(each).ir for each in arguments]), I64)


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A `while` loop."""
    emit = builder()
    head, body, end = (emit.append_basic_block() for _ in range(3))
    emit.branch(head)
    emit.position_at_end(head)
    emit.cbranch(condition().ir, body, end)
    emit.position_at_end(body)
    yield
    emit.branch(head)
    emit.position_at_end(end)


@contextmanager
def loop(first: Index, stop: Index | None = None, step: int = 1) -> Iterator[Value]:
    """A `for` loop over what `range` would give, with a positive step."""
    start, end = (0, first) if stop is None else (first, stop)
    counter = Var(start)
    with repeat(lambda: counter.value < end):
        index = counter.value
        yield index
        counter.value = index + step


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.ir):
        yield


def vectors(width: Index, lanes: int = LANES) -> Iterator[tuple[Index, Index]]:
    """Cover `width` elements with (offset, count): a loop of whole vectors, then what is left."""
    whole = width - width % lanes
    if isinstance(whole, Value) or whole:
        with loop(0, whole, lanes) as offset:
            yield offset, lanes
    if isinstance(width, Value):
        with when(width > whole):
            yield whole, width - whole
    elif width > whole:
        yield whole, width - whole


def copy_elements(source: Pointer, width: Index, out: Pointer) -> None:
    for at, count in vectors(width):
        out.store(at, source.load(at, count), count)


def runs(start: Index, stop: Value) -> Iterator[tuple[Value, int]]:
    """Like `vectors`, but what is left goes one by one, which suits any dtype."""
    whole = stop - (stop - start) % LANES
    with loop(start, whole, LANES) as offset:
        yield offset, LANES
    with loop(whole, stop) as offset:
        yield offset, 1


def _signature(arity: int) -> ir.FunctionType:
    return ir.FunctionType(ir_type(I64), [ir_type(I64)] * arity)
