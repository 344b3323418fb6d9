"""Check the tools that a request offers."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oploom.errors import RequestError
from oploom.text.messages import plain_data, without_nulls

MAX_TOOLS = 1024
NAME_CHARACTER = r"[\w.:/-]"

_NAME = re.compile(NAME_CHARACTER + "{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    strict: bool


@dataclass(frozen=True, slots=True)
class Toolbox:
    definitions: list[dict[str, Any]]
    """Every tool, as a template sees it."""
    allowed: Mapping[str, Tool]
    """The tools that the reply may call, by name."""
    required: bool
    parallel: bool


def make_toolbox(
    tools: Sequence[Any] | None, choice: Any = "auto", parallel: bool = True
) -> Toolbox | None:
    """What `tools`, `tool_choice` and `parallel_tool_calls` allow, if they allow a call."""
    if tools and len(tools) > MAX_TOOLS:
        raise RequestError(f"There are {len(tools)} tools, but at most {MAX_TOOLS} are accepted.")
    definitions = [_definition(tool, f"tools[{index}]") for index, tool in enumerate(tools or ())]
    by_name: dict[str, Tool] = {}
    for function in (definition["function"] for definition in definitions):
        if (name := function["name"]) in by_name:
            raise RequestError(f"Two tools are named {name!r}.")
        parameters = function.get("parameters", _NO_PARAMETERS)
        by_name[name] = Tool(name, parameters, function.get("strict", False))
    match choice:
        case "none":
            return None
        case "auto":
            return Toolbox(definitions, by_name, False, parallel) if by_name else None
        case "required":
            if not by_name:
                raise RequestError('tool_choice is "required", but there are no tools.')
            return Toolbox(definitions, by_name, True, parallel)
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in by_name:
                raise RequestError(
                    f"tool_choice names {reprlib.repr(name)}, which is not in tools."
                )
            return Toolbox(definitions, {name: by_name[name]}, required=True, parallel=False)
    raise RequestError(
        'tool_choice must be "auto", "none", "required" or '
        f'{{"type": "function", "function": {{"name": ...}}}}, not {reprlib.repr(choice)}.'
    )


def _definition(tool: Any, where: str) -> dict[str, Any]:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            tool = plain_data(tool, where)
        case {"type": str(kind)} if kind != "function":
            raise RequestError(f"{where} has the type {kind!r}; only functions can be called.")
        case _:
            raise RequestError(
                f'{where} must be {{"type": "function", "function": {{"name": ..., ...}}}}.'
            )
    function = without_nulls(tool["function"])
    if not _NAME.fullmatch(name):
        raise RequestError(
            f"The name of {where} must be 1 to 128 letters, digits and characters of '_-.:/', "
            f"not {reprlib.repr(name)}."
        )
    parameters = function.get("parameters", _NO_PARAMETERS)
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise RequestError(f"The parameters of {where} must be the JSON schema of an object.")
    if not isinstance(function.get("description", ""), str):
        raise RequestError(f"The description of {where} must be a string.")
    if not isinstance(function.get("strict", False), bool):
        raise RequestError(f"In {where}, strict must be true or false.")
    return {**tool, "function": function}
