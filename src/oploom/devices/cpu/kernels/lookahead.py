"""Prefetching that keeps memory busy while a kernel computes."""

from collections.abc import Callable

from oploom.devices.cpu.jit.maths import ceil_div
from oploom.devices.cpu.jit.memory import CACHE_LINE, Pointer, Var
from oploom.devices.cpu.jit.values import Index, Value, traced
from oploom.devices.cpu.kernel import STREAMS

_FRACTION_BITS = 16


class Lookahead:
    """Fetches STREAMS streams side by side, from `offset` on, at the pace of a loop's reading.

    A burst would stall the loop, and one stream alone gets far less from memory. So where a loop
    reads its bytes `readings` times, each reading fetches a share of those that come next.
    """

    def __init__(
        self, streams: Callable[[Index], Pointer], offset: Index = 0, readings: Index = 1
    ) -> None:
        self._streams = streams
        self._cursor = Var(traced(offset) << _FRACTION_BITS)
        self._pace = ceil_div(traced(1 << _FRACTION_BITS), readings * STREAMS)

    def keep_up(self, step: Value, size: int, readings: int = 1) -> None:
        """Emit this in each step of a loop, which reads `size` bytes so many times."""
        lines = ceil_div(size, CACHE_LINE)
        rounds = ceil_div(lines, STREAMS)
        for _ in range(rounds):
            at = self._cursor.value >> _FRACTION_BITS
            for line in range(min(lines, STREAMS)):
                stream = line if lines >= STREAMS else (step * lines + line) & (STREAMS - 1)
                self._streams(stream).prefetch(at)
            self._cursor.value += self._pace * (size * readings // rounds)
