"""OpenAI's own client asks a real process for text completions, and for its model."""

from functools import partial

import numpy as np
import openai
import pytest
from server.samples import COMPLETIONS, MODEL
from support.checkpoints import transformers_logits

PROMPT = "The capital of France is"

# The client marks the whole endpoint as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def complete(smol):
    # The client's types allow no null finish_reason in a chunk, nor a null first logprob with
    # echo, though the protocol sends both.
    client = smol.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
    return partial(client.completions.create, model=MODEL, prompt=PROMPT, temperature=0)


def test_a_prompt_may_be_text_or_tokens_or_a_list_of_either(complete, reference_tokenizer):
    prompts = [PROMPT, "One, two, three,"]
    ids = list(map(reference_tokenizer.encode, prompts))
    alone = [complete(prompt=prompt, max_tokens=3).choices[0].text for prompt in prompts]
    assert alone[0].startswith(" Paris") and alone[1].startswith(" four")
    assert complete(prompt=ids[0], max_tokens=3).choices[0].text == alone[0]
    for both in (prompts, ids):
        reply = complete(prompt=both, max_tokens=3, n=2)
        assert [(c.index, c.text) for c in reply.choices] == [(i, alone[i // 2]) for i in range(4)]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            sum(map(len, ids)),
            12,
        )


def test_sixteen_tokens_are_the_default(complete):
    assert complete(prompt="Once upon a time").usage.completion_tokens == 16


def test_prompt_logprobs_are_those_of_transformers(complete, reference_tokenizer):
    ids = reference_tokenizer.encode(PROMPT + " Paris, and that of Italy is")
    logits = transformers_logits(MODEL, ids).astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    for _ in range(2):  # The second time, the prompt is in the cache.
        scores = complete(prompt=ids, echo=True, logprobs=2, max_tokens=1).choices[0].logprobs
        assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
        following = [*ids[1:], expected[-1].argmax()]
        wanted = expected[np.arange(len(ids)), following]
        np.testing.assert_allclose(scores.token_logprobs[1:], wanted, atol=5e-3)
        best = [max(top, key=top.get) for top in scores.top_logprobs[1:]]
        assert best == [reference_tokenizer.decode([row.argmax()]) for row in expected]


def test_echo_with_no_new_tokens_only_scores(complete):
    reply = complete(echo=True, logprobs=0, max_tokens=0)
    (choice,) = reply.choices
    assert (choice.text, "".join(choice.logprobs.tokens)) == (PROMPT, PROMPT)
    assert reply.usage.completion_tokens == 0


def test_offsets_count_characters_and_a_stream_has_the_same_columns(complete):
    options = {"prompt": "Un café 🦩 in Paris is", "echo": True, "logprobs": 1, "max_tokens": 4}
    (whole,) = complete(**options).choices
    assert any(token.startswith("bytes:") for token in whole.logprobs.tokens)
    for token, offset in zip(whole.logprobs.tokens, whole.logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or whole.text.startswith(token, offset)
    pieces = [chunk.choices[0] for chunk in complete(**options, stream=True)]
    assert "".join(piece.text for piece in pieces) == whole.text
    assert pieces[-1].finish_reason == whole.finish_reason == "length"
    for name, column in whole.logprobs:
        assert [cell for piece in pieces for cell in getattr(piece.logprobs, name)] == column


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_one_token_over_the_context_is_refused_before_any_stream(smol, stream):
    response = smol.post(COMPLETIONS, prompt=[42] * 1025, stream=stream)
    assert (response.status_code, response.headers["content-type"]) == (400, "application/json")
    message = response.json()["error"]["message"]
    assert "1025 tokens" in message and "1024 tokens" in message


@pytest.mark.parametrize("prompt", ["", [], [[]], [-1], [10**9], [1, "a"], [True], [1.5]])
def test_a_bad_prompt_is_refused(complete, prompt):
    with pytest.raises(openai.BadRequestError, match=r"prompt|Token id"):
        complete(prompt=prompt)


def test_both_clients_find_the_model(smol):
    for client in (smol.openai, smol.anthropic):
        assert [model.id for model in client.models.list()] == [MODEL]
        assert client.models.retrieve(MODEL).id == MODEL
