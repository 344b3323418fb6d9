"""A lock that survives `fork`."""

import _thread
import os
import weakref


class ForkSafeLock(_thread.RLock):  # type: ignore[misc]
    """A child process finds it free: the thread that held it does not exist there.

    It enters and exits in C, so that Ctrl-C cannot land between the two and leave it held.
    """

    def __init__(self) -> None:
        _locks.add(self)


_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _reset_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
