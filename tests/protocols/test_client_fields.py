"""No field of the official clients' request types is dropped, unless it is listed as harmless.

Each field is sent with several values. It is honoured if the model is then asked something else.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from types import NoneType, SimpleNamespace, UnionType
from typing import Literal, Required, Union, get_args, get_origin

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from server.samples import CHAT, COMPLETIONS, MESSAGES, RESPONSES, user
from typing_extensions import get_type_hints, is_typeddict

from oploom.protocols import Call, Failure

SCHEMA = {"type": "object"}
# Every sample of a string is one of these, so a choice of a tool always names one that is offered.
WORDS = ["a", "b"]

ENDPOINTS = {
    "chat": (
        CHAT,
        chat_create_params.CompletionCreateParamsStreaming,
        {
            "messages": user("Hi"),
            "logprobs": True,
            "tools": [{"type": "function", "function": {"name": name}} for name in WORDS],
        },
    ),
    "completions": (
        COMPLETIONS,
        completion_create_params.CompletionCreateParamsStreaming,
        {"prompt": "Hi"},
    ),
    "responses": (
        RESPONSES,
        response_create_params.ResponseCreateParamsStreaming,
        {"input": "Hi", "tools": [{"type": "function", "name": name} for name in WORDS]},
    ),
}
for name, module in {"messages": message_create_params, "beta": beta_message_create_params}.items():
    tools = [{"name": name, "input_schema": SCHEMA} for name in WORDS]
    base = {"messages": user("Hi"), "tools": tools}
    ENDPOINTS[name] = (MESSAGES, module.MessageCreateParamsStreaming, base)

HARMLESS = {
    "There is one model, and it never declines": "model fallbacks.* fallback_credit_token.*",
    "They shape the response, as other tests show": "stream echo *.include_usage *.display",
    "Caching and speculation are automatic, and change no reply": (
        "*cache_control* *prompt_cache_breakpoint.* prompt_cache_key prompt_cache_retention "
        "prompt_cache_options.mode prompt_cache_options.ttl *.comparison_response_id "
        "prediction* diagnostics.*"
    ),
    "They are for a provider's accounts, storage and routing": (
        "user user_profile_id workspace_id safety_identifier metadata* store storage_routing.* "
        "service_tier speed inference_geo billing_policy* access_programs.* betas "
        "server_timeout_minutes *.include_obfuscation"
    ),
    "They tune what is refused": "background_options.* image.* max_tool_calls",
    "They annotate earlier turns": (
        "input*.id input*.status input*.phase input(function_call_output).name *.annotations(* "
        "*).logprobs.* *.citations(* *.caller(* *.signature *.encrypted_content *.block_binding.*"
    ),
    "There is nothing else that they could be": "input.type tools.type",
    "They permit what a model need not do": "*.async",
    "Arguments and all the reasoning always stream": "*.eager_input_streaming reasoning.*summary",
    "A format is always enforced, and never shown to the model": (
        "*format(json_schema)*.name *format(json_schema)*.description *format(json_schema)*.strict"
    ),
}
PATTERNS = " ".join(HARMLESS.values()).split()

HONOURED = {
    "chat": (
        "frequency_penalty logit_bias logprobs max_completion_tokens max_tokens messages.name n "
        "parallel_tool_calls presence_penalty reasoning_effort seed stop temperature top_logprobs "
        "top_p tool_choice(function).function.name tools(function).function.strict "
        "response_format(json_schema).json_schema.schema"
    ),
    "completions": (
        "frequency_penalty logit_bias logprobs max_tokens n presence_penalty prompt seed stop "
        "temperature top_p"
    ),
    "responses": (
        "include input(function_call_output).output instructions max_output_tokens "
        "parallel_tool_calls reasoning.effort temperature text.format(json_schema).schema "
        "tool_choice(function).name tools(function).output_schema top_logprobs top_p"
    ),
    "messages": (
        "max_tokens messages.content(tool_result).status output_config.format(json_schema).schema "
        "stop_sequences system thinking tool_choice(auto).disable_parallel_tool_use tools.strict"
    ),
}


def members(hint):
    if get_origin(hint) in (Union, UnionType):
        return [each for member in get_args(hint) for each in members(member)]
    return [] if hint is NoneType else [hint]


def item_of(hint):
    origin = get_origin(hint)
    is_list = isinstance(origin, type) and issubclass(origin, Iterable) and origin is not dict
    return get_args(hint)[0] if is_list else None


hints_of = cache(get_type_hints)


@cache
def least(shape):
    """An object with only its required fields, and two that the types wrongly call optional."""
    marked = get_type_hints(shape, include_extras=True)
    required = (
        name
        for name, hint in marked.items()
        if get_origin(hint) is Required or name in ("schema", "call_id")
    )
    return {name: samples(hints_of(shape)[name])[0] for name in required}


def samples(hint):
    if len(choices := members(hint)) != 1:
        return [value for choice in choices for value in samples(choice)]
    (hint,) = choices
    if is_typeddict(hint):
        return [least(hint)]
    if item := item_of(hint):
        return [[value] for value in samples(item)]
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return {str: WORDS, bool: [True, False], int: [1, 2], float: [0.25, 0.5]}.get(
        hint, [SCHEMA, SCHEMA | {"title": "b"}]
    )


def asked_of_model(url, body):
    """What reaches the model, or None if the request is refused."""
    asked = []

    def astream(prompt, **options):
        asked.append((prompt, options))
        return SimpleNamespace(prompt_token_ids=[])

    try:
        Call(url, json.dumps(body).encode(), SimpleNamespace(name="model", astream=astream))
    except Failure as failure:
        assert failure.status == 400
        return None
    return repr(asked)


def objects_in(hint, ask):
    """Each object type that a field may hold, and how to send a value of it there."""
    for member in members(hint):
        if is_typeddict(member):
            yield member, ask
        elif item := item_of(member):
            yield from objects_in(item, lambda value: ask([value]))


def judge(shape, base, ask, prefix=""):
    """The path and the fate of each field of an object type, and of those within it."""
    for name, hint in hints_of(shape).items():

        def ask_with(value, name=name):
            return ask(base | {name: value})

        path, inner = prefix + name, list(objects_in(hint, ask_with))
        outcomes = {ask(base), *map(ask_with, samples(hint))}
        if len(outcomes - {None}) > 1:
            yield path, "honoured"
        elif None in outcomes:
            yield path, "refused"
        elif not inner and samples(hint) != [base.get(name)]:
            yield path, "dropped"
        for member, ask_there in inner:
            if ask_there(least(member)) is not None:
                tag = least(member).get("type")
                within = f"{path}({tag})." if tag else f"{path}."
                yield from judge(member, least(member), ask_there, within)


@cache
def fates(endpoint):
    url, shape, base = ENDPOINTS[endpoint]
    found = defaultdict(set)
    for path, fate in judge(shape, base, lambda body: asked_of_model(url, body)):
        found[fate].add(path)
    return found


@pytest.mark.parametrize("endpoint", ENDPOINTS)
def test_only_harmless_fields_are_dropped(endpoint):
    dropped = fates(endpoint)["dropped"]
    assert {path for path in dropped if not any(fnmatchcase(path, p) for p in PATTERNS)} == set()


@pytest.mark.parametrize("endpoint", HONOURED)
def test_the_usual_fields_are_honoured(endpoint):
    assert set(HONOURED[endpoint].split()) - fates(endpoint)["honoured"] == set()


def test_no_excuse_is_left_unused():
    dropped = [path for endpoint in ENDPOINTS for path in fates(endpoint)["dropped"]]
    assert [p for p in PATTERNS if not any(fnmatchcase(path, p) for path in dropped)] == []
