"""OpenAI's chat completions."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from oploom.engine.results import Delta, ToolCall
from oploom.protocols import conversation, limits
from oploom.protocols.backend import Backend
from oploom.protocols.choices import Choices, ChoicesBody
from oploom.protocols.conversation import Effort, Function
from oploom.protocols.exchange import Request
from oploom.protocols.failures import invalid
from oploom.protocols.fields import (
    Length,
    Many,
    Shape,
    TopCount,
    Turns,
    Unsupported,
    first_given,
    or_text,
)
from oploom.protocols.logprobs import chat_logprobs
from oploom.protocols.wire import Json


class ChatPart(Shape):
    type: Literal["text", "refusal"]
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of this type needs the field {self.type}")
        return self


class CalledFunction(Shape):
    name: str
    arguments: str


class PastCall(Shape):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Many[ChatPart], or_text("text", list[ChatPart])] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Many[PastCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    audio: Unsupported = None
    function_call: Unsupported = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def plain(self) -> Json:
        texts = [getattr(part, part.type) for part in self.content or ()] or [self.refusal or ""]
        message: Json = {
            "role": conversation.template_role(self.role),
            "content": [{"type": "text", "text": text} for text in texts],
            "name": self.name,
            "reasoning_content": first_given(self.reasoning_content, self.reasoning),
            "tool_calls": [call.model_dump() for call in self.tool_calls] or None,
            "tool_call_id": self.tool_call_id,
        }
        return {name: value for name, value in message.items() if value is not None}


class ChatTool(Shape):
    type: Literal["function"]
    function: Function


class AllowedTools(Shape):
    mode: Literal["auto", "required"]
    tools: Many[ChatTool]


class ChatToolChoice(Shape):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


def word_as_type(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class Conversed(Shape):
    """The fields that decide a chat's prompt."""

    tools: Annotated[Many[ChatTool], Field(max_length=limits.TOOLS)] = Field(default_factory=list)
    tool_choice: Annotated[
        ChatToolChoice | None,
        BeforeValidator(word_as_type, json_schema_input_type=str | ChatToolChoice),
    ] = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def chat_options(self) -> Json:
        variables = conversation.effort_variables(self.reasoning_effort) | self.model_dump(
            include={"add_generation_prompt", "continue_final_message"}, exclude_none=True
        )
        options = conversation.tool_options(*self._offer(), self.parallel_tool_calls)
        return options | {"chat_template_kwargs": variables | self.chat_template_kwargs}

    def _offer(self) -> tuple[list[Json], str | Json | None]:
        tools = [tool.function.as_tool() for tool in self.tools]
        match self.tool_choice:
            case None:
                return tools, None
            case ChatToolChoice(type="auto" | "none" | "required" as word):
                return tools, word
            case ChatToolChoice(type="function", function=Function(name=name)):
                return tools, conversation.named_choice(name)
            case ChatToolChoice(type="allowed_tools", allowed_tools=AllowedTools() as allowed):
                names = (tool.function.name for tool in allowed.tools)
                return conversation.only_allowed(tools, names), allowed.mode
        raise invalid(f"tool_choice.{self.tool_choice.type}", "is required.")


class ChatBody(ChoicesBody, Conversed):
    messages: Turns[ChatMessage]
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0


class Chat(Choices[ChatBody]):
    url = "/v1/chat/completions"
    body_type = ChatBody
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: Backend) -> None:
        super().__init__(body, model)
        self._calls_begun: set[tuple[int, int]] = set()

    def translate(self) -> Request:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true.")
        options = body.options() | body.chat_options()
        options["max_tokens"] = first_given(body.max_completion_tokens, body.max_tokens)
        options["logprobs"] = body.top_logprobs if body.logprobs else None
        return Request([[message.plain() for message in body.messages]], options, body.n)

    def whole_choice(self, index: int, reply: Delta) -> Json:
        message: Json = {
            "role": "assistant",
            "content": None if reply.tool_calls else "",
            "refusal": None,
        }
        message = message | _words(reply)
        if reply.tool_calls:
            message["tool_calls"] = list(map(_whole_call, reply.tool_calls))
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(reply),
            "finish_reason": reply.finish_reason,
        }

    def chunk_choices(self, index: int, delta: Delta, is_first: bool) -> list[Json]:
        news = _words(delta)
        if delta.tool_calls:
            news["tool_calls"] = [self._call_piece(index, call) for call in delta.tool_calls]
        # Clients expect the role and the finish reason each in a chunk of its own.
        choices = [_chunk_choice(index, {"role": "assistant", "content": ""})] if is_first else []
        if news or delta.logprobs:
            choices.append(_chunk_choice(index, news, self._logprobs(delta)))
        if delta.finish_reason:
            choices.append(_chunk_choice(index, {}, finish_reason=delta.finish_reason))
        return choices

    def _logprobs(self, delta: Delta) -> Json | None:
        if not self.body.logprobs:
            return None
        return {"content": chat_logprobs([delta], self.model.tokenizer), "refusal": None}

    def _call_piece(self, index: int, call: ToolCall) -> Json:
        # Clients join every string that they are sent, so the id and the name go only once.
        if (index, call.index) in self._calls_begun:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._calls_begun.add((index, call.index))
        return {"index": call.index, **_whole_call(call)}


def _words(delta: Delta) -> Json:
    words: Json = {"content": delta.text} if delta.text else {}
    if delta.reasoning:
        words["reasoning_content"] = words["reasoning"] = delta.reasoning
    return words


def _whole_call(call: ToolCall) -> Json:
    return conversation.tool_call(call.id, call.name, call.arguments)


def _chunk_choice(
    index: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None
) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
