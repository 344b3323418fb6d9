"""Calls, reasoning and failures that a small real model would not produce on demand."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from server.parrot import POISON
from server.samples import CHAT, CITIES, CITY, MESSAGES, RESPONSES, request_to, user

CALLS = "\n".join(
    f"<tool_call>\n{json.dumps({'name': 'look', 'arguments': city})}\n</tool_call>"
    for city in CITIES
)
EVERYTHING = f"<think>Two cities.</think>\n\nLooking.{CALLS}"
FUNCTION = {"name": "look", "parameters": CITY}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
MESSAGES_TOOLS = [{"name": "look", "input_schema": CITY}]


def chat(parrot, text, **options):
    return parrot.openai.chat.completions.create(model="", messages=user(text), **options)


def test_two_streamed_calls_have_their_own_indices_and_ids(parrot):
    choices = [chunk.choices[0] for chunk in chat(parrot, CALLS, tools=CHAT_TOOLS, stream=True)]
    pieces = [piece for choice in choices for piece in choice.delta.tool_calls or ()]
    heads = [piece for piece in pieces if piece.id]
    assert [(head.index, head.function.name) for head in heads] == [(0, "look"), (1, "look")]
    assert heads[0].id != heads[1].id and len(pieces) > 4
    joined = ["".join(p.function.arguments for p in pieces if p.index == i) for i in (0, 1)]
    assert list(map(json.loads, joined)) == CITIES
    assert not any(choice.delta.content for choice in choices)
    assert choices[-1].finish_reason == "tool_calls"


def test_chat_splits_reasoning_text_and_calls(parrot):
    message = chat(parrot, EVERYTHING, tools=CHAT_TOOLS).choices[0].message
    assert (message.reasoning, message.reasoning_content) == ("Two cities.", "Two cities.")
    assert message.content == "Looking."
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
    chunks = chat(parrot, EVERYTHING, tools=CHAT_TOOLS, stream=True)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    for field in ("reasoning", "reasoning_content", "content"):
        assert "".join(delta.get(field, "") for delta in deltas) == getattr(message, field)


def test_responses_has_an_item_for_each_part(parrot):
    asked = {"model": "", "input": EVERYTHING, "tools": [{"type": "function", **FUNCTION}]}
    events = parrot.openai.responses.create(**asked, stream=True)
    streamed = [event.item for event in events if event.type == "response.output_item.done"]
    for thought, message, *calls in (streamed, parrot.openai.responses.create(**asked).output):
        assert (thought.type, thought.content[0].text) == ("reasoning", "Two cities.")
        assert message.content[0].text == "Looking."
        assert [json.loads(call.arguments) for call in calls] == CITIES
        assert len({call.call_id for call in calls}) == 2


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Two cities."), ("omitted", "")])
def test_messages_has_a_block_for_each_part(parrot, display, shown):
    asked = {"model": "", "messages": user(EVERYTHING), "tools": MESSAGES_TOOLS, "max_tokens": 999}
    asked["thinking"] = {"type": "adaptive", "display": display}
    with parrot.anthropic.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, parrot.anthropic.messages.create(**asked)):
        thought, text, *uses = message.content
        assert (thought.thinking, text.text, message.stop_reason) == (shown, "Looking.", "tool_use")
        assert [use.input for use in uses] == CITIES and uses[0].id != uses[1].id


def test_a_call_that_is_cut_short_is_not_reported_as_finished(parrot):
    length = parrot.answer("/tokenize", content=CALLS.partition("Paris")[0])["count"]
    assert chat(parrot, CALLS, tools=CHAT_TOOLS, max_tokens=length).choices[0].finish_reason == (
        "length"
    )
    message = parrot.answer(MESSAGES, **request_to(MESSAGES, CALLS, length), tools=MESSAGES_TOOLS)
    assert (message["stop_reason"], message["content"][0]["input"]) == ("max_tokens", {})


def test_only_allowed_tools_can_be_called(parrot):
    other = {"type": "function", "function": {"name": "other", "parameters": CITY}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [other]}}
    options = {"tools": [*CHAT_TOOLS, other], "parallel_tool_calls": False}
    (call,) = chat(parrot, CALLS, tool_choice=choice, **options).choices[0].message.tool_calls
    assert call.function.name == "other"
    assert chat(parrot, CALLS, tool_choice="none", **options).choices[0].message.content == CALLS


def test_text_parts_reach_the_prompt_in_order(parrot):
    one, two = ({"type": "text", "text": text} for text in ("one ", "two"))
    assert chat(parrot, [one, two]).choices[0].message.content == "one two"
    assert parrot.answer(MESSAGES, messages=user([one, two]))["content"][0]["text"] == "one two"
    listed, plain = (parrot.answer("/tokenize", messages=user(each)) for each in ([two], "two"))
    assert listed == plain


def test_characters_of_several_tokens_arrive_whole(parrot):
    text = "🦩 你好\u2028\r\n\ndata: [DONE]"
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(parrot, text, stream=True)]
    assert "".join(pieces) == text and "🦩" in pieces
    response = parrot.answer(RESPONSES, input=text, top_logprobs=1)
    entries = response["output"][0]["content"][0]["logprobs"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]) == text.encode()


def test_nan_logits_fail_their_request_alone(parrot):
    def ask(text):
        return parrot.post(CHAT, messages=user(text))

    texts = ["one two three " * 4, f"one {POISON}", "four five six " * 4]
    with ThreadPoolExecutor(3) as pool:
        first, spoiled, last = pool.map(ask, texts)
    assert spoiled.status_code == 500 and "NaN" in spoiled.json()["error"]["message"]
    assert [r.json()["choices"][0]["message"]["content"] for r in (first, last)] == texts[::2]
    assert parrot.http.get("/health").status_code == 200


def test_a_stream_that_fails_midway_says_so_in_its_protocol(parrot):
    text = f"one two {POISON}"
    with pytest.raises(openai.APIError, match="NaN"):
        list(chat(parrot, text, stream=True))
    with pytest.raises(anthropic.APIStatusError, match="NaN"):
        messages = parrot.anthropic.messages
        list(messages.create(model="", messages=user(text), max_tokens=99, stream=True))
    *_, last = parrot.openai.responses.create(model="", input=text, stream=True)
    assert last.type == "response.failed" and "NaN" in last.response.error.message
