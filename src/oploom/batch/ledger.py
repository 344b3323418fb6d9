"""Which lines a batch has, and which of them are done."""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass

import xxhash

from oploom.batch.inputs import BadLine, Request, parse_line
from oploom.batch.results import ID_PREFIX, Result

# `name` is a digest of the custom_id, or of the text where there is none, and `repeat` counts
# the earlier lines of that name.
_SCHEMA = """
    CREATE TABLE lines (number INTEGER PRIMARY KEY, id TEXT UNIQUE, name BLOB, repeat, text BLOB);
    CREATE INDEX names ON lines (name, repeat);
    CREATE TABLE done (id TEXT PRIMARY KEY);
"""


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    id: str
    size: int
    content: Request | BadLine


@dataclass(slots=True)
class Tally:
    total: int = 0
    done: int = 0
    failed: int = 0


class Ledger:
    """Keeps the lines in a temporary database, so that memory does not grow with their number."""

    def __init__(self) -> None:
        self.tally = Tally()
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)
        self._query = self._database.execute

    def close(self) -> None:
        self._database.close()

    def add(self, number: int, text: bytes, custom_id: str | None) -> None:
        name = xxhash.xxh128_digest(text if custom_id is None else b"\n" + custom_id.encode())
        (last,) = self._query("SELECT max(repeat) FROM lines WHERE name = ?", [name]).fetchone()
        repeat = 0 if last is None else last + 1
        # The id ties a result to what its line says, not to where the line is.
        id = ID_PREFIX + xxhash.xxh128_hexdigest(text, seed=repeat)
        self._query("INSERT INTO lines VALUES (?, ?, ?, ?, ?)", [number, id, name, repeat, text])
        self.tally.total += 1

    def has_id_starting(self, start: str) -> bool:
        row = self._query("SELECT id FROM lines WHERE id >= ? ORDER BY id", [start]).fetchone()
        return row is not None and row[0].startswith(start)

    def has(self, id: str) -> bool:
        return self._query("SELECT 1 FROM lines WHERE id = ?", [id]).fetchone() is not None

    def is_done(self, id: str) -> bool:
        return self._query("SELECT 1 FROM done WHERE id = ?", [id]).fetchone() is not None

    def mark_done(self, result: Result) -> None:
        self._query("INSERT INTO done VALUES (?)", [result.id])
        self.tally.done += 1
        self.tally.failed += result.error is not None

    def pending(self) -> Iterator[Line]:
        rows = self._query("SELECT number, id, name, repeat, text FROM lines ORDER BY number")
        for number, id, name, repeat, text in rows:
            if self.is_done(id):
                continue
            content = parse_line(text)
            if repeat and content.custom_id is not None:
                content = self._as_duplicate(content.custom_id, name)
            yield Line(number, id, len(text), content)

    def _as_duplicate(self, custom_id: str, name: bytes) -> BadLine:
        query = "SELECT number FROM lines WHERE name = ? AND repeat = 0"
        (first,) = self._query(query, [name]).fetchone()
        # With the custom_id, this result would hide the real one from a reader that keys on it.
        return BadLine("duplicate_custom_id", f"Line {first} has the custom_id {custom_id!r} too.")
