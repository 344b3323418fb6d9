"""Shows a reply as it is made."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING

from oploom.cli import terminal
from oploom.cli.speed import read_timed

if TYPE_CHECKING:
    from oploom.api import Delta


class ShownReply:
    """Keeps the text that was shown, so that an interrupted reply is not lost."""

    def __init__(self, context: int) -> None:
        self.text = ""
        self._context = context
        self._cut_short = False

    def show(self, stream: Generator[Delta, None, None]) -> None:
        try:
            with closing(stream):
                speed = read_timed(stream, self._show_delta)
        finally:
            if self.text:
                terminal.write("\n")
        used = speed.usage.prompt_tokens + speed.usage.completion_tokens
        if self._cut_short and used >= self._context:
            terminal.notice(f"The reply was cut short: it filled the context of {self._context}.")
        terminal.notice(str(speed))

    def _show_delta(self, delta: Delta) -> None:
        self.text += delta.text
        self._cut_short = delta.finish_reason == "length"
        terminal.write(delta.text)
