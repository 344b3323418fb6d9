"""Finds the pages that hold the start of a list of tokens."""

from bisect import bisect_left, insort
from collections import defaultdict
from itertools import takewhile
from operator import eq

ROOT = -1

Content = tuple[int, ...]


class PrefixTree:
    """Each page hangs under the one before it. Tokens are compared in full, never by a hash."""

    def __init__(self) -> None:
        # Sorted, so that the nearest match to any content is beside where it would go.
        self._children: dict[int, list[tuple[Content, int]]] = defaultdict(list)
        self._places: dict[int, tuple[int, Content]] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._places

    def nearest(self, parent: int, content: Content) -> tuple[int, int]:
        """The child that starts with the most of `content`, and how much that is."""
        siblings, best = self._children.get(parent, []), (ROOT, 0)
        at = bisect_left(siblings, (content,))
        for held, page in reversed(siblings[max(at - 1, 0) : at + 1]):
            if held == content:
                return page, len(content)
            if (length := sum(takewhile(bool, map(eq, held, content)))) > best[1]:
                best = page, length
        return best

    def add(self, parent: int, content: Content, page: int) -> int | None:
        """If a sibling holds only the start of `content`, it is removed and given back."""
        siblings = self._children[parent]
        insort(siblings, (content, page))
        self._places[page] = parent, content
        if at := bisect_left(siblings, (content,)):
            held, shorter = siblings[at - 1]
            if content[: len(held)] == held:
                self.remove(shorter)
                return shorter
        return None

    def remove(self, page: int) -> None:
        if page in self._places:
            parent, content = self._places.pop(page)
            siblings = self._children[parent]
            del siblings[bisect_left(siblings, (content, page))]
            if not siblings:
                del self._children[parent]
