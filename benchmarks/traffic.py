"""Concurrent chat requests, over HTTP or through the Python API, at little cost to the CPU."""

import asyncio
import json
import re
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException, HTTPResponse
from io import BytesIO
from types import SimpleNamespace
from typing import Any

from engines import PLAIN_DECODING, load_oploom
from servers import HOST, Server, checked_body

from oploom.errors import OploomError

# A stream's first event may give only the role, before any token has been made.
FIRST_TEXT = re.compile(rb'"content":\s*"[^"]')
READ_BYTES = 1 << 16


@dataclass(frozen=True)
class Exchange:
    """`count_tokens` is called after the clock has stopped."""

    first_token_seconds: float
    count_tokens: Callable[[], int]


@dataclass(frozen=True)
class Outcome:
    tokens_per_s: float
    first_token_seconds: list[float]


Send = Callable[[dict[str, Any]], Awaitable[Exchange]]


def drive(send: Send, streams: list[list[str]], tokens: int) -> Outcome:
    """Each stream sends its prompts one after another."""

    async def converse(prompts: list[str]) -> list[Exchange]:
        options = {"max_tokens": tokens, **PLAIN_DECODING}
        conversations = ([{"role": "user", "content": prompt}] for prompt in prompts)
        return [await send({"messages": each, **options}) for each in conversations]

    async def timed() -> tuple[list[list[Exchange]], float]:
        start = time.perf_counter()
        return await asyncio.gather(*map(converse, streams)), time.perf_counter() - start

    results, seconds = asyncio.run(timed())
    exchanges = [exchange for result in results for exchange in result]
    for exchange in exchanges:
        if (made := exchange.count_tokens()) != tokens:
            raise OploomError(f"A reply has {made} tokens, not {tokens}.")
    waits = [exchange.first_token_seconds for exchange in exchanges]
    return Outcome(len(exchanges) * tokens / seconds, waits)


class ApiTraffic:
    """It waits for whole replies, which is the API at its fastest."""

    def __init__(self, model: str, quant: str, threads: int) -> None:
        self._model = load_oploom(model, quant, threads)

    def drive(self, streams: list[list[str]], tokens: int) -> Outcome:
        return drive(self._send, streams, tokens)

    async def _send(self, request: dict[str, Any]) -> Exchange:
        start = time.perf_counter()
        stream = self._model.astream(request.pop("messages"), **request)
        reply = await stream.aresult()
        return Exchange(stream.timing.first_token - start, lambda: reply.usage.completion_tokens)


def drive_server(server: Server, model: str, streams: list[list[str]], tokens: int) -> Outcome:
    with server.awake():
        return drive(partial(_post, server.port, model), streams, tokens)


async def _post(port: int, model: str, request: dict[str, Any]) -> Exchange:
    streaming = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps(request | streaming).encode()
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: {HOST}:{port}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        writer.write(head.encode() + body)
        received = b""
        while not FIRST_TEXT.search(received) and (piece := await reader.read(READ_BYTES)):
            received += piece
        first_token_seconds = time.perf_counter() - start
        # Sleep until the reply ends: waking for each token would take a core from the server.
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, READ_BYTES)
        received += await reader.read()
    finally:
        writer.close()
    return Exchange(first_token_seconds, partial(_count_tokens, received))


def _count_tokens(received: bytes) -> int:
    response = HTTPResponse(SimpleNamespace(makefile=lambda mode: BytesIO(received)))
    try:
        response.begin()
        body = checked_body(response)
    except HTTPException as error:
        raise OploomError(f"A server's reply broke off: {error!r}") from None
    for event in re.findall(rb"^data: (\{.*)$", body, re.MULTILINE):
        if usage := json.loads(event).get("usage"):
            return int(usage["completion_tokens"])
    raise OploomError(f"A stream ended with no usage: {body[-500:].decode(errors='replace')}")
