"""Attention over a part of the keys, and how two such parts merge."""

from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import loop, vectors
from oploom.devices.cpu.jit.maths import exp2, reciprocal_or_zero
from oploom.devices.cpu.jit.memory import Pointer
from oploom.devices.cpu.jit.values import F32, LANES, constant, fma, maximum

LOWEST = -3e38
"""Stands for minus infinity, which would give NaN when it is taken from itself."""


@dataclass(frozen=True)
class Partial:
    """Weighted values, then the largest score and the total weight, which is relative to it."""

    values: Pointer
    padded: int

    @staticmethod
    def size(padded: int) -> int:
        return padded + LANES

    @property
    def peak(self) -> Pointer:
        return self.values + self.padded

    @property
    def weight(self) -> Pointer:
        return self.peak + 1

    def clear(self) -> None:
        with loop(0, self.padded, LANES) as at:
            self.values.store(at, constant(0, F32, LANES))
        self.peak[0], self.weight[0] = LOWEST, 0.0

    def merge(self, other: "Partial") -> None:
        peak = maximum(self.peak[0], other.peak[0])
        mine, theirs = (exp2(each.peak[0] - peak, at_most_zero=True) for each in (self, other))
        self.peak[0], self.weight[0] = peak, fma(self.weight[0], mine, other.weight[0] * theirs)
        with loop(0, self.padded, LANES) as at:
            self.values.store(at, fma(self.values.load(at), mine, other.values.load(at) * theirs))

    def finish(self, out: Pointer, size: int) -> None:
        factor = reciprocal_or_zero(self.weight[0])
        for at, count in vectors(size):
            out.store(at, self.values.load(at) * factor, count)
