"""Read text that arrives in pieces as though it were whole.

Each reading method is a generator, which yields while its outcome depends on text yet to come.
So no outcome depends on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        """The next character. It may be set back, though not to before an `until` or a `rest`."""
        self.ended = False

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def accept(self, literal: str, *, or_cut_short: bool = False) -> Reading[bool]:
        """Pass over `literal` if it comes next."""
        while (found := self.text[self.at : self.at + len(literal)]) != literal:
            if not literal.startswith(found) or (self.ended and not or_cut_short):
                return False
            if self.ended:
                break
            yield
        self.at += len(found)
        return True

    def accept_after_space(self, literal: str, *, or_cut_short: bool = False) -> Reading[bool]:
        start = self.at
        yield from self.span()
        if (yield from self.accept(literal, or_cut_short=or_cut_short)):
            return True
        self.at = start
        return False

    def span(self, run: re.Pattern[str] = _SPACE) -> Reading[str]:
        """Pass over a `run` of any number of characters of one class."""
        start = self.at
        while (yield from self.peek()) and (match := run.match(self.text, self.at)) and match[0]:
            self.at = match.end()
        return self.text[start : self.at]

    def until(self, marker: str, sink: Sink) -> Reading[bool]:
        """Send on the text up to the white space before `marker` or the end. Say if it came."""
        while True:
            self.text, self.at = self.text[self.at :], 0
            found = self.text.find(marker)
            end = found if found >= 0 else self._start_of_possible(marker)
            self.at = len(self.text[:end].rstrip())
            sink(self.text[: self.at])
            if found >= 0 or self.ended:
                return found >= 0
            yield

    def rest(self, sink: Sink) -> Reading[None]:
        while True:
            sink(self.text[self.at :])
            self.text, self.at = "", 0
            if self.ended:
                return
            yield

    def json_value(self, sink: Sink) -> Reading[None]:
        """Send on the object or string that comes next, or as much of it as there is."""
        depth, in_string, escaped = 0, False, False
        while (yield from self.peek()):
            start = self.at
            for character in self.text[start:]:
                if in_string:
                    in_string = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                elif character == "<":  # Markup resumes: the model forgot a brace.
                    sink(self.text[start : self.at])
                    return
                else:
                    in_string = character == '"'
                    depth += (character == "{") - (character == "}")
                self.at += 1
                if not depth and not in_string:
                    sink(self.text[start : self.at])
                    return
            sink(self.text[start:])

    def _start_of_possible(self, marker: str) -> int:
        # No marker has its first character twice.
        start = self.text.rfind(marker[0], -len(marker))
        is_possible = start >= 0 and not self.ended and marker.startswith(self.text[start:])
        return start if is_possible else len(self.text)
