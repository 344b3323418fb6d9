"""Replies are split into reasoning, answer and calls, however their text arrives."""

import json
import random
from itertools import pairwise

import pytest
from text.tool_formats import TOOLS

from oploom.text.markup import (
    CALL_FORMATS,
    HERMES,
    LLAMA,
    MISTRAL_ARRAY,
    MISTRAL_NAMED,
    REASONING_FORMATS,
    Markup,
)
from oploom.text.parser import ReplyParser
from oploom.text.tools import make_toolbox

THINK, BRACKETED_THINK = REASONING_FORMATS
TOOLBOX = make_toolbox(TOOLS)

ARGUMENTS = json.dumps({"city": 'a "}" \\ </tool_call> [ARGS] é', "when": {"days": [1, {}]}})
WEATHER, CLOCK = ("weather", ARGUMENTS), ("clock", "{}")
WEATHER_JSON = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
CLOCK_JSON = '{"name": "clock", "arguments": {}}'
LLAMA_JSON = WEATHER_JSON.replace("arguments", "parameters")


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def calling(format):
    return Markup(toolbox=TOOLBOX, calls=format)


def parse_pieces(markup, pieces):
    """The reasoning, the text, each call's name and arguments, and whether the calls are whole."""
    parser = ReplyParser(markup)
    parts = [*map(parser.push, pieces[:-1]), parser.push(pieces[-1], last=True)]
    calls = {}
    for piece in (piece for part in parts for piece in part.tool_calls):
        calls.setdefault((piece.index, piece.id, piece.name), []).append(piece.arguments)
    assert [index for index, _, _ in calls] == list(range(len(calls)))
    assert len({id_ for _, id_, _ in calls}) == len(calls)
    return (
        "".join(part.reasoning for part in parts),
        "".join(part.text for part in parts),
        [(name, "".join(arguments)) for (_, _, name), arguments in calls.items()],
        parser.has_whole_calls,
    )


def parse(markup, text):
    whole = parse_pieces(markup, [text])
    assert parse_pieces(markup, [*text, ""]) == whole
    return whole


WELL_FORMED = [
    (HERMES, tagged(WEATHER_JSON), "", [WEATHER]),
    (HERMES, f"See.\n\n{tagged(WEATHER_JSON)}\n{tagged(CLOCK_JSON)}\n", "See.", [WEATHER, CLOCK]),
    (HERMES, f"Before.\n{tagged(CLOCK_JSON)}\nAfter.", "Before.\nAfter.", [CLOCK]),
    (HERMES, tagged(f'{{"arguments": {ARGUMENTS}, "name": "weather"}}'), "", [WEATHER]),
    (HERMES, tagged(json.dumps({"name": "weather", "arguments": ARGUMENTS})), "", [WEATHER]),
    (HERMES, tagged('{"name":"clock"}'), "", [CLOCK]),
    (HERMES, f"<tool_call>[{WEATHER_JSON}, {CLOCK_JSON}]</tool_call>", "", [WEATHER, CLOCK]),
    (HERMES, f"<tool_call>{CLOCK_JSON}", "", [CLOCK]),
    (HERMES, tagged(CLOCK_JSON[:-1]), "", [CLOCK]),
    (LLAMA, LLAMA_JSON, "", [WEATHER]),
    (LLAMA, f"<|python_tag|>{LLAMA_JSON}; {CLOCK_JSON}", "", [WEATHER, CLOCK]),
    (LLAMA, '\n{"type": "function", "name": "clock", "parameters": {}}\n', "", [CLOCK]),
    (MISTRAL_ARRAY, f"[TOOL_CALLS][{WEATHER_JSON}, {CLOCK_JSON}]", "", [WEATHER, CLOCK]),
    (MISTRAL_ARRAY, f'See.[TOOL_CALLS] [{CLOCK_JSON[:-1]}, "id": "abcdefghi"}}]', "See.", [CLOCK]),
    (
        MISTRAL_NAMED,
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[CALL_ID]abcdefghi[ARGS]{{}}",
        "",
        [WEATHER, CLOCK],
    ),
]


@pytest.mark.parametrize(("format", "reply", "text", "calls"), WELL_FORMED)
def test_calls_are_found(format, reply, text, calls):
    assert parse(calling(format), reply) == ("", text, calls, True)


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        (HERMES, "  a < b, <tool and <tool_cal \n"),
        (HERMES, "Write <tool_call> and then JSON."),
        (HERMES, "Well.\n" + tagged('{"name": "unknown", "arguments": {}}') + "\n"),
        (HERMES, tagged("{'name': 'clock'}")),
        (HERMES, tagged('{"name": "clock", "arguments": [1]}')),
        (HERMES, tagged('{"arguments": {}}')),
        (HERMES, '<tool_call>\n{"name": "wea'),
        (HERMES, CLOCK_JSON),
        (LLAMA, '{"name": "Ada", "born": 1815}'),
        (LLAMA, '{"name": "clock", "price": 3}'),
        (LLAMA, " [1, 2]"),
        (LLAMA, f"Such as {LLAMA_JSON}"),
        (LLAMA, '<|python_tag|>search.call(query="a")'),
        (MISTRAL_ARRAY, "[TOOL_CALLS][]"),
        (MISTRAL_NAMED, "[TOOL_CALLS]clocks[ARGS]{}"),
        (MISTRAL_NAMED, "[TOOL_CALLS]clock[AR"),
    ],
)
def test_what_is_no_call_stays_text(format, reply):
    assert parse(calling(format), reply) == ("", reply, [], False)


