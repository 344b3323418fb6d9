"""Slots: the words through which kernels get their tensors and sizes."""

import ctypes
import itertools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, TypeAlias

import numpy as np

from oploom.tensor import Tensor, address_of

Deleter: TypeAlias = Callable[[Any], object]

WORD_BYTES = 8
_clock = itertools.count()


class Slot:
    """One word and an optional deleter.

    Native code reads the word: it is the value of an int, a float or a bool, or the address of a
    tensor's data. Anything larger than a word is held by reference and never copied.
    """

    __slots__ = ("_deleter", "_set_at", "_value", "_word")

    def __init__(
        self, value: Any = None, deleter: Deleter | None = None, word: ctypes.c_int64 | None = None
    ) -> None:
        self._word = ctypes.c_int64() if word is None else word
        self._value: Any = None
        self._deleter: Deleter | None = None
        self._set_at = 0
        if value is not None or deleter is not None:
            self.set(value, deleter)

    @staticmethod
    def is_inline_size(size: int) -> bool:
        return size <= WORD_BYTES

    @property
    def value(self) -> Any:
        return self._value

    @property
    def has_deleter(self) -> bool:
        return self._deleter is not None

    @property
    def address(self) -> int:
        """Where the word is."""
        return ctypes.addressof(self._word)

    def set(self, value: Any, deleter: Deleter | None = None) -> None:
        """Hold `value`, once the deleter of the old value has run."""
        try:
            if self._deleter is not None:
                self.close()
        finally:
            self._value, self._deleter, self._set_at = value, deleter, next(_clock)
            if isinstance(value, Tensor):
                self._word.value = value.data_ptr
            elif isinstance(value, int | np.integer | np.bool_):
                self._word.value = int(value)
            elif isinstance(value, float | np.floating):
                ctypes.c_double.from_buffer(self._word).value = float(value)
            else:
                self._word.value = address_of(value) if isinstance(value, np.ndarray) else 0

    def lend(self, value: object, word: int) -> None:
        """A quicker `set`, with no deleter, for what a plan passes with each call."""
        if self._deleter is not None:
            self.close()
        self._value, self._word.value = value, word

    def set_owned(self, value: Any) -> None:
        """Hold `value`, with its own `close` or `release`, if it has one, as the deleter."""
        self.set(value, _release)

    def close(self) -> None:
        """Run the deleter, if there is one, and hold nothing."""
        value, deleter = self._value, self._deleter
        self._value, self._deleter, self._word.value = None, None, 0
        if deleter is not None:
            deleter(value)


def adjacent_slots(count: int) -> list[Slot]:
    """Slots whose words share cache lines, as a plan reads them one after another."""
    words = (ctypes.c_int64 * count)()
    return [Slot(word=ctypes.c_int64.from_buffer(words, i * WORD_BYTES)) for i in range(count)]


def close_all(slots: Iterable[Slot]) -> None:
    """Run every deleter, the last one set first, even if some raise."""
    with ExitStack() as stack:
        for slot in sorted(slots, key=lambda slot: slot._set_at):
            stack.callback(slot.close)


def take_back(slots: list[Slot]) -> None:
    """A `close_all` that is quick for lent slots, on which a kernel seldom sets a deleter."""
    for slot in slots:
        if slot._deleter is not None:
            return close_all(slots)
        slot._value, slot._word.value = None, 0


def _release(value: Any) -> None:
    if release := getattr(value, "close", None) or getattr(value, "release", None):
        release()
