"""Shows a reply as it is made: its answer on standard output, its reasoning on standard error."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING

from oploom.cli import terminal
from oploom.cli.speed import read_timed

if TYPE_CHECKING:
    from oploom.api import Delta, Stream


class ShownReply:
    """Keeps the text that was shown, so that an interrupted reply is not lost."""

    def __init__(self, context: int) -> None:
        self.text = ""
        self._context = context
        self._cut_short = self._is_reasoning = False

    def show(self, stream: Stream) -> None:
        try:
            with closing(stream):
                speed = read_timed(stream, self._show_delta)
        finally:
            if self.text:
                terminal.write("\n")
            elif self._is_reasoning:
                terminal.aside("\n")
        used = speed.usage.prompt_tokens + speed.usage.completion_tokens
        if self._cut_short and used >= self._context:
            terminal.notice(f"The reply was cut short: it filled the context of {self._context}.")
        elif self._is_reasoning:
            remedy = " Raise --max-tokens." if self._cut_short else ""
            terminal.notice(f"The reply ended in its reasoning, with no answer.{remedy}")
        terminal.notice(str(speed))

    def _show_delta(self, delta: Delta) -> None:
        self.text += delta.text
        self._cut_short = delta.finish_reason == "length"
        if delta.reasoning:
            self._is_reasoning = True
            terminal.aside(delta.reasoning)
        if delta.text and self._is_reasoning:
            self._is_reasoning = False
            terminal.aside("\n\n")
        terminal.write(delta.text)
