"""Anthropic's Messages."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import from_json

from oploom.engine.results import Usage
from oploom.protocols import conversation, limits, wire
from oploom.protocols.backend import Backend
from oploom.protocols.blocks import Block, Blocks
from oploom.protocols.conversation import Conversation, DirectTool, Effort, Function
from oploom.protocols.exchange import Request
from oploom.protocols.failures import Failure, invalid
from oploom.protocols.fields import (
    Length,
    Many,
    Sampled,
    Schema,
    Shape,
    Stops,
    Turns,
    Unsupported,
    or_text,
)
from oploom.protocols.wire import Json


class TextBlock(Shape):
    type: Literal["text"]
    text: str


_Texts = Annotated[Many[TextBlock], or_text("text", list[TextBlock])]


class ThinkingBlock(Shape):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Shape):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json
    toolset_name: Unsupported = None


class ToolResultBlock(Shape):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"
    toolset_name: Unsupported = None


_Block = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class Turn(Shape):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[_Block], or_text("text", list[_Block])]

    def add_to(self, chat: Conversation) -> None:
        for block in self.content:
            match block:
                case ThinkingBlock():
                    chat.think(block.thinking)
                case ToolUseBlock():
                    chat.call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
                case ToolResultBlock():
                    # Templates have no flag for a failed call, so the text must say it.
                    mark = "Error: " if block.is_error or block.status == "failed" else ""
                    text = "".join(part.text for part in block.content)
                    chat.report(block.tool_use_id, mark + text)
        if texts := [block.text for block in self.content if isinstance(block, TextBlock)]:
            chat.say(self.role, texts)


class CustomTool(DirectTool):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Schema
    input_examples: Many[Json] | None = None
    strict: bool | None = None

    def as_tool(self) -> Json:
        examples = {"examples": self.input_examples} if self.input_examples else {}
        function = Function.model_construct(
            name=self.name,
            description=self.description,
            parameters=self.input_schema | examples,
            strict=self.strict,
        )
        return function.as_tool()


class MessagesToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def plain(self) -> str | Json:
        if self.type != "tool":
            if self.name:
                raise invalid("tool_choice", "names a tool, so its type must be tool.")
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise invalid("tool_choice.name", "is required.")
        return conversation.named_choice(self.name)


class Thinking(Shape):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: Length | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Shape):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(Shape):
    effort: Effort | None = None
    format: OutputFormat | None = None
    task_budget: Unsupported = None


class MessagesBody(Sampled):
    messages: Turns[Turn]
    system: _Texts = Field(default_factory=list)
    max_tokens: Length | None = None
    stop_sequences: Stops = Field(default_factory=list)
    tools: Annotated[Many[CustomTool], Field(max_length=limits.TOOLS)] = Field(default_factory=list)
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)

    def request(self) -> Request:
        chat = Conversation()
        if any(block.text for block in self.system):
            chat.say("system", (block.text for block in self.system))
        for turn in self.messages:
            turn.add_to(chat)
        messages = chat.finished()
        variables = {
            "enable_thinking": self.thinking.type != "disabled",
            "thinking_budget": self.thinking.budget_tokens,
            "reasoning_effort": self.output_config.effort,
            "continue_final_message": messages[-1]["role"] == "assistant" or None,
        }
        variables = {name: value for name, value in variables.items() if value is not None}
        tools, choice = [tool.as_tool() for tool in self.tools], self.tool_choice
        output = self.output_config.format or self.output_format
        options = {
            **self.sampling(output.schema_ if output else None),
            **conversation.tool_options(
                tools, choice.plain(), not choice.disable_parallel_tool_use
            ),
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences + (self.stop or []),
            "chat_template_kwargs": variables | self.chat_template_kwargs,
        }
        return Request([messages], options)


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(Blocks[MessagesBody]):
    url = "/v1/messages"
    body_type = MessagesBody

    def __init__(self, body: MessagesBody, model: Backend) -> None:
        super().__init__(body, model)
        self._begun: Json = {
            "id": wire.new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def translate(self) -> Request:
        return self.body.request()

    def whole(self) -> Json:
        content = [self._content(block) for block in self.blocks]
        usage = _spell_usage(self.usage())
        return self._begun | self._ending() | {"content": content, "usage": usage}

    def opening(self) -> bytes:
        usage = _spell_usage(Usage(len(self.prompt_ids[0]), 0))
        return wire.named_event("message_start", {"message": self._begun | {"usage": usage}})

    def block_start(self, block: Block) -> bytes:
        start = {"index": block.index, "content_block": self._content(block)}
        return wire.named_event("content_block_start", start)

    def block_delta(self, block: Block, piece: str, logprobs: list[Json]) -> bytes:
        if self._is_hidden(block):
            return b""
        kind, field = _DELTAS[block.kind]
        delta = {"index": block.index, "delta": {"type": kind, field: piece}}
        return wire.named_event("content_block_delta", delta)

    def block_stop(self, block: Block) -> bytes:
        return wire.named_event("content_block_stop", {"index": block.index})

    def closing(self) -> bytes:
        ending = {"delta": self._ending(), "usage": _spell_usage(self.usage())}
        return wire.named_event("message_delta", ending) + wire.named_event("message_stop", {})

    def breaking(self, failure: Failure) -> bytes:
        return wire.named_event("error", failure.body(self.url))

    def _is_hidden(self, block: Block) -> bool:
        return block.kind == "reasoning" and self.body.thinking.display == "omitted"

    def _content(self, block: Block) -> Json:
        if block.call:
            call = {"id": block.call.id, "name": block.call.name, "input": _parse(block.text)}
            return {"type": "tool_use", **call}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        thinking = "" if self._is_hidden(block) else block.text
        return {"type": "thinking", "thinking": thinking, "signature": ""}

    def _ending(self) -> Json:
        last = self.last
        if last.finish_reason == "tool_calls":
            reason = "tool_use"
        elif last.finish_reason == "stop":
            reason = "end_turn" if last.stop_string is None else "stop_sequence"
        elif self.usage().completion_tokens == self.body.max_tokens:
            reason = "max_tokens"
        else:
            reason = "model_context_window_exceeded"
        matched = last.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": matched}


def _parse(arguments: str) -> Any:
    """A call's input. Of one that was cut short, this keeps what Anthropic's client would."""
    try:
        value = from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _spell_usage(usage: Usage) -> Json:
    return {
        # Anthropic's three counts of input add up to the prompt.
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
