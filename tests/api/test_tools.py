"""Tool calls and reasoning through the Python interface."""

import asyncio
import json
import shutil

import numpy as np
import pytest
from engine.scripted import EOS, ROOMY, ScriptedRunner
from support.checkpoints import VOCAB_SIZE
from text.tool_formats import CLOCK, FAMILIES, TOOLS, WEATHER, parsed_calls, save_family

from oploom.api import Model, load
from oploom.engine.generation import Engine
from oploom.engine.options import OptionDefaults
from oploom.engine.results import join_deltas
from oploom.errors import RequestError
from oploom.text import Tokenizer

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
PARIS = ("weather", {"city": "Paris"})
STRICT = [WEATHER | {"function": WEATHER["function"] | {"strict": True}}, CLOCK]

TAGGED = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>',
    '\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    "",
)
NAMED = ('[TOOL_CALLS]weather[ARGS]{"city": "Paris"}', "[TOOL_CALLS]clock[ARGS]{}", "")
THOUGHT = "<think>\nSo.\n</think>\n\n"
# How each family reasons, makes one call, makes another, and ends.
REPLIES = {
    "hermes": ("", *TAGGED),
    "hermes-spelled": ("", *TAGGED),
    "thinking": (THOUGHT, *TAGGED),
    "thinking-spelled": (THOUGHT, *TAGGED),
    "thinking-opened": (THOUGHT.removeprefix("<think>\n"), *TAGGED),
    "llama": ("", '{"name": "weather", "parameters": {"city": "Paris"}}', "", ""),
    "mistral-array": (
        "",
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Paris"}}',
        ', {"name": "clock", "arguments": {}}',
        "]",
    ),
    "mistral-named": ("", *NAMED),
    "mistral-thinking": ("[THINK]So.[/THINK]", *NAMED),
}


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.fixture(scope="module")
def folders(tiny_llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return {name: save_family(shutil.copytree(tiny_llama, root / name), name) for name in FAMILIES}


@pytest.fixture
def ask(folders):
    """Chats with a model that says `wish` and ends, as far as its grammar lets it."""

    def ask(family, wish, **options):
        tokenizer = Tokenizer.from_folder(folders[family])
        steps = tokenizer.encode(wish)

        def script(history):
            logits = np.zeros(VOCAB_SIZE)
            logits[EOS] = 5
            logits[steps[len(history) - start :][:1]] = 10
            return logits

        runner = ScriptedRunner(script, context=1024, pages=256)
        runner.limits = ROOMY
        with Model(
            family, Engine(runner, tokenizer, {EOS}), tokenizer, OptionDefaults({})
        ) as model:
            start = len(model.encode(QUESTION, **options))
            return model.chat(QUESTION, **options)

    return ask


def check_weather(call):
    arguments = json.loads(call.arguments)
    assert call.name == "weather" and arguments.pop("city") in ("Paris", "Zürich")
    assert arguments in ({}, {"metric": True}, {"metric": False})


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [{"tools": TOOLS}, {"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}],
    ids=["auto", "strict", "required"],
)
def test_a_family_calls_tools_in_its_own_way(ask, family, options):
    thought, _, second, _ = REPLIES[family]
    reply = ask(family, "".join(REPLIES[family]), **options)
    assert parsed_calls(reply.tool_calls) == [PARIS, *[("clock", {})] * bool(second)]
    assert (reply.text, reply.reasoning) == ("", "So." if thought else "")
    assert reply.finish_reason == "tool_calls"


@pytest.mark.parametrize("family", FAMILIES)
def test_one_call_at_most_may_follow_text_or_be_left_out(ask, family):
    thought, *calls = REPLIES[family]
    options = {"tools": TOOLS, "parallel_tool_calls": False}
    reply = ask(family, f"{thought}Is 1 < [2]?", **options)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("Is 1 < [2]?", [], "stop")
    text = "Well.<|python_tag|>" if family == "llama" else "Well."
    reply = ask(family, thought + text + "".join(calls), **options)
    assert (reply.text, parsed_calls(reply.tool_calls)) == ("Well.", [PARIS])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_strict_tool_gets_only_arguments_that_fit(ask, family):
    thought, first, _, end = REPLIES[family]
    wish = thought + first.replace("Paris", "Porto") + end
    assert parsed_calls(ask(family, wish, tools=TOOLS).tool_calls)[0][1] == {"city": "Porto"}
    assert parsed_calls(ask(family, wish, tools=STRICT).tool_calls) == [PARIS]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_named_tool_is_forced_on_random_weights(folders, family):
    with load(folders[family], quant="none", threads=1) as model:
        # Random weights would think for ever.
        closers = (model.tokenizer.marker_id(each) for each in ("</think>", "[/THINK]"))
        bias = {id_: 100 for id_ in closers if id_}
        options = {"tools": TOOLS, "tool_choice": named("weather"), "logit_bias": bias}
        if family == "thinking-spelled":
            options["chat_template_kwargs"] = {"enable_thinking": False}
        for seed in range(4):
            reply = model.chat(QUESTION, temperature=1, seed=seed, **options)
            (call,) = reply.tool_calls
            check_weather(call)
            assert (reply.text, reply.finish_reason) == ("", "tool_calls")


def test_tool_choice_none_offers_and_parses_no_tools(ask):
    reply = ask("hermes", TAGGED[0], tools=TOOLS, tool_choice="none")
    assert reply == ask("hermes", TAGGED[0])
    assert (reply.text, reply.tool_calls) == (TAGGED[0], [])


def test_a_call_that_max_tokens_cuts_keeps_what_there_is(ask):
    reply = ask("hermes", TAGGED[0], tools=TOOLS, max_tokens=40)
    assert (reply.tool_calls[0].arguments, reply.finish_reason) == ('{"cit', "length")


@pytest.mark.parametrize("family", [name for name, reply in REPLIES.items() if reply[0]])
@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        ({"regex": "yes/no|maybe"}, "yes/no"),
        ({"json_schema": {"type": "array", "items": {"type": "integer"}}}, "[1, 2]"),
        ({"grammar": 'start: "a" answer\nanswer: /b+/'}, "abb"),
        ({"grammar": 'root ::= "a" [0-9]'}, "a7"),
    ],
)
def test_a_constraint_holds_for_the_answer_and_not_the_reasoning(ask, family, constraint, answer):
    reply = ask(family, f"{REPLIES[family][0]}{answer} and more", **constraint)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("So.", answer, "stop")


