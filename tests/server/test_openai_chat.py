"""OpenAI's own client asks a real process for chat completions."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from server.samples import ANSWER, CHAT, CITIES, CITY, MODEL, QUESTION, user

STORY = user("Tell me a long story.")
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}}
    for name in ("get_weather", "get_time")
]


@pytest.fixture
def ask(smol):
    create = smol.openai.chat.completions.create
    return partial(create, model=MODEL, messages=user(QUESTION), temperature=0, max_tokens=40)


def texts(completion):
    return [choice.message.content for choice in completion.choices]


def test_a_natural_end_is_a_stop(ask, reference_tokenizer):
    reply = ask()
    assert (reply.model, texts(reply), reply.choices[0].finish_reason) == (MODEL, [ANSWER], "stop")
    prompt = reference_tokenizer.apply_chat_template(user(QUESTION), add_generation_prompt=True)
    counts = len(prompt["input_ids"]), len(reference_tokenizer.encode(ANSWER))
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == counts
    assert usage.total_tokens == sum(counts)


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_a_cut_reply_ends_with_length(ask, field):
    reply = ask(messages=STORY, **{field: 3})
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 3)


def test_a_stream_has_the_same_text_and_ends_with_the_same_usage(ask):
    ask()  # So that both find the same prefix in the cache.
    whole = ask()
    *chunks, last = ask(stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content or "" for choice in choices) == ANSWER
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]


def test_a_stream_has_no_usage_unless_asked_and_ends_with_done(smol):
    *chunks, done = smol.events(CHAT, messages=user(QUESTION), max_tokens=2)
    assert done == "[DONE]"
    assert all(len(chunk["choices"]) == 1 and "usage" not in chunk for chunk in chunks)


def test_seeded_choices_differ_and_stream_alike(smol, ask):
    options = {"messages": STORY, "n": 3, "seed": 7, "temperature": 1.5, "max_tokens": 8}
    whole = ask(**options)
    assert [choice.index for choice in whole.choices] == [0, 1, 2]
    assert len(set(texts(whole))) == 3
    assert whole.usage.completion_tokens == 24
    assert whole.usage.prompt_tokens == ask(messages=STORY, max_tokens=1).usage.prompt_tokens
    streamed = [""] * 3
    for (choice,) in (chunk.choices for chunk in ask(**options, stream=True)):
        streamed[choice.index] += choice.delta.content or ""
    assert streamed == texts(whole)


def test_requests_at_once_get_the_replies_that_they_get_alone(ask):
    def count(start):
        return texts(ask(messages=user(f"Count up from {start}."), max_tokens=6))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(count, range(6))) == list(map(count, range(6)))


def test_a_repeated_prompt_is_cached_and_answered_alike(ask):
    messages = user("Zebras have stripes. " * 30 + QUESTION)
    cold, *warm = (ask(messages=messages, max_tokens=5) for _ in range(3))
    assert cold.usage.prompt_tokens_details.cached_tokens < 64
    for reply in warm:
        assert 128 <= reply.usage.prompt_tokens_details.cached_tokens < cold.usage.prompt_tokens
        assert texts(reply) == texts(cold)


def test_logprobs_spell_the_reply_and_stream_alike(ask):
    entries = ask(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert "".join(entry.token for entry in entries) == ANSWER
    assert b"".join(bytes(entry.bytes) for entry in entries) == ANSWER.encode()
    for entry in entries:
        tops = [top.logprob for top in entry.top_logprobs]
        assert len(tops) == 3 and tops == sorted(tops, reverse=True)
        assert tops[0] == entry.logprob and np.exp(tops).sum() <= 1 + 1e-5
    parts = (chunk.choices[0].logprobs for chunk in ask(logprobs=True, top_logprobs=3, stream=True))
    assert [entry for part in parts if part for entry in part.content] == entries


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.01, "top_p": 0.3}])
def test_logprobs_of_a_sharp_sampler_are_finite(smol, sampling):
    body = {"messages": user(QUESTION), "max_tokens": 3, "logprobs": True, "top_logprobs": 5}
    entries = smol.answer(CHAT, **body, **sampling)["choices"][0]["logprobs"]["content"]
    tops = np.array([[top["logprob"] for top in entry["top_logprobs"]] for entry in entries], float)
    assert tops.shape == (3, 5) and (tops > -100).all()


def test_no_part_of_a_stop_string_is_sent(ask):
    chunks = list(ask(stop=["nce i"], stream=True))
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == "The capital of Fra"
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert texts(ask(stop="nce i")) == ["The capital of Fra"]


def test_logit_bias_changes_the_reply(ask, reference_tokenizer):
    (token,) = reference_tokenizer.encode(" cat")
    assert texts(ask(logit_bias={str(token): 100}, max_tokens=2)) == [" cat cat"]


def test_the_client_parses_a_reply_into_its_own_class(smol):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]
        is_large: bool

    parse = smol.openai.chat.completions.parse
    reply = parse(model=MODEL, messages=user(QUESTION), response_format=Capital, temperature=0)
    assert isinstance(reply.choices[0].message.parsed, Capital)


def test_json_mode_gives_an_object(ask):
    messages = user('Repeat exactly: {"a": 1}')
    (text,) = texts(ask(messages=messages, response_format={"type": "json_object"}))
    assert isinstance(json.loads(text), dict)


def test_a_named_tool_is_called_and_its_result_is_read(ask):
    choice = {"type": "function", "function": {"name": "get_time"}}
    (reply,) = ask(tools=TOOLS, tool_choice=choice).choices
    (call,) = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.content) == ("tool_calls", None)
    assert call.function.name == "get_time" and json.loads(call.function.arguments) in CITIES
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is noon."}
    after = ask(messages=[*user(QUESTION), reply.message, result], tools=TOOLS, max_tokens=2)
    assert after.usage.completion_tokens == 2


def test_a_required_call_streams_into_the_clients_helper(smol):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    stream = smol.openai.chat.completions.stream
    with stream(model=MODEL, messages=user(QUESTION), tools=TOOLS, **options) as events:
        (choice,) = events.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and json.loads(call.function.arguments) in CITIES


@pytest.mark.parametrize("field", ["temperature", "top_p", "stop", "max_tokens", "tools"])
def test_null_is_absent(smol, field):
    body = {"messages": user(QUESTION), "seed": 1, "top_k": 1}
    with_null = smol.answer(CHAT, **body, **{field: None})
    assert with_null["choices"][0]["message"]["content"] == ANSWER


def test_a_whole_number_may_have_a_decimal_point(smol):
    reply = smol.answer(CHAT, messages=user(QUESTION), max_tokens=2.0, temperature=0.0)
    assert reply["usage"]["completion_tokens"] == 2
    assert smol.post(CHAT, messages=user(QUESTION), max_tokens=2.5).status_code == 400


def test_errors_reach_the_client_with_their_field(ask):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(messages=[{"role": "wizard", "content": "Hi"}])
    assert (refusal.value.type, refusal.value.param) == (
        "invalid_request_error",
        "messages[0].role",
    )
    with pytest.raises(openai.BadRequestError, match="temperature must be"):
        ask(temperature=-1, stream=True)
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(messages=user("word " * 2000))
    assert refusal.value.code == "context_length_exceeded"
