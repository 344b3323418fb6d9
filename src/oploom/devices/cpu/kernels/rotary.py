"""Rotary position embeddings."""

from dataclasses import dataclass

from oploom.devices.cpu.jit.flow import copy_elements, loop, vectors
from oploom.devices.cpu.jit.maths import cos_sin
from oploom.devices.cpu.jit.memory import Pointer, Scratch
from oploom.devices.cpu.jit.values import F32, LANES, Index, Value, fma, shuffle
from oploom.devices.cpu.kernel import Kernel, Numbers, Operand, Parametric, Shares
from oploom.devices.cpu.targets import Target
from oploom.ops.rotary import Turn


def turn_pairs(x: Pointer, out: Pointer, turn: Turn, cos: Pointer, sin: Pointer) -> None:
    """Every rotation comes down to this. `out` may be `x`."""
    for at, count in vectors(turn.pairs):
        c, s = cos.load(at, count), sin.load(at, count)
        assert isinstance(count, int)
        if turn.distance == 1:
            both = x.load(2 * at, 2 * count, lanes=2 * LANES)
            a, b = both[0::2], both[1::2]
        else:
            a, b = x.load(at, count), x.load(at + turn.distance, count)
        a, b = fma(a, c, -(b * s)), fma(a, s, b * c)
        if turn.distance == 1:
            zipped = shuffle(a, b, [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)])
            out.store(2 * at, zipped, 2 * count)
        else:
            out.store(at, a, count)
            out.store(at + turn.distance, b, count)


def copy_head(x: Pointer, size: int, out: Pointer, angles: Operand | None, row: Value) -> None:
    """Copy one head, turned by the angles of `row` if there are any."""
    pairs = angles.row_shape[1] if angles else 0
    if angles:
        turn_pairs(x, out, Turn(pairs, pairs), angles.row(row), angles.row(row) + pairs)
    copy_elements(x + 2 * pairs, size - 2 * pairs, out + 2 * pairs)


@dataclass(frozen=True)
class ComputeAngles(Kernel):
    scale: float

    def task_count(self, *operands: Operand) -> Index:
        return self._shares(operands[-1]).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        positions, frequencies, out = operands
        pairs = out.row_shape[1]
        with self._shares(out).each(index) as row:
            for at, count in vectors(pairs):
                cos, sin = cos_sin(frequencies.data.load(at, count) * positions.data[row].to(F32))
                out.row(row).store(at, cos * self.scale, count)
                out.row(row).store(at + pairs, sin * self.scale, count)

    def _shares(self, out: Operand) -> Shares:
        return Shares(out.length, 4 * out.row_size)


@dataclass(frozen=True)
class TurnHeads(Kernel):
    def task_count(self, *operands: Operand) -> Index:
        x = operands[0]
        return Shares(x.length, x.row_size).task_count

    def task(self, index: Value, scratch: Scratch, target: Target, *operands: Operand) -> None:
        x, angles, out = operands
        heads, size = x.row_shape
        with Shares(x.length, x.row_size).each(index) as row, loop(heads) as head:
            copy_head(x.row(row) + head * size, size, out.row(row) + head * size, angles, row)


@dataclass(frozen=True)
class TurnByIds(Parametric):
    """The rotations by table. Tokens come in runs of `inner`.

    Numbers: tokens, inner, heads, table_width, and the steps in ids:
    outer_step, inner_step, part_step.
    """

    turn: Turn
    head_size: int

    def tasks(self, n: Numbers, *operands: Operand) -> Index:
        return self._shares(n).task_count

    def work(
        self, n: Numbers, index: Value, scratch: Scratch, target: Target, *operands: Operand
    ) -> None:
        x, ids, sin, cos, _ = operands
        with self._shares(n).each(index) as token:
            first_id = token // n.inner * n.outer_step + token % n.inner * n.inner_step
            with loop(n.heads) as head, loop(self.turn.parts) as part:
                row = ids.index(first_id + part * n.part_step) * n.table_width
                start = (token * n.heads + head) * self.head_size
                channels = x.data + (start + part * (self.head_size // self.turn.parts))
                turn_pairs(channels, channels, self.turn, cos.data + row, sin.data + row)

    def _shares(self, n: Numbers) -> Shares:
        return Shares(n.tokens, n.heads * self.head_size)