@pytest.mark.parametrize("family", ["thinking", "hermes-spelled", "mistral-array"])
def test_with_a_schema_a_reply_is_calls_or_json(ask, family):
    thought, first, _, end = REPLIES[family]
    options = {"tools": TOOLS, "json_schema": {"type": "array", "items": {"type": "integer"}}}
    assert ask(family, f"{thought}[1] and more", **options).text == "[1]"
    assert parsed_calls(ask(family, thought + first + end, **options).tool_calls) == [PARIS]


def tool_taking(schema, **fields):
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **fields}}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TOOLS, "regex": "a"}, "could not be told from"),
        ({"tools": CLOCK}, "tools must be a list"),
        ({"tools": TOOLS, "chat_template_kwargs": {"tools": TOOLS}}, "not both"),
        ({"tools": tool_taking({"type": "nothing"}), "tool_choice": "required"}, "of a tool"),
        ({"tools": tool_taking({"uniqueItems": True}, strict=True)}, "uniqueItems"),
        ({"regex": "("}, "regex"),
        ({"json_schema": "{"}, "json_schema"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(ask, options, message):
    with pytest.raises(RequestError, match=message):
        ask("thinking", "", **options)


def test_a_plain_prompt_has_no_place_for_tools(model):
    with pytest.raises(RequestError, match="tools need messages"):
        model.generate("Once", tools=TOOLS)


@pytest.fixture(scope="module")
def smollm2():
    with load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        yield model


def test_real_weights_call_a_required_tool(smollm2):
    options = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    reply = smollm2.chat(QUESTION, temperature=0, **options)
    (call,) = reply.tool_calls
    check_weather(call)
    assert "Paris" in call.arguments and (reply.text, reply.finish_reason) == ("", "tool_calls")


@pytest.mark.parametrize("name", ["weather", "clock"])
def test_real_weights_stream_the_named_call_that_chat_gives(smollm2, name):
    options = {"tools": TOOLS, "tool_choice": named(name), "temperature": 1, "seed": 1}
    deltas = list(smollm2.stream(QUESTION, **options))
    pieces = [piece for delta in deltas for piece in delta.tool_calls]
    assert {(each.index, each.id, each.name) for each in pieces} == {(0, pieces[0].id, name)}
    streamed = join_deltas(deltas)
    for reply in (
        smollm2.chat(QUESTION, speculate=False, **options),
        asyncio.run(smollm2.achat(QUESTION, **options)),
    ):
        assert parsed_calls(reply.tool_calls) == parsed_calls(streamed.tool_calls)
        assert (reply.token_ids, reply.finish_reason) == (streamed.token_ids, "tool_calls")


@pytest.mark.slow
def test_real_weights_choose_a_call_and_answer_from_its_result():
    with load("HuggingFaceTB/SmolLM2-1.7B-Instruct") as model:
        function = {"name": "stock_price", "description": "The price of a stock."}
        properties = {"symbol": {"type": "string"}}
        parameters = {"type": "object", "properties": properties, "required": ["symbol"]}
        tools = [{"type": "function", "function": function | {"parameters": parameters}}]
        options = {"tools": tools, "temperature": 0, "max_tokens": 60}
        messages = [{"role": "user", "content": "What is the stock price of ACME?"}]
        (call,) = model.chat(messages, **options).tool_calls
        assert parsed_calls([call]) == [("stock_price", {"symbol": "ACME"})]
        messages += [
            {"role": "assistant", "tool_calls": [{"name": call.name, "arguments": call.arguments}]},
            {"role": "tool", "content": '{"price": 43.5}'},
        ]
        reply = model.chat(messages, **options)
        assert "43.5" in reply.text and "<" not in reply.text and not reply.tool_calls
