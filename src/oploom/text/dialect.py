"""Find out what a chat template does with tools, and make up for what it does not do."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from oploom.errors import RequestError
from oploom.text.markup import (
    CALL_FORMATS,
    HERMES,
    LLAMA,
    MISTRAL_ARRAY,
    RESULT_CLOSER,
    RESULT_OPENER,
    CallFormat,
)
from oploom.text.messages import short_id

Message = dict[str, Any]

_OFFERED, _CALLED, _INSTRUCTION = "offered_tool", "called_tool", "probing instruction"
_MISTRAL_ID = re.compile("[A-Za-z0-9]{9}")

_TOOL_INSTRUCTIONS = """\
You can call functions to answer the user. Their signatures are within <tools></tools> tags:
<tools>
{signatures}
</tools>

To call a function, reply with its name and arguments as JSON within <tool_call></tool_call> tags:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>"""

# Without it, a model that was not trained on results repeats them, or its call.
_AFTER_RESULTS = (
    "Unless you need another function, now answer my question in plain words, using this result."
)


@dataclass(frozen=True, slots=True)
class Dialect:
    shows_system: bool
    shows_calls: bool
    calls: CallFormat | None
    """None unless the template shows its tools, and has them called in a known format."""


def probe(render: Callable[[dict[str, Any]], str]) -> Dialect:
    """What a template writes tells more surely than its source does."""

    def written(*messages: Message, tools: Any = None) -> str:
        try:
            return render({"messages": list(messages), "tools": tools})
        except RequestError:
            return ""

    argument = {"type": "string", "description": "Any text."}
    parameters = {"type": "object", "properties": {"argument": argument}, "required": ["argument"]}
    offered = {"name": _OFFERED, "description": "A tool.", "parameters": parameters}
    tools = [{"type": "function", "function": offered}]
    called = {"name": _CALLED, "arguments": {"argument": "a"}}
    call = {"id": "a" * 9, "type": "function", "function": called}
    question = {"role": "user", "content": "?"}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": call["id"], "name": _CALLED, "content": "!"}

    offer, exchange = written(question, tools=tools), written(question, answer, result, tools=tools)
    shows_calls = _CALLED in exchange
    if shows_calls:
        known = (f for f in CALL_FORMATS if re.search(f.example.replace("NAME", _CALLED), exchange))
        calls = next(known, None)
    else:
        calls = HERMES if HERMES.opener in offer else None
    shows_system = _INSTRUCTION in written({"role": "system", "content": _INSTRUCTION}, question)
    return Dialect(shows_system, shows_calls, calls if _OFFERED in offer else None)


def with_acceptable_calls(messages: list[Message], dialect: Dialect) -> list[Message]:
    """Llama's templates reject two calls in a message, and Mistral's most ids."""
    if dialect.calls is LLAMA:
        return [single for message in messages for single in _one_for_each_call(message)]
    if dialect.calls and dialect.calls.opener == MISTRAL_ARRAY.opener:
        return list(map(_with_mistral_ids, messages))
    return messages


def with_history_as_text(messages: list[Message], dialect: Dialect) -> list[Message]:
    """Earlier calls in the Hermes format, and results too if the template knows no tools."""
    written = list(map(_with_calls_as_text, messages))
    return written if dialect.calls else _with_results_as_text(written)


def with_tools_as_text(
    messages: list[Message], tools: list[Any], dialect: Dialect
) -> list[Message]:
    """A conversation that offers `tools` in the Hermes format with no help from its template."""
    first, *others = _with_results_as_text(list(map(_with_calls_as_text, messages)))
    instructions = _TOOL_INSTRUCTIONS.format(signatures="\n".join(map(_to_json, tools)))
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *others]
    if dialect.shows_system:
        return [{"role": "system", "content": instructions}, first, *others]
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *others]


def _with_calls_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    functions = (call["function"] for call in message["tool_calls"])
    calls = (f"{HERMES.opener}\n{_to_json(function)}\n{HERMES.closer}" for function in functions)
    content = "\n".join(filter(None, [message["content"], *calls]))
    return {key: message[key] for key in message if key != "tool_calls"} | {"content": content}


def _with_results_as_text(messages: list[Message]) -> list[Message]:
    adapted: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = "\n".join(map(_result_as_text, group))
            adapted.append({"role": "user", "content": f"{results}\n\n{_AFTER_RESULTS}"})
        else:
            adapted += group
    return adapted


def _result_as_text(message: Message) -> str:
    # What followed a closer would pass for the user's words. In JSON, the escape changes nothing.
    content = message["content"].replace(RESULT_CLOSER, RESULT_CLOSER.replace("/", r"\/"))
    return f"{RESULT_OPENER}\n{content}\n{RESULT_CLOSER}"


def _one_for_each_call(message: Message) -> list[Message]:
    singles = [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
    return singles or [message]


def _with_mistral_ids(message: Message) -> Message:
    def renamed(fields: Message, key: str) -> Message:
        if key not in fields or _MISTRAL_ID.fullmatch(id_ := str(fields[key])):
            return fields
        return fields | {key: short_id(id_)}

    if "tool_calls" in message:
        return message | {"tool_calls": [renamed(call, "id") for call in message["tool_calls"]]}
    return renamed(message, "tool_call_id")


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
