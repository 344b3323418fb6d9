"""The life of a request for replies: its place in the queue, and every way that it can end."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from oploom.engine.generation import Stats
from oploom.errors import OploomError
from oploom.protocols import Backend, Call, Failure
from oploom.server.bodies import HUNG_UP, json_response
from oploom.server.journal import entry_of

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Served(Backend, Protocol):
    """All that the server needs of a model."""

    def stats(self) -> Stats: ...


class Service:
    """Only the event loop's thread may call it."""

    def __init__(self, model: Served, max_queue: int) -> None:
        self.model = model
        self._max_queue = max_queue
        self._queued = 0
        self._deadline: float | None = None
        self._watched: set[asyncio.Timeout] = set()

    def drain(self, seconds: float) -> None:
        """Give the requests that are under way this long, and then fail them."""
        self._deadline = asyncio.get_running_loop().time() + seconds
        for timeout in self._watched:
            timeout.reschedule(self._deadline)

    def check_engine(self) -> None:
        if (failure := self.model.stats().failure) is not None:
            raise Failure(503, failure)

    @contextmanager
    def places(self, count: int, held: int = 0) -> Iterator[None]:
        """Hold `count` places in the queue, of which the caller has `held` already."""
        if count > self._max_queue:
            raise Failure(400, f"{count} choices cannot fit in a queue of {self._max_queue}.", "n")
        if self._queued + count - held > self._max_queue:
            message = f"The queue is at its limit of {self._max_queue} replies. Try again soon."
            raise Failure(429, message, code="rate_limit_exceeded")
        self._queued += count - held
        try:
            yield
        finally:
            self._queued -= count - held

    @asynccontextmanager
    async def watching(self, receive: Receive) -> AsyncIterator[None]:
        """Interrupt the block with a Failure if the client hangs up or the drain runs out."""

        async def await_hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._watched.discard(timeout)
            if not timeout.expired():
                timeout.reschedule(0)

        try:
            async with asyncio.timeout_at(self._deadline) as timeout:
                self._watched.add(timeout)
                watcher = asyncio.create_task(await_hang_up())
                try:
                    yield
                finally:
                    self._watched.discard(timeout)
                    watcher.cancel()
        except TimeoutError:
            if watcher.done() and not watcher.cancelled():
                raise Failure(HUNG_UP, "The client hung up.") from None
            raise Failure(503, "The server shut down before the reply ended.") from None


class Answer(Response):
    """A response that is made while it is sent, so that it can watch the connection."""

    def __init__(self, service: Service, url: str, raw: bytes) -> None:
        super().__init__()
        self._service, self._url, self._raw = service, url, raw

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        service.check_engine()
        with service.places(1):
            async with service.watching(receive):
                call = await asyncio.to_thread(Call, self._url, self._raw, service.model)
            with service.places(len(call.streams), held=1):
                entry_of(scope).call = call
                if call.exchange.body.stream:
                    return await self._stream(call, scope, receive, send)
                async with service.watching(receive):
                    whole = await call.answer()
        await json_response(whole)(scope, receive, send)

    async def _stream(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(events: bytes) -> None:
            await send({"type": "http.response.body", "body": events, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async with self._service.watching(receive):
                await call.relay(write)
            # Clients hang up as soon as they read this, which must not count as giving up.
            last = call.exchange.closing()
        except OploomError as error:
            failure = Failure.of(error)
            entry_of(scope).status = failure.status
            last = call.exchange.breaking(failure)
        await send({"type": "http.response.body", "body": last})
