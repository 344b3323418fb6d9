"""Turn a conversation into a prompt, and tell what markup its reply may have."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from oploom.errors import RequestError
from oploom.text.dialect import (
    Dialect,
    Message,
    probe,
    with_acceptable_calls,
    with_history_as_text,
    with_tools_as_text,
)
from oploom.text.files import TokenizerFiles
from oploom.text.guard import SpecialTokenGuard
from oploom.text.markup import HERMES, REASONING_FORMATS, Markup, ReasoningFormat
from oploom.text.messages import checked_text, template_inputs
from oploom.text.template import render_chat, template_source
from oploom.text.tools import Toolbox

# Enough for a marker that is spelled a byte at a time, and the white space after it.
_TAIL_TOKENS = 32


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    token_ids: list[int]
    markup: Markup


class ChatEncoder:
    def __init__(self, files: TokenizerFiles) -> None:
        self._files = files
        self._guard = SpecialTokenGuard(files)
        self._dialects: dict[str, Dialect] = {}
        self._reasoning = next(filter(self._is_used, REASONING_FORMATS), None)

    def encode(self, messages: Any, extra: Any, toolbox: Toolbox | None) -> ChatPrompt:
        inputs = template_inputs(messages, extra)
        if toolbox:
            if "tools" in inputs:
                raise RequestError("Give tools as an option or in chat_template_kwargs, not both.")
            inputs["tools"] = toolbox.definitions
        source = template_source(self._files.templates, with_tools=bool(inputs.get("tools")))
        render, calls = self._render, HERMES
        if toolbox or any(map(_involves_tools, inputs["messages"])):
            dialect = self._dialect(source)
            calls = dialect.calls or HERMES
            if toolbox and not dialect.calls:
                source = template_source(self._files.templates, with_tools=False)
                render = self._render_tools_as_text
            elif not dialect.shows_calls:
                render = self._render_history_as_text
            else:
                inputs["messages"] = with_acceptable_calls(inputs["messages"], dialect)
        # Markers that `render` adds are, to the guard, the template's own.
        token_ids = self._guard.encode(partial(render, source), inputs)
        reasoning, is_open = self._reasoning_after(token_ids, inputs)
        return ChatPrompt(token_ids, Markup(reasoning, is_open, toolbox, calls))

    def _render_tools_as_text(self, source: str, inputs: dict[str, Any]) -> str:
        messages = with_tools_as_text(inputs["messages"], inputs["tools"], self._dialect(source))
        return self._render(source, inputs | {"messages": messages, "tools": None})

    def _render_history_as_text(self, source: str, inputs: dict[str, Any]) -> str:
        messages = with_history_as_text(inputs["messages"], self._dialect(source))
        return self._render(source, inputs | {"messages": messages})

    def _render(self, source: str, inputs: dict[str, Any]) -> str:
        return checked_text(render_chat(source, self._files.named_tokens | inputs))

    def _dialect(self, source: str) -> Dialect:
        if source not in self._dialects:
            self._dialects[source] = probe(partial(self._render, source))
        return self._dialects[source]

    def _is_used(self, format: ReasoningFormat) -> bool:
        is_token = self._files.backend.token_to_id(format.closer) is not None
        sources = map(str, self._files.templates.values())
        return is_token or any(format.opener in each or format.closer in each for each in sources)

    def _reasoning_after(
        self, token_ids: list[int], inputs: dict[str, Any]
    ) -> tuple[ReasoningFormat | None, bool]:
        """The format of any reasoning still to come, and whether the prompt has opened it."""
        if (format := self._reasoning) is None:
            return None, False
        if inputs.get("continue_final_message") and (
            begun := inputs["messages"][-1]["content"].strip()
        ):
            is_open = begun.startswith(format.opener) and format.closer not in begun
            return (format if is_open else None), is_open
        tail = self._files.backend.decode(token_ids[-_TAIL_TOKENS:], skip_special_tokens=False)
        if tail.rstrip().endswith(format.closer):
            return None, False
        return format, tail.rstrip().endswith(format.opener)


def _involves_tools(message: Message) -> bool:
    return message["role"] == "tool" or "tool_calls" in message
