"""Split a reply into reasoning, answer and tool calls as it arrives."""

import json
import re
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

from oploom.text.markup import ARGUMENTS, CALL_ID, LLAMA, MISTRAL_NAMED, Markup, ReasoningFormat
from oploom.text.messages import short_id
from oploom.text.scanner import Reading, Scanner
from oploom.text.tools import NAME_CHARACTER

_WORD = re.compile(NAME_CHARACTER + "*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_IGNORED_KEYS = ("type", "id")


@dataclass(frozen=True, slots=True)
class ToolCall:
    """`arguments` is JSON text. In a delta it is the next piece of the call with this `index`."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Text is held back while it may be markup, and given out as text if it proves not to be."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._names = markup.toolbox.allowed if markup.toolbox else {}
        self._scanner = Scanner()
        self._parts = Parts()
        self._calls_begun = self._whole_calls = 0
        self._reading = self._reply()

    @property
    def has_whole_calls(self) -> bool:
        """Whether there were calls, and the arguments of each are JSON."""
        return 0 < self._calls_begun == self._whole_calls

    def push(self, text: str, *, last: bool = False) -> Parts:
        """What `text` adds to each part of the reply."""
        self._scanner.text += text
        self._scanner.ended = last
        self._parts = Parts()
        next(self._reading, None)
        return self._parts

    def _add_reasoning(self, text: str) -> None:
        self._parts.reasoning += text

    def _add_text(self, text: str) -> None:
        self._parts.text += text

    def _reply(self) -> Reading[None]:
        if self._markup.reasoning:
            yield from self._reasoning(self._markup.reasoning)
        if self._names:
            yield from self._text_and_calls()
        yield from self._scanner.rest(self._add_text)

    def _reasoning(self, format: ReasoningFormat) -> Reading[None]:
        scanner = self._scanner
        is_opened = yield from scanner.accept_after_space(format.opener)
        if is_opened or self._markup.starts_in_reasoning:
            yield from scanner.span()
            yield from scanner.until(format.closer, self._add_reasoning)
            yield from scanner.span()
            yield from scanner.accept(format.closer)
            for character in format.gap:
                yield from scanner.accept(character)

    def _text_and_calls(self) -> Reading[None]:
        scanner, opener = self._scanner, self._markup.calls.opener
        if self._markup.calls is LLAMA:
            yield from self._calls()
        while (yield from scanner.until(opener, self._add_text)):
            start = scanner.at
            yield from scanner.accept_after_space(opener)
            if not (yield from self._calls()):
                self._add_text(scanner.text[start : scanner.at])
        if self._calls_begun:
            yield from scanner.span()

    def _calls(self) -> Reading[bool]:
        """Read what follows an opener, or read nothing if that is no call."""
        scanner, format = self._scanner, self._markup.calls
        start = scanner.at
        if format.opener == MISTRAL_NAMED.opener and (yield from self._named_call()):
            return True
        scanner.at = start
        is_array = yield from scanner.accept_after_space("[")
        if not (yield from self._object_call()):
            scanner.at = start
            return False
        while True:
            end = scanner.at
            if not (yield from scanner.accept_after_space(",")):
                yield from scanner.accept_after_space(";")
            if not (yield from self._object_call()):
                break
        scanner.at = end
        if is_array:
            yield from scanner.accept_after_space("]")
        if format.closer:
            yield from scanner.accept_after_space(format.closer, or_cut_short=True)
        return True

    def _named_call(self) -> Reading[bool]:
        """`name[ARGS]{...}`"""
        scanner = self._scanner
        yield from scanner.span()
        name = yield from scanner.span(_WORD)
        if name not in self._names:
            return False
        if (yield from scanner.accept(CALL_ID)):
            yield from scanner.span(_WORD)
        yield from scanner.accept(ARGUMENTS)
        yield from scanner.span()
        if (yield from scanner.peek()) != "{":
            return False
        yield from self._stream_arguments(name)
        return True

    def _object_call(self) -> Reading[bool]:
        """`{"name": ..., "arguments": {...}}`, with its members in any order."""
        scanner = self._scanner
        if not (yield from scanner.accept_after_space("{")):
            return False
        name, arguments = None, None
        while key := (yield from self._key()):
            if key in _ARGUMENT_KEYS and arguments is None:
                if name and (yield from scanner.peek()) == "{":
                    yield from self._stream_arguments(name)
                    yield from self._end_of_object()
                    return True
                if (arguments := (yield from self._whole_arguments())) is None:
                    return False
            elif key == "name" and name is None:
                if (name := (yield from self._string())) not in self._names:
                    return False
            elif not (yield from self._ignored_value(key)):
                return False
            if name and (yield from scanner.accept_after_space("}")):
                self._parts.tool_calls.append(self._begin_call(name, arguments or "{}"))
                self._whole_calls += 1
                return True
            if not (yield from scanner.accept_after_space(",")):
                break
        return False

    def _end_of_object(self) -> Reading[None]:
        scanner = self._scanner
        end = scanner.at
        while (yield from scanner.accept_after_space(",")):
            if not (yield from self._ignored_value((yield from self._key()))):
                break
            end = scanner.at
        scanner.at = end
        yield from scanner.accept_after_space("}")

    def _ignored_value(self, key: str | None) -> Reading[bool]:
        # More than a word is text that a missing quote has swallowed.
        value = (yield from self._string()) if key in _IGNORED_KEYS else None
        return value is not None and _WORD.fullmatch(value) is not None

    def _key(self) -> Reading[str | None]:
        key = yield from self._string()
        if key is None or not (yield from self._scanner.accept_after_space(":")):
            return None
        yield from self._scanner.span()
        return key

    def _string(self) -> Reading[str | None]:
        yield from self._scanner.span()
        value = _parsed((yield from self._value('"')))
        return value if isinstance(value, str) else None

    def _whole_arguments(self) -> Reading[str | None]:
        # Some models quote the object, as OpenAI's protocol does.
        text = (yield from self._value("{")) or (yield from self._string()) or ""
        return text if isinstance(_parsed(text), dict) else None

    def _value(self, first_character: str) -> Reading[str]:
        pieces: list[str] = []
        if (yield from self._scanner.peek()) == first_character:
            yield from self._scanner.json_value(pieces.append)
        return "".join(pieces)

    def _stream_arguments(self, name: str) -> Reading[None]:
        call, pieces = self._begin_call(name, ""), []

        def send(piece: str) -> None:
            pieces.append(piece)
            self._parts.tool_calls.append(replace(call, arguments=piece))

        yield from self._scanner.json_value(send)
        self._whole_calls += _parsed("".join(pieces)) is not None

    def _begin_call(self, name: str, arguments: str) -> ToolCall:
        self._calls_begun += 1
        return ToolCall(self._calls_begun - 1, short_id(uuid.uuid4().hex), name, arguments)


def _parsed(text: str) -> Any:
    try:
        # Python reads NaN and Infinity, which are not JSON; `int` refuses them.
        return json.loads(text, parse_constant=int)
    except (ValueError, RecursionError):
        return None
