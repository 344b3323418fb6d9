"""The pages of the KV cache: who uses each, and which are kept for their tokens."""

import heapq
from collections import Counter, OrderedDict

from oploom.engine.prefixes import ROOT, PrefixTree
from oploom.engine.scheduler import Sequence


class PagedState:
    """The LayerState of attention layers.

    Sequences share full pages. One that continues from within a page gets a copy, and the caller
    must carry out `copies`, in order, before the next step. Of the pages that nobody uses, the last
    `kept` stay cached. The lowest free page goes first, so that unneeded memory is never touched.
    """

    def __init__(self, count: int, page_tokens: int, kept: int | None = None) -> None:
        self.count = count
        self.page_tokens = page_tokens
        self.copies: list[tuple[int, int]] = []
        self._kept = count if kept is None else kept
        self._free = list(range(count))
        self._users: Counter[int] = Counter()
        # A page always comes before the one that it follows, so only leaves are evicted.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._tree = PrefixTree()

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def reusable(self, sequence: Sequence) -> int:
        return self._match(sequence)[1]

    def attach(self, sequence: Sequence, spare: int) -> bool:
        found, length = self._match(sequence)
        whole = found[: length // self.page_tokens]
        taken = self._pages_for(len(sequence.tokens)) - sum(page in self._users for page in whole)
        if taken + spare > self.available:
            return False
        for page in whole:
            self._hold(page)
        sequence.pages[:] = whole
        sequence.computed, sequence.shared = length, len(whole) * self.page_tokens
        if len(found) > len(whole):
            # Even if that evicts it, it keeps its contents until the copies are done.
            if found[-1] in self._idle:
                self._idle.move_to_end(found[-1])
            self.reserve(sequence, length)
            self.copies.append((found[-1], sequence.pages[-1]))
        return self.reserve(sequence, len(sequence.tokens))

    def reserve(self, sequence: Sequence, length: int) -> bool:
        missing = -(-length // self.page_tokens) - len(sequence.pages)
        if missing <= 0:
            return True
        if missing > self.available:
            return False
        for _ in range(missing):
            if not self._free:
                self._forget(next(iter(self._idle)))
            sequence.pages.append(page := heapq.heappop(self._free))
            self._hold(page)
        return True

    def advance(self, sequence: Sequence, count: int) -> None:
        sequence.computed += count
        if count > 1 or sequence.computed % self.page_tokens == 0:
            self._share(sequence)

    def detach(self, sequence: Sequence, is_sound: bool = True) -> None:
        if is_sound:
            self._share(sequence)
        while sequence.pages:
            self._release(sequence.pages.pop())
        sequence.computed = sequence.shared = 0
        while len(self._idle) > self._kept:
            self._forget(next(iter(self._idle)))

    def _match(self, sequence: Sequence) -> tuple[list[int], int]:
        """The pages that hold the longest cached prefix, and its length."""
        pages, length, size = [ROOT], 0, self.page_tokens
        for start in range(0, sequence.wanted, size):
            content = tuple(sequence.tokens[start : min(start + size, sequence.wanted)])
            page, matched = self._tree.nearest(pages[-1], content)
            pages += [page] * (matched > 0)
            length += matched
            if matched < size:
                break
        return pages[1:], length

    def _share(self, sequence: Sequence) -> None:
        size, pages = self.page_tokens, sequence.pages
        for index in range(sequence.shared // size, self._pages_for(sequence.computed)):
            content = tuple(sequence.tokens[index * size : sequence.computed][:size])
            parent = pages[index - 1] if index else ROOT
            self._tree.remove(pages[index])
            twin, matched = self._tree.nearest(parent, content)
            if matched == size:
                self._hold(twin)
                self._release(pages[index])
                pages[index] = twin
            elif matched < len(content):
                shorter = self._tree.add(parent, content, pages[index])
                if shorter is not None and shorter in self._idle:
                    self._forget(shorter)
        sequence.shared = sequence.computed

    def _hold(self, page: int) -> None:
        self._users[page] += 1
        self._idle.pop(page, None)

    def _release(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            del self._users[page]
            if page in self._tree:
                self._idle[page] = None
            else:
                heapq.heappush(self._free, page)

    def _forget(self, page: int) -> None:
        del self._idle[page]
        self._tree.remove(page)
        heapq.heappush(self._free, page)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)
