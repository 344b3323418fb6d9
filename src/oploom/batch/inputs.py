"""The input file, and the request on each of its lines."""

import io
import json
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic_core import from_json

from oploom.errors import RequestError
from oploom.protocols import PROTOCOLS
from oploom.protocols.limits import BODY_BYTES
from oploom.protocols.wire import Json

_PADDING = "\ufeff \t\n"  # Files that were joined have a byte-order mark at each seam.


@dataclass(frozen=True, slots=True)
class Request:
    custom_id: str
    url: str
    body: Json


@dataclass(frozen=True, slots=True)
class BadLine:
    code: str
    message: str
    custom_id: str | None = None


def read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number. One that is over the limit comes empty."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek())
            # A byte that is not UTF-8 is passed on, to fail only its own line.
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            for number, line in enumerate(iter(lambda: text.readline(BODY_BYTES + 1), ""), 1):
                if len(line.removesuffix("\n")) > BODY_BYTES:
                    while line and not line.endswith("\n"):
                        line = text.readline(BODY_BYTES)
                    yield number, b""
                elif line := line.strip(_PADDING):
                    yield number, line.encode(errors="surrogateescape")
    except UnicodeError:
        raise RequestError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from None


def parse_line(line: bytes) -> Request | BadLine:
    if not line:
        return BadLine("line_too_long", f"The line is over the limit of {BODY_BYTES >> 20} MiB.")
    try:
        fields = from_json(line.decode(), allow_inf_nan=False, cache_strings="keys")
    except UnicodeError:
        return BadLine("invalid_encoding", "The line is not UTF-8.")
    except ValueError as error:
        problem = str(error).replace("at line 1 ", "at ")
        return BadLine("invalid_json_line", f"The line is not valid JSON: {problem}.")
    if not isinstance(fields, dict):
        return BadLine("invalid_json_line", "The line must be one JSON object.")

    custom_id, url, body = (fields.get(name) for name in ("custom_id", "url", "body"))

    def wrong(name: str, expected: str) -> BadLine:
        found = f"not {reprlib.repr(fields[name])}" if name in fields else "but it is missing"
        return BadLine(f"invalid_{name}", f"{name} must be {expected}, {found}.", custom_id)

    if not isinstance(custom_id, str) or not custom_id:
        return replace(wrong("custom_id", "a string that is not empty"), custom_id=None)
    if fields.get("method", "POST") != "POST":
        return wrong("method", "POST")
    if not isinstance(url, str) or url not in PROTOCOLS:
        return wrong("url", f"one of {', '.join(PROTOCOLS)}")
    if not isinstance(body, dict):
        return wrong("body", "an object")
    if body.get("stream") is True:
        return BadLine("invalid_body", "A batch cannot stream. Leave stream out.", custom_id)
    return Request(custom_id, url, body)
