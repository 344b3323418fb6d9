"""OpenAI's own client asks a real process for responses."""

import json
from functools import partial

import openai
import pytest
from server.samples import ANSWER, CHAT, CITIES, CITY, MODEL, QUESTION, user

ASKED = {"model": MODEL, "input": QUESTION, "temperature": 0, "max_output_tokens": 40}
TOOL = {"type": "function", "name": "get_weather", "parameters": CITY, "strict": True}


@pytest.fixture
def respond(smol):
    return partial(smol.openai.responses.create, **ASKED)


def test_a_response_is_the_chat_completion(smol, respond):
    response = respond(instructions="Be brief.")
    messages = [{"role": "system", "content": "Be brief."}, *user(QUESTION)]
    chat = smol.answer(CHAT, messages=messages, temperature=0)
    assert response.status == "completed"
    assert response.output_text == chat["choices"][0]["message"]["content"]
    assert response.usage.input_tokens == chat["usage"]["prompt_tokens"]
    assert response.usage.output_tokens == chat["usage"]["completion_tokens"]


def test_events_come_in_the_protocols_order(smol):
    with smol.openai.responses.stream(**ASKED) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == ANSWER
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [kind.removeprefix("response.") for kind in dict.fromkeys(e.type for e in events)] == [
        *["created", "in_progress", "output_item.added", "content_part.added"],
        *["output_text.delta", "output_text.done"],
        *["content_part.done", "output_item.done", "completed"],
    ]
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == ANSWER


def test_a_cut_response_is_incomplete(respond):
    *_, last = respond(max_output_tokens=3, stream=True)
    assert last.type == "response.incomplete"
    for response in (last.response, respond(max_output_tokens=3)):
        assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.output_text == "The capital of"


def test_logprobs_spell_the_text(respond):
    (part,) = respond(include=["message.output_text.logprobs"], top_logprobs=2).output[0].content
    assert "".join(entry.token for entry in part.logprobs) == ANSWER
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {2}


def test_a_format_holds_the_text(respond):
    response = respond(text={"format": {"type": "json_schema", "name": "city", "schema": CITY}})
    assert json.loads(response.output_text) in CITIES


def test_a_forced_call_streams_and_goes_back_as_input(smol, respond):
    choice = {"type": "function", "name": "get_weather"}
    with smol.openai.responses.stream(**ASKED, tools=[TOOL], tool_choice=choice) as stream:
        pieces = [e.delta for e in stream if e.type == "response.function_call_arguments.delta"]
    first = respond(tools=[TOOL], tool_choice=choice)
    (call,) = first.output
    assert call.arguments == "".join(pieces) and json.loads(call.arguments) in CITIES
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny."}
    second = respond(input=[*user(QUESTION), call, result], tools=[TOOL], max_output_tokens=1)
    assert second.usage.input_tokens > first.usage.total_tokens
    assert second.usage.input_tokens_details.cached_tokens > 0


def test_stored_state_is_refused(smol, respond):
    with pytest.raises(openai.BadRequestError) as refusal:
        respond(previous_response_id="resp_1")
    assert refusal.value.param == "previous_response_id"
    with pytest.raises(openai.NotFoundError) as refusal:
        smol.openai.responses.retrieve("resp_1")
    assert refusal.value.type == "not_found_error"
