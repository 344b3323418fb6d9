"""The native loops of the thread pool.

The calling thread leads. It walks the stages of a segment, runs those of one task itself, and deals
the others out: each thread gets a range of tasks, and steals from the rest when that is done. A
stage ends when its tasks have, so a worker that is late or descheduled holds nobody up.
"""

import ctypes
import time
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any

from oploom.devices.cpu.jit import loader
from oploom.devices.cpu.jit.flow import Module, call, loop, repeat, when
from oploom.devices.cpu.jit.memory import CACHE_LINE, Pointer, Var
from oploom.devices.cpu.jit.values import I64, Index, Value, intrinsic, minimum, select, traced
from oploom.devices.cpu.kernel import STREAMS
from oploom.devices.cpu.targets import TARGETS, Target

# Words that different threads write stand this far apart; CPUs fetch lines in pairs.
APART = 16

# A spin takes some tens of nanoseconds, and a yield some hundreds.
_SPINS_BEFORE_YIELDING = 4_000
_SPINS_BEFORE_SLEEPING = 12_000
_MOST_BYTES_AHEAD = 256 << 10


class Stage(IntEnum):
    """The words of a kernel's record.

    A stage is the SIZE kernels from here on, which are independent. Their tasks are numbered
    through, and the leader notes each kernel's END. AHEAD describes the weights that are read next.
    """

    COUNT = 0
    TASK = 1
    ARGUMENTS = 2
    SIZE = 3
    END = 4
    AHEAD = 5
    AHEAD_ROWS = 6
    AHEAD_ROW_BYTES = 7


_AHEAD = (Stage.AHEAD, Stage.AHEAD_ROWS, Stage.AHEAD_ROW_BYTES)


class Board(IntEnum):
    """The words that a pool's threads share. From RANGES on, each thread has a Range."""

    THREADS = 0
    YIELD = 1
    SCRATCH = 2
    SCRATCH_BYTES = 3
    ACTIVE = 4
    STOP = 5
    EPOCH = APART
    RECORD = APART + 1
    AHEAD = APART + 2  # Copies, which a late worker can read after the plan is gone.
    DONE = 2 * APART
    RANGES = 3 * APART


class Range(IntEnum):
    LEFT = 0
    END = 1


@dataclass(frozen=True, slots=True)
class Loops:
    """`lead(board, records, count, clock)` and `work(board, thread)`. Both release the GIL.

    `lead` stops at a kernel whose task count is negative, and gives the number of those before it.
    Unless `clock` is null, it gets the CPU's counter at the start and after each stage.
    """

    lead: Any
    work: Any


@cache
def compile_loops(target: Target) -> Loops:
    def emit(module: Module) -> None:
        module.define("lead", 4, lambda board, *rest: _Thread(target, board, 0).lead(*rest))
        module.define("work", 2, lambda board, thread: _Thread(target, board, thread).work())

    address, word = loader.load("loops", target, emit, "Thread pool"), ctypes.c_int64
    lead = ctypes.CFUNCTYPE(word, word, word, word, word)(address("lead"))
    return Loops(lead, ctypes.CFUNCTYPE(word, word, word)(address("work")))


@cache
def seconds_per_tick() -> float:
    """The period of the counter that `lead` reads, which runs at a fixed rate."""
    lead, board = compile_loops(TARGETS["generic"]).lead, (ctypes.c_int64 * Board.RANGES)()

    def read() -> tuple[float, int]:
        ticks = ctypes.c_int64()
        lead(ctypes.addressof(board), 0, 0, ctypes.addressof(ticks))
        return time.perf_counter(), ticks.value

    start = read()
    time.sleep(0.02)
    end = read()
    return (end[0] - start[0]) / (end[1] - start[1])


