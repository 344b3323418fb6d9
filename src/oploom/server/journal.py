"""One log line, and the metrics, for each request. Nothing from a body or a header is recorded."""

import asyncio
import logging
from dataclasses import dataclass, field
from time import perf_counter
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oploom.protocols import Call
from oploom.server.metrics import Metrics

log = logging.getLogger("oploom.server")

_SCOPE_KEY = "oploom.entry"


@dataclass(slots=True)
class Entry:
    arrived: float = field(default_factory=perf_counter)
    status: int = 500
    """How the request ended, which for a broken stream is not the 200 that began it."""
    call: Call | None = None


def entry_of(scope: Scope) -> Entry:
    entry: Entry = scope[_SCOPE_KEY]
    return entry


class Journal:
    def __init__(self, app: ASGIApp, metrics: Metrics | None) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = scope[_SCOPE_KEY] = Entry()

        async def noting_status(message: Message) -> None:
            entry.status = message.get("status", entry.status)
            await send(message)

        try:
            await self._app(scope, receive, noting_status)
        except asyncio.CancelledError:
            entry.status = 503  # The server is exiting, which deserves no traceback.
        except Exception:
            entry.status = 500
            raise
        finally:
            self._record(scope, scope.pop(_SCOPE_KEY))

    def _record(self, scope: Scope, entry: Entry) -> None:
        ended = perf_counter()
        milliseconds = (ended - entry.arrived) * 1000
        line = f"{scope['method']} {quote(scope['path'])[:100]} {entry.status} {milliseconds:.0f}ms"
        log.info("%s%s", line, _describe(entry.call, entry.arrived) if entry.call else "")
        if self._metrics:
            # Paths are the client's to invent, so only routes may be labels.
            self._metrics.count(getattr(scope.get("route"), "path", "other"), entry.status)
            if entry.call:
                self._metrics.time(entry.call, entry.arrived, ended)


def _describe(call: Call, arrived: float) -> str:
    words = ""
    if call.exchange.usages:
        usage = call.exchange.usage()
        words += f" prompt={usage.prompt_tokens} cached={usage.cached_tokens}"
        words += f" completion={usage.completion_tokens}"
    if first := call.streams[0].timing.first_token:
        words += f" first_token={(first - arrived) * 1000:.0f}ms"
    return words
