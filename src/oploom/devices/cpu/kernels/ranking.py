"""The largest elements of each row."""

from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import loop, repeat, vectors, when
from oploom.devices.cpu.jit.maths import any_lane
from oploom.devices.cpu.jit.memory import Pointer, Scratch, Var
from oploom.devices.cpu.jit.values import F32, I32, I64, Index, Value, minimum, select, traced
from oploom.devices.cpu.kernel import Numbers, Operand, Parametric, Shares
from oploom.devices.cpu.targets import Target

_LAST_INDEX = (1 << 32) - 1
_WORST = -(1 << 63)


@dataclass(frozen=True)
class RankRows(Parametric):
    """Numbers: width, k. A row's output of indices serves as its heap."""

    def tasks(self, n: Numbers, x: Operand, *operands: Operand) -> Index:
        return Shares(x.size // n.width, n.width).task_count

    def work(
        self, n: Numbers, index: Value, scratch: Scratch, target: Target, *operands: Operand
    ) -> None:
        x, values, indices = operands
        with Shares(x.size // n.width, n.width).each(index) as number:
            row, heap = x.data + number * n.width, indices.data + number * n.k
            keep_largest(row, n.width, heap, n.k)
            with loop(n.k) as taken:
                last, entry = n.k - 1 - taken, heap[0]
                _sink(heap, last, heap[last])
                heap[last] = position = _LAST_INDEX - (entry & _LAST_INDEX)
                values.data[number * n.k + last] = row[position]


def keep_largest(row: Pointer, width: Index, heap: Pointer, k: Value) -> Value:
    """Fill a heap of int64 with the k largest elements, the worst on top, and give that one.

    An entry is a value's rank over its inverted index, so that one comparison also breaks ties.
    """
    with loop(k) as i:
        heap[i] = _WORST
    worst = Var(traced(float("nan")))  # Nothing is at most that, so all get in at first.
    for at, count in vectors(width):
        with when(any_lane(~(row.load(at, count) <= worst.value))), loop(at, at + count) as i:
            entry = _flip(_bits(row[i])).to(I64) << 32 | _LAST_INDEX - i
            with when(entry > heap[0]):
                _sink(heap, k, entry)
                worst.value = _flip((heap[0] >> 32).to(I32)).view(F32)
    return worst.value


def _bits(x: Value) -> Value:
    """With one zero and one NaN."""
    return select(x.eq(x), (x + 0.0).view(I32), 0x7FFFFFFF)


def _flip(bits: Value) -> Value:
    """From a float's bits to an integer that orders as it does, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def _sink(heap: Pointer, size: Value, entry: Value) -> None:
    """Replace the top."""
    hole, end = Var(0), Var(size)
    with repeat(lambda: 2 * hole.value + 1 < end.value):
        left = 2 * hole.value + 1
        right = minimum(left + 1, size - 1)
        child = select(heap[right] < heap[left], right, left)
        rises = heap[child] < entry
        heap[hole.value] = heap[child]
        hole.value, end.value = select(rises, child, hole.value), select(rises, size, 0)
    heap[hole.value] = entry
