"""Check what a caller sends, and reduce it to the plain data that a template may see."""

import hashlib
import json
import string
from collections.abc import Callable, Mapping
from typing import Any

from oploom.errors import RequestError

ROLES = ("system", "developer", "user", "assistant", "tool", "function")

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ID_CHARACTERS = string.ascii_letters + string.digits


def checked_text(text: Any) -> str:
    if not isinstance(text, str):
        raise RequestError(f"Text must be a string, not {type(text).__name__}.")
    try:
        return text.encode().decode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text is not valid Unicode: character {error.start} is the lone surrogate "
            f"{text[error.start]!r}. Was it decoded with the wrong encoding, or cut mid-character?"
        ) from None


def map_strings(function: Callable[[str], str], value: Any) -> Any:
    """A copy of JSON-like data with `function` applied to each string, keys included."""
    match value:
        case str():
            return function(value)
        case None | bool() | int() | float():
            return value
        case Mapping():
            return {map_strings(function, k): map_strings(function, v) for k, v in value.items()}
        case list() | tuple():
            return [map_strings(function, item) for item in value]
    # A template is the checkpoint's code, and could call the methods of any other object.
    raise RequestError(f"A conversation holds only JSON values, not {type(value).__name__}.")


def plain_data(value: Any, what: str) -> Any:
    try:
        return map_strings(checked_text, value)
    except (RecursionError, TypeError):
        raise RequestError(f"{what} is nested too deeply, or is not JSON data.") from None


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def short_id(seed: str) -> str:
    """Nine letters and digits, the only id of a call that Mistral's templates accept."""
    digest = hashlib.blake2b(seed.encode(), digest_size=9).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)


def template_inputs(messages: Any, extra: Any) -> dict[str, Any]:
    """The caller's variables for a chat template, with each message's content as one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError('messages must be a non-empty list of {"role": ..., "content": ...}.')
    extra = {} if extra is None else extra
    if not isinstance(extra, Mapping) or not all(isinstance(name, str) for name in extra):
        raise RequestError("chat_template_kwargs must map variable names to values.")
    if "messages" in extra:
        raise RequestError("chat_template_kwargs cannot replace messages.")
    conversation = [_message(each, f"messages[{index}]") for index, each in enumerate(messages)]
    _check_continuation(extra, conversation[-1])
    return dict(plain_data({**extra, "messages": conversation}, "The conversation"))


def _check_continuation(extra: Mapping[str, Any], final: dict[str, Any]) -> None:
    if not (continues := extra.get("continue_final_message")):
        return
    if continues is not True:
        raise RequestError("continue_final_message must be True or False.")
    if extra.get("add_generation_prompt"):
        raise RequestError("continue_final_message and add_generation_prompt exclude each other.")
    if "tool_calls" in final:
        raise RequestError("A message that has tool calls cannot be continued.")


def _message(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must have a role and content; got {type(message).__name__}.")
    fields = without_nulls(message)
    if (role := fields.get("role")) not in ROLES:
        raise RequestError(f"{where} has the role {role!r}; use one of {', '.join(ROLES)}.")
    if calls := fields.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"The tool_calls of {where} must be a list.")
        fields["tool_calls"] = [_tool_call(call, where) for call in calls]
    # As in transformers, a template finds the reasoning under either name that templates use.
    reasoning = next((fields[name] for name in _REASONING_FIELDS if name in fields), None)
    if reasoning is not None:
        fields = {"thinking": reasoning, **fields, "reasoning_content": reasoning}
    content = fields.get("content", "" if calls or reasoning else None)
    if isinstance(content, list | tuple):
        content = "".join(_text_of(part, where) for part in content)
    if not isinstance(content, str):
        raise RequestError(f"The content of {where} must be a string or a list of text parts.")
    return fields | {"content": content}


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = _arguments(function.get("arguments"))
            return without_nulls(call) | {"function": {"name": name, "arguments": arguments}}
        case {"name": str()}:  # transformers' templates accept the function alone.
            return _tool_call({"id": call.get("id"), "type": "function", "function": call}, where)
    raise RequestError(
        f'Each tool call of {where} must be {{"function": {{"name": ..., "arguments": ...}}}}.'
    )


def _arguments(arguments: Any) -> Any:
    """Templates expect an object. What a model garbled is shown to it as the text that it was."""
    try:
        return json.loads(arguments or "{}")
    except (TypeError, ValueError, RecursionError):
        return arguments


def _text_of(part: Any, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise RequestError(f"{where} has a part of type {kind!r}; this model reads only text.")
    raise RequestError(f'Each content part of {where} must be {{"type": "text", "text": ...}}.')
