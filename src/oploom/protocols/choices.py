"""What OpenAI's chat and text completions share: a list of choices, whole or in chunks."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import Field

from oploom.engine.results import Delta, Usage
from oploom.protocols import limits, wire
from oploom.protocols.backend import Backend
from oploom.protocols.exchange import Exchange
from oploom.protocols.failures import invalid
from oploom.protocols.fields import Sampled, Schema, Shape
from oploom.protocols.wire import Json


class NamedSchema(Shape):
    schema_: Schema | None = Field(default=None, alias="schema")


class ResponseFormat(NamedSchema):
    """Chat nests the schema in `json_schema`. Responses and llama-server put it beside `type`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def constraint(self, param: str) -> Json | None:
        schema = (self.json_schema or self).schema_
        if self.type == "text":
            if schema:
                raise invalid(param, "has a schema, so its type must be json_schema.")
            return None
        if schema is not None:
            return schema
        if self.type == "json_schema":
            raise invalid(param, "has the type json_schema, but no schema.")
        return {"type": "object"}


class StreamOptions(Shape):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(Sampled):
    n: Annotated[int, Field(ge=1, le=limits.N)] = 1
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def options(self) -> Json:
        return self.sampling(self.response_format.constraint("response_format"))


BodyType = TypeVar("BodyType", bound=ChoicesBody)


class Choices(Exchange[BodyType]):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: BodyType, model: Backend) -> None:
        super().__init__(body, model)
        self._head = {
            "id": wire.new_id(self.id_prefix),
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model.name,
        }
        if body.stream_options.include_usage:
            self._head["usage"] = None
        self._tokens_sent: dict[int, int] = {}

    @abstractmethod
    def whole_choice(self, index: int, reply: Delta) -> Json: ...

    @abstractmethod
    def chunk_choices(self, index: int, delta: Delta, is_first: bool) -> list[Json]:
        """The choice of each chunk that a delta calls for."""

    def response(self, replies: Sequence[Sequence[Delta]]) -> Json:
        choices = [self.whole_choice(index, reply) for index, (reply,) in enumerate(replies)]
        usage = _spell_usage(self.usage())
        return self._head | {"object": self.whole_object, "choices": choices, "usage": usage}

    def events(self, index: int, deltas: Sequence[Delta]) -> bytes:
        events = []
        for delta in deltas:
            is_first = index not in self._tokens_sent
            self._tokens_sent[index] = sent = self._tokens_sent.get(index, 0) + len(delta.token_ids)
            for choice in self.chunk_choices(index, delta, is_first):
                chunk = self._head | {"choices": [choice]}
                if self.body.stream_options.continuous_usage_stats:
                    so_far = delta.usage or Usage(len(self.prompt_ids[index]), sent)
                    chunk["usage"] = _spell_usage(so_far)
                events.append(wire.data_event(chunk))
        return b"".join(events)

    def closing(self) -> bytes:
        done = b"data: [DONE]\n\n"
        if not self.body.stream_options.include_usage:
            return done
        last = self._head | {"choices": [], "usage": _spell_usage(self.usage())}
        return wire.data_event(last) + done


def _spell_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