class _Thread:
    def __init__(self, target: Target, board: Value, number: Index) -> None:
        self._target = target
        self._board = Pointer.at(board, I64)
        self._number = traced(number)
        self._threads = self._board[Board.THREADS]
        self._spins = Var(0)
        self._ahead, self._stream_bytes, self._cursor, self._cursor_end = (Var(0) for _ in range(4))

    def lead(self, records: Value, stages: Value, clock: Value) -> Value:
        def stamp(index: Index) -> None:
            with when(clock.ne(0)):
                Pointer.at(clock, I64)[index] = intrinsic("llvm.readcyclecounter", I64, 1)

        stamp(0)
        stage, refused = Var(0), Var(stages)
        with repeat(lambda: stage.value < refused.value):
            record = Pointer.at(records, I64) + stage.value * len(Stage)
            total = Var(0)
            with loop(record[Stage.SIZE]) as member:
                own = record + member * len(Stage)
                count = call(own[Stage.COUNT], own[Stage.ARGUMENTS])
                with when(count < 0):
                    refused.value = minimum(refused.value, stage.value + member)
                total.value += count
                own[Stage.END] = total.value
            tasks = select(refused.value < stages, 0, total.value)
            alone = (tasks <= 1) | self._threads.eq(1)
            with when(alone), loop(tasks) as task:
                self._run(record, task)
            with when(~alone):
                self._deal(record, tasks)
                self._take_tasks()
                with repeat(lambda: (self._board + Board.DONE).atomic_load() < tasks):
                    self._wait()
            with loop(record[Stage.SIZE]):
                stage.value += 1
                stamp(stage.value)
        return refused.value

    def work(self) -> None:
        """Return when the pool stops, or has been idle for a few milliseconds."""
        board, seen = self._board, Var(-1)

        def is_wanted() -> Value:
            active, stop = ((board + word).atomic_load() for word in (Board.ACTIVE, Board.STOP))
            return stop.eq(0) & (active.eq(1) | (self._spins.value < _SPINS_BEFORE_SLEEPING))

        with repeat(is_wanted):
            epoch = (board + Board.EPOCH).atomic_load()
            is_new = epoch.ne(seen.value)
            with when(is_new):
                seen.value = epoch
                self._take_tasks()
            with when(~is_new):
                self._wait()

    def _deal(self, record: Pointer, tasks: Value) -> None:
        board = self._board
        board[Board.RECORD] = record.address
        for i, word in enumerate(_AHEAD):
            (board + (Board.AHEAD + i)).atomic_store(record[word])
        (board + Board.DONE).atomic_store(0)
        with loop(self._threads) as thread:
            start, end = self._share(tasks, thread), self._share(tasks, thread + 1)
            self._range(thread)[Range.END] = end
            (self._range(thread) + Range.LEFT).atomic_store(end - start)
        (board + Board.EPOCH).atomic_store(board[Board.EPOCH] + 1)

    def _take_tasks(self) -> None:
        done = Var(0)
        with loop(self._number, self._number + self._threads) as turn:
            tasks = self._range(select(turn < self._threads, turn, turn - self._threads))
            left = Var((tasks + Range.LEFT).atomic_load())
            with repeat(lambda: left.value > 0):
                left.value = (tasks + Range.LEFT).atomic_add(-1)
                # A claimed task keeps its stage open, so the board now describes that stage.
                with when(left.value > 0):
                    record = Pointer.at(self._board[Board.RECORD], I64)
                    self._run(record, tasks[Range.END] - left.value)
                    done.value += 1
                    left.value -= 1
        self._aim()
        with when(done.value > 0):
            (self._board + Board.DONE).atomic_add(done.value)
        self._spins.value = traced(0)

    def _run(self, record: Pointer, task: Value) -> None:
        scratch = self._board[Board.SCRATCH] + self._number * self._board[Board.SCRATCH_BYTES]
        at, first = Var(0), Var(0)
        with repeat(lambda: task >= record[at.value + Stage.END]):
            first.value = record[at.value + Stage.END]
            at.value += len(Stage)
        own = record + at.value
        call(own[Stage.TASK], own[Stage.ARGUMENTS], task - first.value, scratch)

    def _aim(self) -> None:
        """Find this thread's part of the next weights. A torn read only wastes a prefetch."""
        ahead, rows, row_bytes = ((self._board + (Board.AHEAD + i)).atomic_load() for i in range(3))
        with when(ahead.ne(self._ahead.value)):
            start, end = (self._share(rows, self._number + i) * row_bytes for i in range(2))
            self._ahead.value, self._cursor.value = ahead, ahead + start
            self._cursor_end.value = ahead + minimum(end, start + _MOST_BYTES_AHEAD // STREAMS)
            self._stream_bytes.value = rows * row_bytes

    def _wait(self) -> None:
        """One spin. Memory would idle during it, so it fetches weights while there are any."""
        with when(self._cursor.value < self._cursor_end.value):
            for stream in range(STREAMS):
                Pointer.at(self._cursor.value).prefetch(self._stream_bytes.value * stream)
            self._cursor.value += CACHE_LINE
        self._spins.value += 1
        self._target.pause()
        with when(self._spins.value > _SPINS_BEFORE_YIELDING):
            call(self._board[Board.YIELD])

    def _share(self, count: Value, thread: Value) -> Value:
        return count * thread // self._threads

    def _range(self, thread: Value) -> Pointer:
        return self._board + Board.RANGES + thread * APART
