"""OpenAI's Responses, without stored state."""

import itertools
import time
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from oploom.protocols import conversation, limits, wire
from oploom.protocols.backend import Backend
from oploom.protocols.blocks import Block, Blocks
from oploom.protocols.chat import word_as_type
from oploom.protocols.choices import ResponseFormat
from oploom.protocols.conversation import Conversation, DirectTool, Effort, Function
from oploom.protocols.exchange import Request
from oploom.protocols.failures import Failure, invalid
from oploom.protocols.fields import (
    Length,
    Many,
    Sampled,
    Shape,
    TopCount,
    Turns,
    Unsupported,
    or_text,
)
from oploom.protocols.wire import Json


class InputPart(Shape):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


_Parts = Annotated[Many[InputPart], or_text("input_text", list[InputPart])]


class MessageItem(Shape):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts

    def add_to(self, chat: Conversation) -> None:
        chat.say(self.role, (part.text for part in self.content))


class ReasoningItem(Shape):
    type: Literal["reasoning"]
    content: _Parts | None = None
    summary: _Parts | None = None

    def add_to(self, chat: Conversation) -> None:
        chat.think("".join(part.text for part in self.content or self.summary or ()))


class CallItem(Shape):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    namespace: Unsupported = None

    def add_to(self, chat: Conversation) -> None:
        chat.call(self.call_id, self.name, self.arguments)


class OutputItem(Shape):
    type: Literal["function_call_output"]
    call_id: str
    output: _Parts
    namespace: Unsupported = None

    def add_to(self, chat: Conversation) -> None:
        chat.report(self.call_id, "".join(part.text for part in self.output))


_Item = Annotated[MessageItem | ReasoningItem | CallItem | OutputItem, Field(discriminator="type")]


def _as_items(given: Any) -> Any:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [
        item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item
        for item in items
    ]


class _FunctionType(DirectTool):
    type: Literal["function"]


class FunctionTool(Function, _FunctionType):
    pass


class ResponsesToolChoice(Shape):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Many[FunctionTool] | None = None


class TextFormat(ResponseFormat):
    name: str | None = None
    strict: bool | None = None


class TextConfig(Shape):
    format: TextFormat = Field(default_factory=TextFormat)
    verbosity: Literal["medium"] | None = None


class Reasoning(Shape):
    effort: Effort | None = None
    mode: Literal["standard"] | None = None
    context: Literal["auto"] | None = None
    experimental: Unsupported = Field(default=None, exclude=True)


class CacheOptions(Shape):
    prewarm: Literal[False] = False


class ResponsesBody(Sampled):
    input: Annotated[
        Turns[_Item],
        BeforeValidator(_as_items, json_schema_input_type=str | list[_Item]),
    ]
    instructions: str | None = None
    max_output_tokens: Length | None = None
    include: Many[str] = Field(default_factory=list)
    top_logprobs: TopCount = 0
    text: TextConfig = Field(default_factory=TextConfig)
    reasoning: Reasoning = Field(default_factory=Reasoning)
    tools: Annotated[Many[FunctionTool], Field(max_length=limits.TOOLS)] = Field(
        default_factory=list
    )
    tool_choice: Annotated[
        ResponsesToolChoice,
        BeforeValidator(word_as_type, json_schema_input_type=str | ResponsesToolChoice),
    ] = Field(default_factory=lambda: ResponsesToolChoice(type="auto"))
    parallel_tool_calls: bool = True
    truncation: Literal["disabled"] = "disabled"
    prompt_cache_options: CacheOptions | None = None
    metadata: Json = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)

    def offer(self) -> tuple[list[Json], str | Json]:
        tools = [tool.as_tool() for tool in self.tools]
        match self.tool_choice:
            case ResponsesToolChoice(type="auto" | "none" | "required" as word):
                return tools, word
            case ResponsesToolChoice(type="function", name=str(name)):
                return tools, conversation.named_choice(name)
            case ResponsesToolChoice(type="allowed_tools", mode=str(mode), tools=list(allowed)):
                return conversation.only_allowed(tools, (tool.name for tool in allowed)), mode
        raise invalid("tool_choice", "needs a function's name, or a mode and the allowed tools.")


