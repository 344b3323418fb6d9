"""Write the grammar, in llguidance's Lark, that keeps a reply's calls and answer in shape."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from oploom.engine.constraints import JSON_STYLE
from oploom.engine.options import Options
from oploom.errors import RequestError
from oploom.text.markup import ARGUMENTS, HERMES, LLAMA, MISTRAL_ARRAY, Markup
from oploom.text.messages import checked_text
from oploom.text.tokenizer import Tokenizer
from oploom.text.tools import Tool, Toolbox

_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def with_markup(options: Options, markup: Markup, tokenizer: Tokenizer) -> Options:
    """The options for a reply with this markup. Their constraint holds only for its answer."""
    if not markup.markers:
        return options
    grammar = _whole_reply(_Writer(markup, tokenizer), markup, options.constraint)
    return replace(options, markers=markup.markers, reply_grammar=grammar)


def _whole_reply(
    writer: _Writer, markup: Markup, constraint: tuple[str, str] | None
) -> tuple[str, str] | None:
    toolbox = markup.toolbox
    if toolbox and toolbox.required:
        return "schema of a tool", writer.grammar(f"{writer.opener()} {writer.calls(toolbox)}")
    if constraint is None:
        if toolbox is None or not _needs_grammar(toolbox):
            return None
        return "schema of a tool", writer.grammar(writer.text_before(writer.calls(toolbox)))
    kind, text = constraint
    answer = writer.rule("answer", _rule_for(kind, text))
    if toolbox is None:
        return f"answer's {kind}", writer.grammar(answer)
    if kind != "json_schema" or markup.calls is LLAMA:
        raise RequestError(
            f"An answer that follows a {kind} could not be told from this model's tool calls. "
            f'Leave out the {kind}, or set tool_choice to "required" or "none".'
        )
    either = f"{writer.opener()} {writer.calls(toolbox)} | {answer}"
    return "json_schema or the schema of a tool", writer.grammar(either)


def _rule_for(kind: str, text: str) -> str:
    from llguidance import LLMatcher, regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    checked_text(text)
    try:
        if kind == "json_schema":
            grammars = json.loads(LLMatcher.grammar_from_json_schema(text, defaults=JSON_STYLE))
            return f"%json {json.dumps(grammars['grammars'][0]['json_schema'])}"
        if kind == "regex":
            return f"/{regex_to_lark(text, '')}/" if text else '""'
        return f"%lark {{\n{any_to_lark(text)}\n}}"
    except Exception as error:  # The reader of GBNF raises nothing narrower.
        raise RequestError(f"The {kind} is not valid: {error}") from None


def _needs_grammar(toolbox: Toolbox) -> bool:
    return not toolbox.parallel or any(tool.strict for tool in toolbox.allowed.values())


class _Writer:
    def __init__(self, markup: Markup, tokenizer: Tokenizer) -> None:
        self._markup = markup
        self._tokenizer = tokenizer
        self._rules = {"ANY": "/(?s:.*)/"}

    def rule(self, name: str, body: str) -> str:
        self._rules[name] = body
        return name

    def grammar(self, body: str) -> str:
        start = f"start: {self._reasoning()} {self.rule('body', body)}\n"
        return start + "".join(f"{name}: {body}\n" for name, body in self._rules.items())

    def opener(self) -> str:
        opener = self._marker(self._markup.calls.opener)
        return f"{opener}?" if self._markup.calls is LLAMA else opener

    def calls(self, toolbox: Toolbox) -> str:
        """What follows the first opener."""
        format = self._markup.calls
        choices = [self._call(tool) for tool in toolbox.allowed.values()]
        call = self.rule("call", "\n    | ".join(choices))
        if format is LLAMA:  # Its templates allow one call at a time.
            return call
        if format is MISTRAL_ARRAY:
            others = f'(", " {call})*' if toolbox.parallel else ""
            return f'" "? "[" {call} {others} "]"'
        separator = ""
        if format is HERMES:
            separator = _literal("\n")
            call = f"{separator} {call} {separator} {self._marker(format.closer)}"
        return f"{call} ({separator} {self.opener()} {call})*" if toolbox.parallel else call

    def text_before(self, calls: str) -> str:
        """Any text that the parser takes for text, and then maybe `calls`."""
        reasoning, format = self._markup.reasoning, self._markup.calls
        is_bare = format is LLAMA
        starts = [r"/(\[\s*)?\{/"] if is_bare else []
        if reasoning:
            starts.append(_literal(reasoning.opener))
        text = _text_without(format.opener)
        if starts:
            text += rf" & ~(/\s*/ ({' | '.join(starts)}) ANY)"
        self.rule("TEXT", text)
        up_to_opener = self._text_then("TEXT", format.opener)
        return f"TEXT? | {f'({up_to_opener})?' if is_bare else up_to_opener} {calls}"

    def _reasoning(self) -> str:
        if (format := self._markup.reasoning) is None:
            return ""
        thoughts = self.rule("THOUGHTS", _text_without(format.closer))
        gap = _literal(format.gap) if format.gap else ""
        rest = f"{self._text_then(thoughts, format.closer)} {gap}"
        if self._markup.starts_in_reasoning:
            return rest
        return f"({self._marker(format.opener)} {rest})?"

    def _call(self, tool: Tool) -> str:
        arguments = f"%json {json.dumps(_arguments_schema(tool))}"
        if self._markup.calls.inner_markers:
            return f"{_literal(tool.name)} {self._marker(ARGUMENTS)} {arguments}"
        key = "parameters" if self._markup.calls is LLAMA else "arguments"
        head = f'{{"name": "{tool.name}", "{key}": '
        return f'{_literal(head)} {arguments} "}}"'

    def _text_then(self, text: str, marker: str) -> str:
        if self._tokenizer.marker_id(marker) is not None:
            return f"{text}? {self._marker(marker)}"
        # The lexer is greedy: as a lexeme of its own, the text would eat the marker's start.
        return self.rule(f"{text}_AND_MARKER", f"{text} {_literal(marker)}")

    def _marker(self, marker: str) -> str:
        id_ = self._tokenizer.marker_id(marker)
        return _literal(marker) if id_ is None else f"<[{id_}]>"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _text_without(marker: str) -> str:
    return f"ANY & ~(ANY {_literal(marker)} ANY)"


def _arguments_schema(tool: Tool) -> Mapping[str, Any]:
    schema = {**tool.parameters}
    if _lists_every_argument(schema):
        # JSON Schema allows any other argument, which a function would not take.
        schema["additionalProperties"] = False
    leniency = {} if tool.strict else {"lenient": True, "coerce_one_of": True}
    return schema | {"type": "object", "x-guidance": {**JSON_STYLE, **leniency}}


def _lists_every_argument(schema: Mapping[str, Any]) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)):
        return False
    return schema.keys() <= _PLAIN_KEYWORDS and all(str(name) in listed for name in required)
