"""Reads text files and piped input."""

import io
import json
import select
import sys
import time
from pathlib import Path
from typing import BinaryIO, cast

from oploom.errors import PromptTooLongError, RequestError

# Beyond any model's context, and an end to a pipe that has none.
_MAX_PIPED_CHARACTERS = 1 << 25
_PIECE_CHARACTERS = 1 << 20
_POLL_SECONDS = 0.01


def read_file(path: Path, max_characters: int) -> str:
    try:
        with path.open("rb") as stream:
            return _read(stream, str(path), max_characters)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from None


def read_piped() -> str:
    text = _read(sys.stdin.buffer, "The piped input", _MAX_PIPED_CHARACTERS + 1)
    if len(text) > _MAX_PIPED_CHARACTERS:
        raise PromptTooLongError(
            f"The piped input has over {_MAX_PIPED_CHARACTERS} characters. Shorten it."
        )
    return text.rstrip("\n")


def pipe_stirs_within(seconds: float) -> bool:
    """Whether standard input begins, or ends, in that time."""
    try:
        if sys.platform == "win32":  # There, `select` takes only sockets.
            import _winapi
            import msvcrt

            pipe, deadline = msvcrt.get_osfhandle(sys.stdin.fileno()), time.monotonic() + seconds
            while not _winapi.PeekNamedPipe(pipe)[0]:
                if time.monotonic() > deadline:
                    return False
                time.sleep(_POLL_SECONDS)
            return True
        return bool(select.select([sys.stdin], [], [], seconds)[0])
    except OSError:  # It has ended, or is no pipe.
        return True


def _read(stream: BinaryIO, name: str, max_characters: int) -> str:
    """The start of a UTF-8, -16 or -32 text, with no byte-order mark and with plain newlines."""
    buffered = cast(io.BufferedReader, stream)
    text = io.TextIOWrapper(buffered, encoding=json.detect_encoding(buffered.peek()))
    try:
        # One large read would reserve memory for all that it might get.
        pieces = []
        while piece := text.read(min(max_characters, _PIECE_CHARACTERS)):
            pieces.append(piece)
            max_characters -= len(piece)
        return "".join(pieces)
    except UnicodeError:
        raise RequestError(f"{name} is not Unicode text. Save it as UTF-8.") from None
    finally:
        text.detach()
