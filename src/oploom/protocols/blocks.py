"""What Responses and Messages share: a reply as blocks of reasoning, text and tool calls."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from oploom.engine.results import Delta, ToolCall
from oploom.protocols import wire
from oploom.protocols.backend import Backend
from oploom.protocols.exchange import BodyType, Exchange
from oploom.protocols.logprobs import chat_logprobs
from oploom.protocols.wire import Json

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    index: int
    kind: Kind
    call: ToolCall | None
    id: str = field(default_factory=lambda: wire.new_id(""))
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Blocks(Exchange[BodyType]):
    """One block is open at a time. The whole response is what the events have built."""

    def __init__(self, body: BodyType, model: Backend) -> None:
        super().__init__(body, model)
        options = self.request.options
        # Text may come between tool calls, and only the text's own tokens have logprobs.
        self.needs_each_delta = "tools" in options or options.get("logprobs") is not None
        self.blocks: list[Block] = []
        self.last = Delta("", [])
        self._unshown: list[Delta] = []

    @abstractmethod
    def block_start(self, block: Block) -> bytes: ...

    @abstractmethod
    def block_delta(self, block: Block, piece: str, logprobs: list[Json]) -> bytes: ...

    @abstractmethod
    def block_stop(self, block: Block) -> bytes: ...

    @abstractmethod
    def whole(self) -> Json: ...

    def response(self, replies: Sequence[Sequence[Delta]]) -> Json:
        self.events(0, replies[0])
        return self.whole()

    def events(self, index: int, deltas: Sequence[Delta]) -> bytes:
        return b"".join(event for delta in deltas for event in self._advance(delta))

    def _advance(self, delta: Delta) -> Iterator[bytes]:
        if delta.reasoning:
            yield from self._extend("reasoning", delta.reasoning, [])
        if delta.logprobs:
            self._unshown.append(delta)
        is_text_open = bool(self.blocks) and self.blocks[-1].kind == "text"
        if delta.text or (delta.finish_reason and is_text_open and self._unshown):
            # Tokens that gave no text yet, such as the start of a character, belong to this text.
            logprobs = chat_logprobs(self._unshown, self.model.tokenizer)
            yield from self._extend("text", delta.text, logprobs)
        if delta.text or delta.reasoning or delta.tool_calls:
            self._unshown.clear()
        for call in delta.tool_calls:
            yield from self._extend("call", call.arguments, [], call)
        if delta.finish_reason:
            if not self.blocks:  # Clients read the first block without looking.
                yield from self._extend("text", "", [])
            self.last = delta
            yield self.block_stop(self.blocks[-1])

    def _extend(
        self, kind: Kind, piece: str, logprobs: list[Json], call: ToolCall | None = None
    ) -> Iterator[bytes]:
        block = self.blocks[-1] if self.blocks else None
        if not block or block.kind != kind or (call and block.call and block.call.id != call.id):
            if block:
                yield self.block_stop(block)
            block = Block(len(self.blocks), kind, call)
            self.blocks.append(block)
            yield self.block_start(block)
        block.pieces.append(piece)
        block.logprobs += logprobs
        yield self.block_delta(block, piece, logprobs)
