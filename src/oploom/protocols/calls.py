"""Runs a request of any protocol on a model."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import fields
from typing import Any, TypeVar

import xxhash

from oploom.engine.prompts import refuse_huge_text
from oploom.engine.results import Delta
from oploom.errors import OploomError
from oploom.protocols import limits
from oploom.protocols.backend import Backend
from oploom.protocols.chat import Chat
from oploom.protocols.completions import Completions
from oploom.protocols.exchange import Exchange, Request
from oploom.protocols.failures import Failure, invalid, too_large
from oploom.protocols.messages import Messages
from oploom.protocols.responses import Responses
from oploom.protocols.wire import Json

T = TypeVar("T")

_KINDS: list[type[Exchange[Any]]] = [Chat, Completions, Responses, Messages]
PROTOCOLS = {kind.url: kind for kind in _KINDS}


async def respond(url: str, raw: bytes, model: Backend) -> tuple[int, Json]:
    """The status and the whole response for a JSON body, whatever its `stream` says."""
    try:
        call = await asyncio.to_thread(Call, url, raw, model)
        return 200, await call.answer()
    except OploomError as error:
        failure = Failure.of(error)
        return failure.status, failure.body(url)


class Call:
    """A request that is checked and tokenized, which may be slow, but has not started."""

    def __init__(self, url: str, raw: bytes, model: Backend) -> None:
        if url not in PROTOCOLS:
            raise Failure(404, f"The url must be one of {', '.join(PROTOCOLS)}.", "url")
        if len(raw) > limits.BODY_BYTES:
            raise too_large(limits.BODY_BYTES)
        kind = PROTOCOLS[url]
        self.exchange = kind(kind.body_type.parse(raw), model)
        request = self.exchange.request
        _check_work(request, len(raw), model)
        prompts = (prompt for prompt in request.prompts for _ in range(request.n))
        self.streams = [
            model.astream(prompt, **_with_own_seed(request.options, index))
            for index, prompt in enumerate(prompts)
        ]
        self.exchange.prompt_ids = [stream.prompt_token_ids for stream in self.streams]

    async def answer(self) -> Json:
        return self.exchange.response(await self._for_each_reply(self._collect))

    async def relay(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Send all events but the closing ones, with one write for the deltas that are ready."""

        async def forward(index: int) -> None:
            while deltas := await self._read(index):
                if events := self.exchange.events(index, deltas):
                    await write(events)

        await write(self.exchange.opening())
        await self._for_each_reply(forward)

    async def _collect(self, index: int) -> list[Delta]:
        if not self.exchange.needs_each_delta:
            whole = await self.streams[index].aresult()
            self.exchange.usages[index] = whole.usage
            return [Delta(**{field.name: getattr(whole, field.name) for field in fields(whole)})]
        collected = []
        while deltas := await self._read(index):
            collected += deltas
        return collected

    async def _read(self, index: int) -> list[Delta]:
        deltas = await self.streams[index].aread()
        if deltas and (usage := deltas[-1].usage):
            self.exchange.usages[index] = usage
        return deltas

    async def _for_each_reply(self, work: Callable[[int], Coroutine[Any, Any, T]]) -> list[T]:
        try:
            return await _all_or_none(map(work, range(len(self.streams))))
        finally:
            for stream in self.streams:
                stream.close()


def _check_work(request: Request, size: int, model: Backend) -> None:
    """Refuse what would take long to prepare, as each choice is prepared on its own."""
    count = len(request.prompts) * request.n
    if count > limits.CHOICES:
        raise invalid("prompt", f"and n ask for {count} choices; the limit is {limits.CHOICES}.")
    if size * request.n > limits.BODY_BYTES:
        raise invalid("n", f"times the body's size is over {limits.BODY_BYTES >> 20} MiB.")
    if count * len(request.options["logit_bias"] or ()) > limits.BIASES:
        raise invalid("logit_bias", f"has more than {limits.BIASES} entries over all choices.")
    variables = request.options.get("chat_template_kwargs")
    if variables is not None and size > limits.COUNTED_BODY_BYTES:
        # The model checks only the content, but a template may show calls, names and variables.
        everything = json.dumps([request.prompts, variables], ensure_ascii=False)
        refuse_huge_text(everything, model.tokenizer, model.context)


async def _all_or_none(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except* OploomError as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def _with_own_seed(options: Json, index: int) -> Json:
    if index == 0 or options["seed"] is None:
        return options
    # With seed + index, the requests of neighbouring seeds would share most of their choices.
    return options | {"seed": xxhash.xxh64_intdigest(f"{options['seed']} {index}".encode())}
