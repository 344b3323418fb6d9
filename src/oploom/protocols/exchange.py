"""What a protocol does for one request: it reads the body, and then writes the reply."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from oploom.engine.results import Delta, Usage
from oploom.protocols import wire
from oploom.protocols.backend import Backend
from oploom.protocols.failures import Failure
from oploom.protocols.fields import Sampled
from oploom.protocols.wire import Json

BodyType = TypeVar("BodyType", bound=Sampled)


@dataclass(frozen=True, slots=True)
class Request:
    """`n` replies to each prompt, which is a text, token ids or messages."""

    prompts: Sequence[Any]
    options: Json
    n: int = 1


class Exchange(ABC, Generic[BodyType]):
    """Replies are numbered through all prompts: those to the first, then those to the second."""

    url: ClassVar[str]
    body_type: ClassVar[type[Sampled]]

    needs_each_delta = False
    """Whether `response` would lose anything if a reply's deltas were joined into one."""

    def __init__(self, body: BodyType, model: Backend) -> None:
        self.body = body
        self.model = model
        self.request = self.translate()
        self.prompt_ids: list[Sequence[int]] = []
        """For each reply. The caller fills this in before it asks for any output."""
        self.usages: dict[int, Usage] = {}
        """For each reply that has ended. The caller adds one before it hands on the last delta."""

    @abstractmethod
    def translate(self) -> Request: ...

    @abstractmethod
    def response(self, replies: Sequence[Sequence[Delta]]) -> Json: ...

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, index: int, deltas: Sequence[Delta]) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    def breaking(self, failure: Failure) -> bytes:
        """What ends a stream that fails midway."""
        return wire.data_event(failure.body(self.url))

    def usage(self) -> Usage:
        """The sum over the replies that have ended. A prompt counts once, whatever `n` is."""
        firsts = [usage for index, usage in self.usages.items() if index % self.request.n == 0]
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in firsts),
            completion_tokens=sum(usage.completion_tokens for usage in self.usages.values()),
            cached_tokens=sum(usage.cached_tokens for usage in firsts),
        )
