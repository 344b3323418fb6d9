"""Every value of a rich, valid request is replaced in turn by every odd one."""

import copy
from collections import Counter

import pytest
from server.samples import CHAT, CITY, COMPLETIONS, MESSAGES, RESPONSES, user
from support.serving import serving

pytestmark = pytest.mark.slow

ODD_VALUES = [None, True, 0, -1, 2**64, 1e-320, 1e308, "", "\0🦩<|im_end|>", [], [[]], {}, {"": {}}]

SAMPLING = {
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "logit_bias": {"7": 1},
    "seed": 1,
    "stop": ["x"],
    "stream": True,
}
TEXT = [{"type": "text", "text": "Hi"}]
FUNCTION = {"name": "f", "description": "A tool.", "parameters": CITY, "strict": True}
CALL = {"name": "f", "arguments": '{"city": "Rome"}'}

BODIES = {
    CHAT: {
        "messages": [
            {"role": "system", "content": TEXT, "name": "a"},
            {"role": "assistant", "reasoning": "Hm", "tool_calls": [{"id": "1", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": "Sunny"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"add_generation_prompt": True, "bos_token": "a"},
        "logprobs": True,
        "top_logprobs": 2,
        "n": 2,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "max_tokens": 3,
    },
    COMPLETIONS: SAMPLING
    | {"prompt": [[5, 6], "a"], "echo": True, "logprobs": 1, "regex": "a{1,5}", "max_tokens": 3},
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            *user([{"type": "input_text", "text": "Hi"}]),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": "Sunny"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "f"}],
        },
        "text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}},
        "reasoning": {"effort": "low"},
        "metadata": {"a": "b"},
        "top_logprobs": 1,
        "stream": True,
        "max_output_tokens": 3,
    },
    MESSAGES: {
        "system": TEXT,
        "messages": [
            *user("Hi"),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {"city": "Rome"}},
                ],
            },
            *user([{"type": "tool_result", "tool_use_id": "1", "content": TEXT}]),
            {"role": "assistant", "content": "So"},
        ],
        "tools": [{"name": "f", "input_schema": CITY, "input_examples": [{"city": "Rome"}]}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "stop_sequences": ["x"],
        "max_tokens": 3,
    },
}


def mutants(value):
    yield from ODD_VALUES
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for mutant in mutants(value[key]):
                changed = copy.copy(value)
                changed[key] = mutant
                yield changed


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serving(tiny_llama, "--threads", 1) as started:
        yield started


@pytest.mark.parametrize("path", BODIES)
def test_an_odd_value_is_answered_or_refused(server, path):
    server.http.post(path, json=BODIES[path]).raise_for_status()
    statuses = Counter()
    for body in mutants(BODIES[path]):
        response = server.http.post(path, json=body)
        assert response.status_code in (200, 400), (body, response.text)
        assert "server_error" not in response.text, (body, response.text)
        statuses[response.status_code] += 1
    assert min(statuses[200], statuses[400]) > 50
