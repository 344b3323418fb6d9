"""How threads and asyncio tasks read what a job gives."""

import contextlib
from collections.abc import Callable
from queue import SimpleQueue
from typing import Self

from oploom.engine.jobs import Job
from oploom.engine.results import Completion, Delta, join_deltas
from oploom.errors import RequestError
from oploom.text.parser import ReplyParser


class Stream:
    """The deltas of one reply, for `for` or `async for`, and for one reader at a time.

    The request starts at the first read, and from then on the engine does not wait for the reader.
    Closing or dropping the stream cancels it.
    """

    def __init__(
        self, job: Job, submit: Callable[[Job], None], cancel: Callable[[Job], None]
    ) -> None:
        self.prompt_token_ids = list(job.tokens)
        self.timing = job.timing
        self._job, self._submit, self._cancel = job, submit, cancel
        self._is_started = self._is_closed = False
        self._parser: ReplyParser | None = None

    def parse_with(self, parser: ReplyParser) -> None:
        """Split the text as it is read, which takes none of the engine thread's time."""
        self._parser = parser

    def start(self) -> None:
        """Join the engine's queue now."""
        if not self._is_started and not self._is_closed:
            self._is_started = True
            try:
                self._submit(self._job)
            except Exception as error:
                self._job.end(error)
                raise

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            if self._is_started and not self._job.is_done:
                self._cancel(self._job)

    __del__ = close

    async def aclose(self) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        self._wait(is_early=True)
        if not self._has_more():
            raise StopIteration
        return self._pop()

    async def __anext__(self) -> Delta:
        try:
            await self._await(is_early=True)
        except BaseException:
            # A cancelled task's traceback keeps the stream alive, so it is never dropped.
            self.close()
            raise
        if not self._has_more():
            raise StopAsyncIteration
        return self._pop()

    async def aread(self) -> list[Delta]:
        """All the deltas that are ready, at least one, or none after the last.

        Cancelling this call leaves the request running, so it may be given a timeout.
        """
        await self._await(is_early=True)
        return [self._pop() for _ in range(len(self._job.results))] if self._has_more() else []

    def result(self) -> Completion:
        """Wait for the end, and join the deltas that have not been read."""
        with contextlib.closing(self):
            self._wait(is_early=False)
            return self._joined()

    async def aresult(self) -> Completion:
        with contextlib.closing(self):
            await self._await(is_early=False)
            return self._joined()

    def _joined(self) -> Completion:
        if not (deltas := list(self)) or deltas[-1].finish_reason is None:
            raise RequestError("The stream is closed, or was already read to its end.")
        return join_deltas(deltas)

    def _pop(self) -> Delta:
        result: Delta = self._job.results.popleft()
        return result if self._parser is None else _split(result, self._parser)

    def _has_more(self) -> bool:
        if self._is_closed:
            return False
        if not self._job.results and self._job.error:
            self.close()
            raise self._job.error
        return bool(self._job.results)

    def _is_ready(self, is_early: bool) -> bool:
        return self._is_closed or self._job.is_done or (is_early and bool(self._job.results))

    def _wait(self, is_early: bool) -> None:
        if self._is_ready(is_early):
            return
        signals: SimpleQueue[None] = SimpleQueue()
        self._job.wakes_early, self._job.wake = is_early, lambda: signals.put(None)
        try:
            self.start()
            while not self._is_ready(is_early):
                signals.get()
        except KeyboardInterrupt:
            self.close()
            raise
        finally:
            self._job.wake = None

    async def _await(self, is_early: bool) -> None:
        if self._is_ready(is_early):
            return
        import asyncio

        loop, signal = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop may have been closed meanwhile.
                loop.call_soon_threadsafe(signal.set)

        self._job.wakes_early, self._job.wake = is_early, wake
        try:
            self.start()
            while not self._is_ready(is_early):
                await signal.wait()
                signal.clear()
        finally:
            self._job.wake = None


def _split(delta: Delta, parser: ReplyParser) -> Delta:
    parts = parser.push(delta.text, last=delta.finish_reason is not None)
    delta.reasoning, delta.text, delta.tool_calls = parts.reasoning, parts.text, parts.tool_calls
    if delta.finish_reason == "stop" and parser.has_whole_calls:
        delta.finish_reason = "tool_calls"
    return delta
