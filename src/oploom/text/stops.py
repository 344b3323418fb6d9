"""Find stop strings in text that arrives in pieces."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import itemgetter


@dataclass(slots=True, eq=False)
class _Prefix:
    """The first `length` characters that the sorted stop strings from `first` to `end` share."""

    length: int
    first: int
    end: int
    fallback: _Prefix | None = None
    """The longest other prefix that this one ends with."""
    match: str | None = None
    """The longest stop string that this prefix ends with."""
    successors: dict[str, _Prefix] = field(default_factory=dict)


class StopMatcher:
    """Aho and Corasick's automaton, built only as far as the text explores it."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.match: str | None = None
        self._stops = sorted(stops)
        self._prefix = self._empty = _Prefix(0, 0, len(self._stops))
        self._held = ""

    def release(self, new_text: str) -> str:
        """The text that can be no part of a stop string, up to the first one to be completed."""
        if self.match is not None:
            return ""
        text, prefix = self._held + new_text, self._prefix
        for end, character in enumerate(new_text, len(self._held) + 1):
            prefix = prefix.successors.get(character) or self._explore(prefix, character)
            if prefix.match is not None:
                self.match, self._held = prefix.match, ""
                return text[: end - len(prefix.match)]
        safe = len(text) - prefix.length
        self._prefix, self._held = prefix, text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The text held back, now that nothing follows it."""
        held, self._held, self._prefix = self._held, "", self._empty
        return held

    def _explore(self, start: _Prefix, character: str) -> _Prefix:
        unexplored = []
        known: _Prefix | None = start
        while known is not None and character not in known.successors:
            unexplored.append(known)
            known = known.fallback
        successor = self._empty if known is None else known.successors[character]
        for prefix in reversed(unexplored):
            length = prefix.length + 1
            key = itemgetter(slice(prefix.length, length))
            first = bisect_left(self._stops, character, prefix.first, prefix.end, key=key)
            end = bisect_right(self._stops, character, first, prefix.end, key=key)
            if first < end:
                shortest = self._stops[first]
                match = shortest if len(shortest) == length else successor.match
                successor = _Prefix(length, first, end, successor, match)
            prefix.successors[character] = successor
        return successor
