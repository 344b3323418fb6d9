"""Render chat templates in a sandbox, in the dialect of Jinja that transformers defines."""

import json
import uuid
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from oploom.errors import CheckpointError, RequestError

_DEFAULTS = {"add_generation_prompt": True, "tools": None, "documents": None}
_END_OF_MESSAGE = str(uuid.uuid4().int)


def template_source(templates: Mapping[str, str], *, with_tools: bool) -> str:
    """Whichever of a model's named templates applies."""
    name = "tool_use" if with_tools and "tool_use" in templates else "default"
    if not isinstance(templates.get(name), str):
        raise RequestError(
            "This model has no default chat template. Use an instruction-tuned model, "
            "or generate from a plain prompt."
        )
    return templates[name]


def render_chat(source: str, variables: Mapping[str, Any]) -> str:
    """The prompt for the next reply, or for the rest of the final message."""
    if not variables.get("continue_final_message"):
        return _render(source, variables)
    *earlier, final = variables["messages"]
    messages = [*earlier, final | {"content": f"{final['content']}{_END_OF_MESSAGE} "}]
    text = _render(source, {**variables, "messages": messages, "add_generation_prompt": False})
    prompt, found, rest = text.rpartition(_END_OF_MESSAGE)
    if not found:
        raise RequestError("The model's chat template drops the message that is to be continued.")
    # A template that trimmed this space would have trimmed the message's own.
    return prompt if rest.startswith(" ") else prompt.rstrip()


def _render(source: str, variables: Mapping[str, Any]) -> str:
    template = _compile(source)
    try:
        return template.render({**_DEFAULTS, **variables})
    except SecurityError as error:
        raise CheckpointError(f"The model's chat template is unsafe: {error}") from error
    except Exception as error:  # A template is a program, so it can fail in any way.
        raise RequestError(f"The model's chat template rejects these messages: {error}") from error


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    if not source.strip():
        raise CheckpointError("The model's chat template is empty. Is its file incomplete?")
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=_strftime_now,
        dict=_DictFactory(),
        namespace=_PublicNamespace,
    )
    try:
        return environment.from_string(source)
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise CheckpointError(f"The model's chat template is not valid Jinja: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training; here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _DictFactory:
    """Builds dicts, without the unbound methods by which the real class evades the sandbox."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *items: Any, **entries: Any) -> dict[Any, Any]:
        return dict(*items, **entries)


class _PublicNamespace(Namespace):
    """A namespace that cannot pose as another object by defining Python's special names."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") and name != "__class__":
            raise AttributeError(name)
        return super().__getattribute__(name)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which no model saw in training.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
