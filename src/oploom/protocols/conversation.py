"""Builds what the Python API takes for a chat: messages, tools and template variables."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field, field_validator

from oploom.protocols.failures import Failure, invalid
from oploom.protocols.fields import Many, Schema, Shape
from oploom.protocols.wire import Json

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(Shape):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    output_schema: Schema | None = None

    def as_tool(self) -> Json:
        function = self.model_dump(include=set(Function.model_fields), exclude_none=True)
        return {"type": "function", "function": function}


class DirectTool(Shape):
    """No tool is searched for, or called by code that the server runs."""

    defer_loading: Literal[False] = Field(default=False, exclude=True)
    allowed_callers: Many[str] | None = Field(default=None, exclude=True)

    @field_validator("allowed_callers")
    @classmethod
    def _has_direct(cls, callers: list[str]) -> list[str]:
        if "direct" not in callers:
            raise ValueError("only 'direct' calls are supported")
        return callers


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def only_allowed(tools: list[Json], names: Iterable[str]) -> list[Json]:
    allowed = set(names)
    if unknown := allowed - {tool["function"]["name"] for tool in tools}:
        raise invalid("tool_choice", f"allows {min(unknown)!r}, which is not among the tools.")
    return [tool for tool in tools if tool["function"]["name"] in allowed]


def tool_options(tools: list[Json], choice: str | Json | None, parallel: bool | None) -> Json:
    if tools:
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
    if choice not in (None, "auto", "none"):
        raise invalid("tool_choice", "asks for a call, but there are no tools.")
    return {}


def effort_variables(effort: Effort | None) -> Json:
    """Templates know either of these names."""
    if effort is None:
        return {}
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def template_role(role: str) -> str:
    # Few templates know OpenAI's newer name for the system.
    return "system" if role == "developer" else role


def tool_call(id_: str, name: str, arguments: str) -> Json:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


class Conversation:
    """Gathers blocks into messages. Neighbours of one role merge, as templates want turns."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, texts: Iterable[str]) -> None:
        parts = self._turn(template_role(role))["content"]
        if parts:
            parts.append({"type": "text", "text": "\n\n"})
        parts += ({"type": "text", "text": text} for text in texts)

    def think(self, text: str) -> None:
        if text:
            turn = self._turn("assistant")
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text

    def call(self, id_: str, name: str, arguments: str) -> None:
        self._turn("assistant").setdefault("tool_calls", []).append(tool_call(id_, name, arguments))

    def report(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def finished(self) -> list[Json]:
        if not self.messages:
            raise Failure(400, "The conversation is empty. Give at least one message.")
        return self.messages

    def _turn(self, role: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]
