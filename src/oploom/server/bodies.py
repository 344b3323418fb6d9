"""JSON into and out of HTTP."""

import asyncio

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from oploom.protocols import Failure, wire
from oploom.protocols.failures import too_large

# The status that nginx made customary for logs. No client ever sees it.
HUNG_UP = 499

_UPLOAD_SECONDS = 120
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


async def read_body(request: Request, limit: int) -> bytes:
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large(limit)
    body = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large(limit)
    except TimeoutError:
        raise Failure(408, f"The body did not arrive within {_UPLOAD_SECONDS} seconds.") from None
    except ClientDisconnect:
        raise Failure(HUNG_UP, "The client hung up.") from None
    return bytes(body)


def json_response(content: wire.Json, status: int = 200) -> Response:
    return Response(wire.encode(content), status, _HEADERS.get(status), "application/json")


def error_response(failure: Failure, path: str) -> Response:
    return json_response(failure.body(path), failure.status)
