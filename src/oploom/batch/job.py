"""Takes a batch from wherever it stands to its end."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from oploom.batch.inputs import BadLine, Request, parse_line, read_lines
from oploom.batch.ledger import Ledger, Line
from oploom.batch.outputs import OutputFile, open_output
from oploom.batch.results import Result
from oploom.errors import OploomError, RequestError
from oploom.protocols import wire
from oploom.protocols.wire import Json

Answerer = Callable[[str, Json], Awaitable[tuple[int, Json]]]
"""Gives the status and the response for a url and a body. By raising, it stops the batch."""

# The replies in flight: enough that one is always waiting when the engine has room for it.
WINDOW = 256
_BYTES_FOR_EACH_PLACE = 128 << 10


class Job:
    def __init__(self, ledger: Ledger, output: OutputFile) -> None:
        self.tally = ledger.tally
        self._ledger = ledger
        self._output = output

    async def run(
        self, answer: Answerer, on_result: Callable[[Result], None], window: int = WINDOW
    ) -> None:
        """Answer the lines that have no result yet, and write each result as soon as it is made."""
        free = window
        has_room = asyncio.Event()

        async def settle(line: Line) -> None:
            nonlocal free
            result = await _result_of(line, answer)
            self._output.append(result)
            on_result(result)
            free += _places(line)
            has_room.set()

        try:
            async with asyncio.TaskGroup() as tasks:
                for line in self._ledger.pending():
                    free -= _places(line)
                    tasks.create_task(settle(line))
                    while free <= 0:
                        has_room.clear()
                        await has_room.wait()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


@contextmanager
def open_job(source: Path, target: Path, model_name: str) -> Iterator[Job]:
    """Read the input, lock the output, and find out what an earlier run has done."""
    try:
        with closing(Ledger()) as ledger:
            _enter_lines(source, ledger)
            if target.exists() and target.samefile(source):
                raise RequestError(f"{target} is the input. Choose another file for the output.")
            with open_output(target, ledger, model_name) as output:
                yield Job(ledger, output)
    except sqlite3.OperationalError as error:
        raise OploomError(
            f"Cannot keep a temporary copy of {source}: {error}. Set TMPDIR to a folder with room."
        ) from None


def _enter_lines(source: Path, ledger: Ledger) -> None:
    first_problem, has_request = None, False
    for number, text in read_lines(source):
        content = parse_line(text)
        ledger.add(number, text, content.custom_id)
        if isinstance(content, Request):
            has_request = True
        elif first_problem is None:
            first_problem = f"Line {number}: {content.message}"
    if first_problem and not has_request:
        raise RequestError(
            f"No line of {source} is a request, which is a JSON object with a custom_id, a url and "
            f"a body, all on one line. {first_problem}"
        )


def _places(line: Line) -> int:
    """A line takes more of the window if it is large or asks for several replies."""
    n = line.content.body.get("n") if isinstance(line.content, Request) else None
    return max(1, n if isinstance(n, int) else 1, line.size // _BYTES_FOR_EACH_PLACE)


async def _result_of(line: Line, answer: Answerer) -> Result:
    def error(code: str, message: str) -> Json:
        return {"code": code, "message": f"Line {line.number}: {message}"}

    content = line.content
    if isinstance(content, BadLine):
        return Result(line.id, content.custom_id, None, error(content.code, content.message))
    status, body = await answer(content.url, content.body)
    response = {"status_code": status, "request_id": wire.new_id("req_"), "body": body}
    fault = None if status == 200 else body["error"]
    problem = fault and error(fault.get("code") or fault["type"], fault["message"])
    return Result(line.id, content.custom_id, response, problem)
