"""The output file. It is only ever added to, and is itself the record of what is done."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from oploom.batch.ledger import Ledger
from oploom.batch.results import LINE_OPENING, Result
from oploom.errors import OploomError, RequestError

_HEAD_BYTES = 1 << 12
_PADDING = b"\xef\xbb\xbf \t\r\n"
# Windows keeps readers out of a locked range, so the lock is on a byte far into the file.
_WINDOWS_LOCK_OFFSET = (1 << 31) - 2


class OutputFile:
    def __init__(self, path: Path, file: BinaryIO, ledger: Ledger) -> None:
        self._path = path
        self._file = file
        self._ledger = ledger
        self._size = 0
        self._fault: str | None = None

    def recover(self, model_name: str) -> None:
        """Enter the results so far in the ledger. The file changes only if all of them belong."""
        line = b"\n"
        for number, line in enumerate(self._read_lines(), 1):
            if line.strip(_PADDING):
                fields = _parse(line)
                if fields is None and self._is_torn(line):
                    self._file.truncate(self._size)
                    return
                if objection := self._adopt(Result.decode(fields), model_name):
                    raise RequestError(
                        f"Cannot resume {self._path}: its line {number} {objection}. The file is "
                        "unchanged. Choose another output, or delete what does not belong in it."
                    )
            self._size += len(line)
        if not line.endswith(b"\n"):
            self._write(b"\n")

    def append(self, result: Result) -> None:
        self._write(result.encode())
        self._ledger.mark_done(result)

    def _adopt(self, result: Result | None, model_name: str) -> str | None:
        """Count a result as done, or say why not."""
        if result is None:
            return "is not the result of a batch request"
        if not result.id.isascii() or not self._ledger.has(result.id):
            return "answers a request that is not in this input, or has been edited since"
        if self._ledger.is_done(result.id):
            return "repeats an earlier line"
        author = str(result.body.get("model", model_name))
        if Path(author) != Path(model_name):
            return f"was answered by {author}, not by {model_name}"
        self._ledger.mark_done(result)
        return None

    def _read_lines(self) -> Iterator[bytes]:
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            while head := reader.readline(_HEAD_BYTES):
                # What is plainly no result is not read to its end, which may be far away.
                goes_on = head.lstrip(_PADDING).startswith((b"{", b"\0")) and head[-1:] != b"\n"
                yield head + reader.readline() if goes_on else head

    def _is_torn(self, line: bytes) -> bool:
        if line.endswith(b"\n"):
            return False
        if self._ledger.tally.done:
            # A power cut can leave zeros where the last write should be.
            return line.startswith((b"{", b"\0"))
        # With no whole line to vouch for the file, the torn one must.
        opening, rest = line[: len(LINE_OPENING)], line[len(LINE_OPENING) :]
        start_of_id = rest.partition(b'"')[0].decode(errors="replace")
        return LINE_OPENING.startswith(opening) and self._ledger.has_id_starting(start_of_id)

    def _write(self, data: bytes) -> None:
        if self._fault is None:
            self._fault = self._try_write(data)
        # After one failure nothing more is written, so that only the last line can be torn.
        if self._fault is not None:
            raise OploomError(f"Cannot write to {self._path}: {self._fault}.")

    def _try_write(self, data: bytes) -> str | None:
        status = os.fstat(self._file.fileno())
        if status.st_size != self._size or not status.st_nlink:
            return "another program has changed it"
        try:
            self._size += len(data)
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            return error.strerror
        return None


@contextmanager
def open_output(path: Path, ledger: Ledger, model_name: str) -> Iterator[OutputFile]:
    if path.exists() and not path.is_file():
        raise RequestError(f"{path} is not a regular file, which a batch needs to resume.")
    try:
        # Unbuffered, so that a result outlives the process as soon as it is written.
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise RequestError(f"Cannot write to {path}: {error.strerror}.") from None
    with file:
        _lock(file, path)
        output = OutputFile(path, file, ledger)
        output.recover(model_name)
        yield output
        os.fsync(file.fileno())


def _lock(file: BinaryIO, path: Path) -> None:
    """The system drops this lock when the process ends, however it ends."""
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(_WINDOWS_LOCK_OFFSET)
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise RequestError(
            f"Another process is writing to {path}. Wait for it, or choose another output."
        ) from None


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