def test_a_bad_call_leaves_its_neighbours_alone():
    bad = tagged('{"name": "unknown"}')
    reply = f"{tagged(CLOCK_JSON)}{bad}{tagged(WEATHER_JSON)}"
    assert parse(calling(HERMES), reply) == ("", bad, [CLOCK, WEATHER], True)


@pytest.mark.parametrize("arguments", ['{"city": "Paris"', "{city: Paris}", '{"city": NaN}'])
def test_a_call_whose_arguments_are_not_json_keeps_them_but_is_not_whole(arguments):
    reply = f'<tool_call>{{"name": "weather", "arguments": {arguments}</tool_call>'
    assert parse(calling(HERMES), reply) == ("", "", [("weather", arguments)], False)


@pytest.mark.parametrize(
    ("format", "head"),
    [
        (HERMES, 'See.\n<tool_call>\n{"name": "weather", "arguments": '),
        (LLAMA, '{"name": "weather", "parameters": '),
        (MISTRAL_ARRAY, 'See.[TOOL_CALLS][{"name": "weather", "arguments": '),
        (MISTRAL_NAMED, "See.[TOOL_CALLS]weather[ARGS]"),
    ],
)
def test_a_call_cut_off_anywhere_loses_nothing(format, head):
    for end in range(len(head) + 1):
        assert parse(calling(format), head[:end]) == ("", head[:end], [], False)
    text = "" if format is LLAMA else "See."
    for end in range(1, len(ARGUMENTS)):
        begun = ARGUMENTS[:end]
        assert parse(calling(format), head + begun) == ("", text, [("weather", begun)], False)


def test_text_and_arguments_are_given_out_as_they_come():
    parser = ReplyParser(Markup(THINK, toolbox=TOOLBOX))
    assert parser.push("<think>\nSo").reasoning == "So"
    assert parser.push("</think>\n\nOne <t").text == "One"
    assert parser.push("d> two").text == " <td> two"
    pieces = parser.push('<tool_call>{"name": "weather", "arguments": {"ci').tool_calls
    assert "".join(piece.arguments for piece in pieces) == '{"ci'


@pytest.mark.parametrize(
    ("markup", "reply", "reasoning", "text"),
    [
        (Markup(THINK), "<think>\nOne.\n\nTwo.\n</think>\n\n  Three.", "One.\n\nTwo.", "  Three."),
        (Markup(THINK), "\n<think></think>Yes", "", "Yes"),
        (Markup(THINK), "<think>Cut </thi", "Cut </thi", ""),
        (Markup(THINK), " <thin", "", " <thin"),
        (Markup(THINK), "Use <think>a</think>.", "", "Use <think>a</think>."),
        (Markup(THINK), "<think>a</think>b</think>", "a", "b</think>"),
        (Markup(THINK, starts_in_reasoning=True), "Hm.\n</think>\n\nYes", "Hm.", "Yes"),
        (Markup(THINK, starts_in_reasoning=True), "<think>Hm.</think>Yes", "Hm.", "Yes"),
        (Markup(THINK, starts_in_reasoning=True), "Hm, and", "Hm, and", ""),
        (Markup(BRACKETED_THINK), "[THINK]a[0][/THINK]Yes", "a[0]", "Yes"),
        (Markup(toolbox=TOOLBOX), "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_reasoning_is_split_from_the_answer(markup, reply, reasoning, text):
    assert parse(markup, reply) == (reasoning, text, [], False)


def test_a_call_that_is_only_thought_of_is_not_made():
    reply = f"<think>{tagged(CLOCK_JSON)}</think>\n\n{tagged(WEATHER_JSON)}"
    assert parse(Markup(THINK, toolbox=TOOLBOX), reply) == (tagged(CLOCK_JSON), "", [WEATHER], True)


FRAGMENTS = [
    *(reply for _, reply, _, _ in WELL_FORMED),
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>", "[ARGS]"),
    *("<|python_tag|>", "[TOOL_CALLS]", '{"name": ', '"clock"', '"arguments": ', "weather"),
    *' \n{}[]<",;\\é',
]


def random_reply(rng):
    """Calls and markers, some of them cut, among numbered words that can be traced."""
    pieces = []
    for index in range(rng.randrange(8)):
        fragment = rng.choice(FRAGMENTS)
        pieces.append(fragment[: rng.randrange(len(fragment))] if rng.random() < 0.3 else fragment)
        pieces += [f"«{index}»"] * (rng.random() < 0.4)
    return "".join(pieces)


@pytest.mark.parametrize("format", CALL_FORMATS)
def test_any_split_parses_as_the_whole_does(format):
    rng = random.Random(0)
    with_calls = 0
    for _ in range(1500):
        reasoning = rng.choice([None, *REASONING_FORMATS])
        markup = Markup(reasoning, rng.random() < 0.15, TOOLBOX, format)
        reply = random_reply(rng)
        whole = thoughts, text, calls, _ = parse_pieces(markup, [reply])
        cuts = sorted(rng.choices(range(len(reply) + 1), k=rng.choice([1, 5, len(reply)])))
        pieces = [reply[start:end] for start, end in pairwise([0, *cuts, len(reply)])]
        assert parse_pieces(markup, pieces) == whole, pieces

        kept = thoughts + text + "".join(arguments for _, arguments in calls)
        assert kept.count("«") == reply.count("«"), reply
        if not calls and not reasoning:
            assert text == reply
        with_calls += bool(calls)
    assert with_calls > 100
