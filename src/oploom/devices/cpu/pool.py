"""Threads that run segments of kernels. All plans with one thread count share a pool."""

import atexit
import ctypes
import os
import sys
import threading

import numpy as np

from oploom.devices.cpu.dispatch import APART, Board, compile_loops
from oploom.devices.cpu.targets import TARGETS
from oploom.errors import DeviceError
from oploom.host.locks import ForkSafeLock
from oploom.host.memory import reserve

_ACTIVE = int(Board.ACTIVE)


class Pool:
    """The caller of `run` is one of the threads. The others sleep when there is nothing to do."""

    def __init__(self, threads: int) -> None:
        self._loops = compile_loops(TARGETS["generic"])
        memory = reserve(8 * (Board.RANGES + threads * APART), sparse=True)
        self._board, self._address = memory.cast("q"), np.asarray(memory).ctypes.data
        self._board[Board.THREADS] = threads
        self._board[Board.YIELD] = _yield_function()
        self._turn = threading.Lock()
        # Entered directly: Ctrl-C inside the Condition's own Python code could leave it held.
        self._mutex = threading.RLock()
        self._wake = threading.Condition(self._mutex)
        self._sleepers = self._scratch_bytes = 0
        self._workers: list[threading.Thread] = []
        try:
            for number in range(1, threads):
                worker = threading.Thread(
                    target=self._work, args=[number], name=f"oploom-{number}", daemon=True
                )
                worker.start()
                self._workers.append(worker)
        except RuntimeError as error:
            self.stop()
            raise DeviceError(f"Cannot start {threads} threads: {error}.") from error

    def run(self, records: int, stages: int, scratch_bytes: int, clock: int = 0) -> int:
        """Run the stages whose records are at that address, in one native call. See `Loops`."""
        board = self._board
        with self._turn:
            if scratch_bytes > self._scratch_bytes:
                self._scratch = np.asarray(reserve(scratch_bytes * board[Board.THREADS]))
                board[Board.SCRATCH] = self._scratch.ctypes.data
                board[Board.SCRATCH_BYTES] = self._scratch_bytes = scratch_bytes
            try:
                board[_ACTIVE] = 1
                if self._sleepers:
                    with self._mutex:
                        self._wake.notify_all()
                return int(self._loops.lead(self._address, records, stages, clock))
            finally:
                board[_ACTIVE] = 0

    def stop(self) -> None:
        """End the workers. The pool still runs segments, on the calling thread alone."""
        with self._mutex:
            self._board[Board.STOP] = 1
            self._wake.notify_all()
        for worker in self._workers:
            worker.join()

    def _work(self, number: int) -> None:
        board = self._board
        while not board[Board.STOP]:
            with self._mutex:
                self._sleepers += 1  # Before it looks, so that `run` cannot miss it.
                self._wake.wait_for(lambda: board[_ACTIVE] or board[Board.STOP])
                self._sleepers -= 1
            self._loops.work(self._address, number)


_pools: dict[int, Pool] = {}
_pools_lock = ForkSafeLock()


def pool_of(threads: int) -> Pool:
    if threads not in _pools:
        with _pools_lock:
            _pools[threads] = _pools.get(threads) or Pool(threads)
    return _pools[threads]


def _yield_function() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@atexit.register
def _stop_all() -> None:
    # Workers must leave native code before the interpreter frees the memory that they read.
    for pool in list(_pools.values()):
        pool.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # A child has none of the workers.
