"""The chat in a terminal."""

from __future__ import annotations

import io
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from oploom.cli import terminal
from oploom.cli.replies import ShownReply
from oploom.errors import GenerationError, RequestError

if TYPE_CHECKING:
    from oploom.api import Message, Model

_INPUT_MARK = ">>> "
_HOW_TO_LEAVE = "Ctrl-Z and Enter leave." if sys.platform == "win32" else "Ctrl-D leaves."
_USUAL_REPLY_TOKENS = 1024


class Chat:
    """A conversation. `opening`, the system message if there is one, is never dropped."""

    def __init__(self, model: Model, opening: list[Message], options: dict[str, Any]) -> None:
        self._model = model
        self._opening = opening
        self._options = options
        self._turns: list[Message] = []

    def converse(self) -> None:
        """Answer line after line, until the input ends."""
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` editing and history)
        if isinstance(sys.stdin, io.TextIOWrapper):
            # Some terminals erase only the last byte of a character.
            sys.stdin.reconfigure(errors="replace")

        # A model with no template, or a system message that leaves no room, fails here at once.
        self._model.stream([*self._opening, {"role": "user", "content": "?"}], **self._options)
        terminal.notice(f"Chatting with {self._model.name}. Ctrl-C stops a reply; {_HOW_TO_LEAVE}")
        while True:
            try:
                if (line := _read_line()).strip():
                    self._answer(line)
            except EOFError:
                terminal.notice("")
                return
            except KeyboardInterrupt:
                terminal.notice(f"\nStopped. {_HOW_TO_LEAVE}")
            except (RequestError, GenerationError) as error:
                terminal.error(str(error))

    def _answer(self, line: str) -> None:
        question = {"role": "user", "content": line}
        turns = self._turns_that_fit(question)
        stream = self._model.stream([*self._opening, *turns, question], **self._options)
        if dropped := (len(self._turns) - len(turns)) // 2:
            oldest = "turn" if dropped == 1 else f"{dropped} turns"
            terminal.notice(f"The context is full: dropped the oldest {oldest}.")
        self._turns = turns
        reply = ShownReply(self._model.context)
        try:
            reply.show(stream)
        finally:
            if reply.text:
                self._turns += [question, {"role": "assistant", "content": reply.text}]

    def _turns_that_fit(self, question: Message) -> list[Message]:
        """The latest questions and answers that leave room for `question` and a reply."""
        context = self._model.context
        reply_tokens = min(self._options.get("max_tokens", _USUAL_REPLY_TOKENS), context // 4)
        turns = self._turns
        while turns and self._count([*self._opening, *turns, question]) + reply_tokens > context:
            turns = turns[2:]
        return turns

    def _count(self, messages: list[Message]) -> int:
        template_kwargs = self._options.get("chat_template_kwargs")
        return len(self._model.tokenizer.encode_chat(messages, template_kwargs))


def _read_line() -> str:
    if sys.stdout.isatty():
        return input(_INPUT_MARK)
    # `input` would write its mark into the file that collects the replies.
    print(_INPUT_MARK, end="", file=sys.stderr, flush=True)
    return input()
