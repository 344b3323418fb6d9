"""Hands out the pages of the KV cache."""

import heapq

from oploom.errors import OutOfMemoryError
from oploom.host.locks import ForkSafeLock


class PageAllocator:
    """The lowest free page goes first, so that memory which was never needed is never touched."""

    def __init__(self, count: int, page_tokens: int) -> None:
        self.count = count
        self.page_tokens = page_tokens
        self._free = list(range(count))
        self._lock = ForkSafeLock()

    @property
    def used(self) -> int:
        return self.count - len(self._free)

    def grow(self, table: list[int], tokens: int) -> None:
        """Add pages to a sequence's table until it holds `tokens`."""
        missing = -(-tokens // self.page_tokens) - len(table)
        with self._lock:
            if missing > len(self._free):
                raise OutOfMemoryError(
                    f"The KV cache of {self.count * self.page_tokens} tokens is full. "
                    "Finish or close other requests, then try again."
                )
            table += [heapq.heappop(self._free) for _ in range(missing)]

    def release(self, table: list[int]) -> None:
        with self._lock:
            while table:
                heapq.heappush(self._free, table.pop())
