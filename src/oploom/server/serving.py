"""Runs the application on a socket until a signal ends it."""

import math
import socket

import uvicorn

from oploom.server.app import create_app
from oploom.server.service import Served, Service
from oploom.server.settings import Settings

# Longer than clients and proxies keep idle connections, so that it is they who close them.
_KEEP_ALIVE_SECONDS = 75


class Server(uvicorn.Server):
    def __init__(self, model: Served, settings: Settings) -> None:
        self._service = Service(model, settings.max_queue)
        self._drain_seconds = settings.drain_seconds
        config = uvicorn.Config(
            create_app(self._service, settings),
            # That is uvloop, where it exists. The engine's thread wakes it once for a whole
            # batch and keeps the GIL, where asyncio's own loop takes a system call for each reply.
            loop="auto",
            # httptools limits no header, and drops the body of a request that offers an upgrade.
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            # The extra second is for sending the errors that end the drain.
            timeout_graceful_shutdown=math.ceil(settings.drain_seconds) + 1,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.drain(self._drain_seconds)
        await super().shutdown(sockets)