_DELTA_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}


class Responses(Blocks[ResponsesBody]):
    url = "/v1/responses"
    body_type = ResponsesBody

    def __init__(self, body: ResponsesBody, model: Backend) -> None:
        super().__init__(body, model)
        self._sequence = itertools.count()
        choice = body.tool_choice.model_dump(exclude_none=True)
        self._begun = {
            "id": wire.new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "previous_response_id": None,
            "tool_choice": choice if len(choice) > 1 else choice["type"],
            "text": {"format": body.text.format.model_dump(by_alias=True, exclude_none=True)},
            **body.model_dump(include=_REPEATED_FIELDS),
        }

    def translate(self) -> Request:
        body, chat = self.body, Conversation()
        if body.instructions:
            chat.say("system", [body.instructions])
        for item in body.input:
            item.add_to(chat)
        has_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
        variables = conversation.effort_variables(body.reasoning.effort)
        options = {
            **body.sampling(body.text.format.constraint("text.format")),
            **conversation.tool_options(*body.offer(), body.parallel_tool_calls),
            "max_tokens": body.max_output_tokens,
            "logprobs": body.top_logprobs if has_logprobs else None,
            "chat_template_kwargs": variables | body.chat_template_kwargs,
        }
        return Request([chat.finished()], options)

    def whole(self) -> Json:
        usage, is_cut = self.usage(), self.last.finish_reason == "length"
        reasoning = "".join(block.text for block in self.blocks if block.kind == "reasoning")
        reasoning_tokens = min(len(self.model.tokenizer.encode(reasoning)), usage.completion_tokens)
        return self._begun | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def opening(self) -> bytes:
        created = self._event("response.created", response=self._begun)
        return created + self._event("response.in_progress", response=self._begun)

    def block_start(self, block: Block) -> bytes:
        item = self._item(block) | {"status": "in_progress"}
        if not block.call:
            item["content"] = []
        events = self._event("response.output_item.added", output_index=block.index, item=item)
        if not block.call:
            events += self._event("response.content_part.added", **_at(block), part=_part(block))
        return events

    def block_delta(self, block: Block, piece: str, logprobs: list[Json]) -> bytes:
        more = {"logprobs": logprobs} if block.kind == "text" else {}
        return self._event(f"{_DELTA_EVENTS[block.kind]}.delta", **_at(block), delta=piece, **more)

    def block_stop(self, block: Block) -> bytes:
        done = f"{_DELTA_EVENTS[block.kind]}.done"
        if block.call:
            events = self._event(done, **_at(block), name=block.call.name, arguments=block.text)
        else:
            more = {"logprobs": block.logprobs} if block.kind == "text" else {}
            events = self._event(done, **_at(block), text=block.text, **more)
            events += self._event("response.content_part.done", **_at(block), part=_part(block))
        item = self._item(block)
        return events + self._event(
            "response.output_item.done", output_index=block.index, item=item
        )

    def closing(self) -> bytes:
        whole = self.whole()
        return self._event(f"response.{whole['status']}", response=whole)

    def breaking(self, failure: Failure) -> bytes:
        error = {"code": "server_error", "message": failure.message}
        failed = self._begun | {"status": "failed", "error": error}
        return self._event("response.failed", response=failed)

    def _event(self, kind: str, **payload: Any) -> bytes:
        return wire.named_event(kind, {"sequence_number": next(self._sequence), **payload})

    def _item(self, block: Block) -> Json:
        is_cut = self.last.finish_reason == "length" and block is self.blocks[-1]
        item: Json = {"id": _item_id(block), "status": "incomplete" if is_cut else "completed"}
        if block.call:
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


_REPEATED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "tools",
    "top_logprobs",
    "top_p",
    "truncation",
}


def _item_id(block: Block) -> str:
    return _ID_PREFIXES[block.kind] + block.id


def _at(block: Block) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.index}
    return place if block.call else place | {"content_index": 0}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {
        "type": "output_text",
        "text": block.text,
        "annotations": [],
        "logprobs": block.logprobs,
    }
