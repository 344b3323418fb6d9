"""Check what a caller sends, and reduce it to the plain data that a template may see."""

from collections.abc import Callable, Mapping
from typing import Any

from oploom.errors import RequestError

ROLES = ("system", "developer", "user", "assistant", "tool", "function")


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
    try:
        return dict(map_strings(checked_text, {**extra, "messages": conversation}))
    except (RecursionError, TypeError):
        raise RequestError("The conversation is nested too deeply, or is not JSON data.") from None


def _message(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must have a role and content; got {type(message).__name__}.")
    fields = {name: value for name, value in message.items() if value is not None}
    if (role := fields.get("role")) not in ROLES:
        raise RequestError(f"{where} has the role {role!r}; use one of {', '.join(ROLES)}.")
    content = fields.get("content", "" if fields.get("tool_calls") else None)
    if isinstance(content, list | tuple):
        content = "".join(_text_of(part, where) for part in content)
    if not isinstance(content, str):
        raise RequestError(f"The content of {where} must be a string or a list of text parts.")
    return fields | {"content": content}


def _text_of(part: Any, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise RequestError(f"{where} has a part of type {kind!r}; this model reads only text.")
    raise RequestError(f'Each content part of {where} must be {{"type": "text", "text": ...}}.')
