"""Output. Results go to standard output, and everything else to standard error."""

import errno
import io
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_DIM, _RED = 2, 31
_UNBOUNDED_WIDTH = 10_000

# A terminal would obey these. Spelled out, they can only be read.
_CONTROL_CHARACTERS = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"
} | {ord("\r"): ""}


def prepare() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may say what the locale's encoding cannot spell.
        sys.stdout.reconfigure(errors="replace")
    logging.getLogger("oploom").addHandler(_NOTICES)


def harmless(text: str) -> str:
    return text.translate(_CONTROL_CHARACTERS)


def write(text: str) -> None:
    """Send text at once: unchanged to a pipe or a file, harmless to a terminal."""
    try:
        sys.stdout.write(harmless(text) if sys.stdout.isatty() else text)
        sys.stdout.flush()
    except OSError as failure:
        # Python would otherwise try the unsent text again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if sys.platform == "win32" and failure.errno == errno.EINVAL:
            raise BrokenPipeError from failure  # So Windows reports a pipe with no reader.
        raise


def notice(message: str) -> None:
    _tell(message, _DIM)


def aside(text: str) -> None:
    """Send text that is no part of the result, in the style of a notice, and end no line."""
    _tell(text, _DIM, end="")


def error(message: str) -> None:
    _tell(f"error: {' '.join(message.splitlines())}", _RED)


def _tell(message: str, style: int, end: str = "\n") -> None:
    line = harmless(message)
    # Of the consoles of Windows, only its Terminal obeys colour codes unasked.
    has_colour = sys.platform != "win32" or "WT_SESSION" in os.environ
    if has_colour and sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
        line = f"\x1b[{style}m{line}\x1b[0m"
    print(line, end=end, file=sys.stderr, flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> None:
    """Print a table whose columns hold numbers after the first `text_columns`."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        grid.add_column(
            heading, justify="left" if index < text_columns else "right", overflow="fold"
        )
    for row in rows:
        grid.add_row(*(Text(harmless(cell)) for cell in row))
    # Only a terminal has a width to fold long cells at.
    Console(width=None if sys.stdout.isatty() else _UNBOUNDED_WIDTH).print(grid)


def progress(items: Sequence[T], description: str) -> Iterator[T]:
    """Go through `items`, with a bar if someone is watching."""
    if not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    # A thread that redraws the bar would take a core from the work that is being timed.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task(description, total=len(items))
        for item in items:
            bar.refresh()
            yield item
            bar.advance(task)


def write_json(report: dict[str, Any]) -> None:
    write(json.dumps(report, indent=2) + "\n")


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


_NOTICES = _NoticeHandler()
