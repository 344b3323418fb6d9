"""Anthropic's own client asks a real process for messages."""

import json
from functools import partial

import anthropic
import pytest
from server.samples import ANSWER, CITIES, CITY, MODEL, QUESTION, user

ASKED = {
    "model": MODEL,
    "messages": user(QUESTION),
    "max_tokens": 40,
    "extra_body": {"temperature": 0},
}
TOOL = {"name": "get_weather", "description": "The weather now.", "input_schema": CITY}


@pytest.fixture
def ask(smol):
    return partial(smol.anthropic.messages.create, **ASKED)


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_a_message_and_its_stream_are_alike(smol, ask):
    ask()  # So that both find the same prefix in the cache.
    whole = ask()
    assert ([block.text for block in whole.content], whole.stop_reason) == ([ANSWER], "end_turn")
    with smol.anthropic.messages.stream(**ASKED) as stream:
        assert "".join(stream.text_stream) == ANSWER
        streamed = stream.get_final_message()
    assert (streamed.stop_reason, streamed.usage) == (whole.stop_reason, whole.usage)


def test_events_come_in_the_protocols_order(ask):
    assert list(dict.fromkeys(event.type for event in ask(stream=True))) == [
        *["message_start", "content_block_start", "content_block_delta", "content_block_stop"],
        *["message_delta", "message_stop"],
    ]


def test_each_end_has_its_reason(ask):
    cut = ask(max_tokens=3)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 3)
    stopped = ask(stop_sequences=["Rome", " is"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " is")
    assert stopped.content[0].text == "The capital of France"


def test_a_last_turn_of_the_assistant_is_continued(ask):
    begun = {"role": "assistant", "content": "The capital of France"}
    assert ask(messages=[*user(QUESTION), begun]).content[0].text == " is Paris."


def test_the_count_is_that_of_the_prompt(smol, ask, reference_tokenizer):
    count = partial(smol.anthropic.messages.count_tokens, model=MODEL, messages=user(QUESTION))
    messages = [{"role": "system", "content": "Be brief."}, *user(QUESTION)]
    expected = reference_tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert count(system="Be brief.").input_tokens == len(expected["input_ids"])
    assert count(tools=[TOOL]).input_tokens == prompt_tokens(ask(tools=[TOOL], max_tokens=1))
    assert count(messages=user("word " * 2000)).input_tokens > 2000


def test_a_forced_tool_streams_and_its_result_is_read(smol, ask):
    forced = {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "get_weather"}}
    whole = ask(**forced)
    (use,) = whole.content
    assert (whole.stop_reason, use.name) == ("tool_use", "get_weather") and use.input in CITIES
    with smol.anthropic.messages.stream(**ASKED, **forced) as stream:
        assert [block.input for block in stream.get_final_message().content] == [use.input]
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Sunny."}
    history = [*user(QUESTION), {"role": "assistant", "content": whole.content}, *user([result])]
    after = ask(messages=history, tools=[TOOL], max_tokens=1)
    assert prompt_tokens(after) > prompt_tokens(whole) + whole.usage.output_tokens
    assert after.usage.cache_read_input_tokens > 0


def test_a_format_holds_the_text(ask):
    message = ask(output_config={"format": {"type": "json_schema", "schema": CITY}})
    assert json.loads(message.content[0].text) in CITIES


def test_errors_have_anthropics_shape(ask):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="'image'") as refusal:
        ask(messages=user([image]))
    body = refusal.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
