"""Kernels that reduce along any axis. A tensor is seen as [outer, length, inner]."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import loop, vectors
from oploom.devices.cpu.jit.maths import LOG2_E, ceil_div, exp2, fold, log, sqrt
from oploom.devices.cpu.jit.memory import Pointer, Scratch, Var
from oploom.devices.cpu.jit.values import (
    F32,
    F64,
    LANES,
    Index,
    Value,
    constant,
    fma,
    lanes_below,
    maximum,
    minimum,
    select,
)
from oploom.devices.cpu.kernel import Numbers, Operand, Parametric, Shares
from oploom.devices.cpu.targets import Target


@dataclass(frozen=True)
class Line:
    """One line along the last axis, or, `across` another, neighbouring lines in the lanes."""

    length: Value
    start: Value
    across: tuple[Value, Index] | None
    """The stride along the lines, and how many there are."""

    def steps(self) -> Iterator[tuple[Index, Value, Index]]:
        """Emit a loop that gives the position on the line, the offset and the count of lanes."""
        if self.across:
            with loop(self.length) as position:
                yield position, self.start + position * self.across[0], self.across[1]
        else:
            for at, count in vectors(self.length):
                yield at, self.start + at, count

    def along(self, parameters: Pointer, position: Index, count: Index) -> Value:
        return parameters[position] if self.across else parameters.load(position, count)

    def reduce(
        self, term: Callable[[Value, Index], Value], combine: Callable[..., Value], start: float
    ) -> Value:
        total = Var(constant(start, F32, LANES))
        for _, at, count in self.steps():
            x = term(at, count)
            if isinstance(count, Value):
                x = select(lanes_below(count), x, start)
            total.value = combine(total.value, x)
        return total.value if self.across else fold(total.value, combine)


@dataclass(frozen=True)
class OverLines(Parametric):
    """Numbers: length, inner."""

    is_last_axis: bool

    def tasks(self, n: Numbers, x: Operand, *operands: Operand) -> Index:
        return self._shares(n, x).task_count

    def work(
        self, n: Numbers, index: Value, scratch: Scratch, target: Target, *operands: Operand
    ) -> None:
        pointers = [operand.data for operand in operands]
        with self._shares(n, operands[0]).each(index) as item:
            if self.is_last_axis:
                self.line(n, Line(n.length, item * n.length, None), *pointers)
                return
            groups = ceil_div(n.inner, LANES)
            first = item % groups * LANES
            for _, count in vectors(minimum(n.inner - first, LANES)):
                start = item // groups * n.length * n.inner + first
                self.line(n, Line(n.length, start, (n.inner, count)), *pointers)

    def line(self, n: Numbers, line: Line, *tensors: Pointer) -> None:
        raise NotImplementedError

    def _shares(self, n: Numbers, x: Operand) -> Shares:
        outer = x.size // maximum(n.length * n.inner, 1)
        return Shares(outer * ceil_div(n.inner, LANES), 2 * n.length * minimum(n.inner, LANES))


@dataclass(frozen=True)
class SoftMaxLines(OverLines):
    def line(self, n: Numbers, line: Line, *tensors: Pointer) -> None:
        x, out = tensors
        peak = line.reduce(x.load, maximum, -float("inf"))
        # A narrower output would round each weight twice, so there they are computed again.
        keeps = out.dtype == F32

        def weight(at: Value, count: Index) -> Value:
            return _weight(x.load(at, count), peak)

        def kept_weight(at: Value, count: Index) -> Value:
            out.store(at, computed := weight(at, count), count)
            return computed

        factor = 1.0 / line.reduce(kept_weight if keeps else weight, Value.__add__, 0)
        for _, at, count in line.steps():
            out.store(at, (out.load(at, count) if keeps else weight(at, count)) * factor, count)


@dataclass(frozen=True)
class LogSoftMaxLines(OverLines):
    def line(self, n: Numbers, line: Line, *tensors: Pointer) -> None:
        x, out = tensors
        peak = line.reduce(x.load, maximum, -float("inf"))
        total = line.reduce(lambda at, count: _weight(x.load(at, count), peak), Value.__add__, 0)
        shift = log(total.to(F64)).to(F32)
        for _, at, count in line.steps():
            out.store(at, x.load(at, count) - peak - shift, count)


def _weight(x: Value, peak: Value) -> Value:
    return exp2((x - peak) * LOG2_E, at_most_zero=True)


@dataclass(frozen=True)
class LayerNormLines(OverLines):
    """It also has the number eps."""

    def line(self, n: Numbers, line: Line, *tensors: Pointer) -> None:
        x, gamma, beta, out = tensors
        mean = line.reduce(x.load, Value.__add__, 0) / n.real("length")

        def square(at: Value, count: Index) -> Value:
            deviation = x.load(at, count) - mean
            return deviation * deviation

        factor = 1.0 / sqrt(
            line.reduce(square, Value.__add__, 0) / n.real("length") + n.real("eps")
        )
        for position, at, count in line.steps():
            scale, shift = (line.along(each, position, count) for each in (gamma, beta))
            out.store(at, fma((x.load(at, count) - mean) * factor, scale, shift), count)
