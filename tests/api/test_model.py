"""The Python interface from end to end, on a tiny checkpoint."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from api.edits import BOS, BOS_TEXT, add_bos_twice, edit_json, spoil_embedding
from engine.scripted import wait_until_idle
from support.checkpoints import VOCAB_SIZE, transformers_logits

import oploom
from oploom.errors import CheckpointError, GenerationError, PromptTooLongError, RequestError

TEXT = "Once upon a time there was"
MESSAGES = [
    {"role": "system", "content": "Count."},
    {"role": "user", "content": "Why is the sky blue?"},
]


def transformers_reply(folder, prompt, count):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count)[0, len(prompt) :]
    return [token for token in tokens.tolist() if token != model.config.eos_token_id]


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_generate_and_chat_say_what_transformers_says(folder, device):
    edit_json(folder / "generation_config.json", repetition_penalty=1.3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat_prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    with oploom.load(folder, quant="none", device=device) as model:
        replies = model.generate(TEXT, max_tokens=12), model.chat(MESSAGES, max_tokens=12)
    for reply, prompt in zip(replies, [tokenizer.encode(TEXT), chat_prompt], strict=True):
        expected = transformers_reply(folder, prompt, 12)
        assert reply.token_ids == expected
        assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert reply.usage.prompt_tokens == len(prompt)


def test_logits_across_several_steps_are_those_of_transformers(tiny_llama):
    tokens = np.random.default_rng(0).integers(VOCAB_SIZE, size=700)
    with oploom.load(tiny_llama, device="reference") as model:
        assert len(tokens) > model.runner.limits.outputs
        logits = model.logits(tokens)
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, transformers_logits(tiny_llama, tokens.tolist()), atol=1e-3)


def test_generation_follows_the_same_logits(model):
    prompt = model.tokenize(TEXT)
    reply = model.generate(prompt, max_tokens=20, ignore_eos=True, logprobs=1)
    rows = model.logits(prompt + reply.token_ids[:-1])[len(prompt) - 1 :]
    assert rows.argmax(-1).tolist() == reply.token_ids
    expected = torch.tensor(rows).log_softmax(-1).amax(-1)
    np.testing.assert_allclose([entry.logprob for entry in reply.logprobs], expected, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.1, "top_p": 0.9, "seed": 3}, {"stop": "e", "logprobs": 2}]
)
def test_a_streamed_reply_equals_the_whole_one(model, options):
    for call, request in [(model.generate, TEXT), (model.chat, MESSAGES)]:
        whole = call(request, max_tokens=40, **options)
        deltas = list(model.stream(request, max_tokens=40, **options))
        assert "".join(delta.text for delta in deltas) == whole.text
        assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
        assert (deltas[-1].finish_reason, deltas[-1].usage) == (whole.finish_reason, whole.usage)


def test_closing_a_stream_frees_its_pages(model, monkeypatch):
    step, permits = model.runner.step, threading.Semaphore(1)
    monkeypatch.setattr(model.runner, "step", lambda chunks: permits.acquire() and step(chunks))
    stream = model.stream(TEXT, ignore_eos=True)
    next(stream)
    assert model.stats().used_cache_tokens > 0
    stream.close()
    permits.release()
    wait_until_idle(model)


def test_threads_that_share_a_model_get_their_own_replies(model):
    def reply(seed):
        return model.generate([5 + seed] * (1 + 9 * seed), max_tokens=30, temperature=1, seed=seed)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reply, range(8))) == [reply(seed) for seed in range(8)]
    assert model.stats().used_cache_tokens == 0


def test_either_eos_id_ends_the_reply(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[2, 7])
    with oploom.load(folder, quant="none") as model:
        replies = [model.generate(TEXT, logit_bias={eos: 100}) for eos in (2, 7)]
    assert [(reply.text, reply.finish_reason) for reply in replies] == [("", "stop")] * 2


def test_a_checkpoint_that_samples_does_so_by_default(folder, model):
    edit_json(folder / "generation_config.json", do_sample=True, temperature=1.5, top_k=9)
    with oploom.load(folder, quant="none") as sampling:
        reply = sampling.generate(TEXT, max_tokens=20, seed=0)
    assert reply == model.generate(TEXT, max_tokens=20, seed=0, temperature=1.5, top_k=9)
    assert reply != model.generate(TEXT, max_tokens=20, seed=0)


def test_every_entry_point_gives_the_model_one_bos(folder, monkeypatch):
    add_bos_twice(folder)
    messages, fed = [{"role": "user", "content": TEXT}], []
    with oploom.load(folder, quant="none") as model:
        stream, ids = model.engine.stream, [BOS, *model.tokenize(TEXT)]
        monkeypatch.setattr(
            model.engine,
            "stream",
            lambda prompt, *rest: fed.append(prompt) or stream(prompt, *rest),
        )
        for prompt in (TEXT, BOS_TEXT + TEXT, ids):
            model.generate(prompt, max_tokens=1)
            list(model.stream(prompt, max_tokens=1))
        model.chat(messages, max_tokens=1)
        list(model.stream(messages, max_tokens=1))
        with pytest.raises(RequestError, match="empty"):
            model.generate("")
    assert ids.count(BOS) == 1
    assert fed == [*[ids] * 8, []]


def test_template_variables_reach_the_template(folder):
    (folder / "chat_template.jinja").write_text("{{ opening }}")
    with oploom.load(folder, quant="none") as model:
        reply = model.chat(MESSAGES, max_tokens=5, chat_template_kwargs={"opening": TEXT})
        assert reply == model.generate(TEXT, max_tokens=5)


@pytest.mark.parametrize("quant", ["none", "int8"])
def test_nan_logits_are_an_error_and_the_model_carries_on(folder, quant):
    spoil_embedding(folder, 0)
    with oploom.load(folder, quant=quant) as model:
        before = model.generate([5, 6], max_tokens=3, logit_bias={0: -100})
        with pytest.raises(GenerationError, match="NaN"):
            model.generate([5, 6, 7, 8, 9, 0], max_tokens=3)
        # This reply gets the page that the failed one left full of NaN.
        assert model.generate([5, 6], max_tokens=3, logit_bias={0: -100}) == before


def test_tokenize_and_detokenize_round_trip(model):
    text = "Hello é猫🦙 <|im_end|>\n"
    assert model.detokenize(model.tokenize(text)) == text
    assert (model.tokenize(""), model.detokenize([])) == ([], "")


def test_a_prompt_may_fill_the_context_but_not_pass_it(tiny_llama):
    with oploom.load(tiny_llama, quant="none", context=33) as model:
        assert model.generate([5] * 33, ignore_eos=True).finish_reason == "length"
        assert model.generate([5] * 3, ignore_eos=True).usage.completion_tokens == 30
        for call in (model.generate, model.stream, model.logits):
            with pytest.raises(PromptTooLongError, match=r"34 tokens.*holds 33"):
                call([5] * 34)
        with pytest.raises(PromptTooLongError, match="holds 33"):
            model.stream(MESSAGES * 3)


def test_a_huge_text_is_refused_by_its_characters(model):
    text = "word " * 2_000_000
    parts = [{"type": "text", "text": text}]
    for request in (text, *([{"role": "user", "content": content}] for content in (text, parts))):
        with pytest.raises(PromptTooLongError, match="10000000 characters"):
            model.stream(request)


@pytest.mark.parametrize(
    ("method", "argument", "options", "message"),
    [
        ("generate", "", {}, "empty"),
        ("stream", [], {}, "empty"),
        ("logits", [], {}, "empty"),
        ("chat", [], {}, "non-empty list"),
        ("chat", TEXT, {}, "non-empty list"),
        ("generate", None, {}, "a string or a list of token ids"),
        ("generate", MESSAGES, {}, "Use chat"),
        ("generate", "\ud800", {}, "not valid Unicode"),
        ("generate", [VOCAB_SIZE], {}, "out of range"),
        ("logits", [-1], {}, "out of range"),
        ("logits", TEXT, {}, "list of token ids"),
        ("detokenize", [VOCAB_SIZE], {}, "out of range"),
        ("tokenize", b"bytes", {}, "takes a string"),
        ("stream", TEXT, {"temperature": -1}, "temperature must be"),
        ("generate", TEXT, {"chat_template_kwargs": {"a": 1}}, "needs messages"),
    ],
)
def test_bad_input_names_its_cause(model, method, argument, options, message):
    with pytest.raises(RequestError, match=message):
        getattr(model, method)(argument, **options)


def test_a_closed_model_says_so(tiny_llama):
    with oploom.load(tiny_llama, quant="none") as model:
        stream = model.stream(TEXT, ignore_eos=True)
    for call in (lambda: next(stream), lambda: model.generate(TEXT), lambda: model.logits([5])):
        with pytest.raises(RequestError, match="closed"):
            call()


@pytest.mark.parametrize(
    ("name", "value"),
    [("quant", "int3"), ("device", "abacus"), ("threads", 0), ("context", 0), ("threads", "2")],
)
def test_a_bad_argument_of_load_is_named(tiny_llama, name, value):
    with pytest.raises(oploom.OploomError, match=f"(?i){name}"):
        oploom.load(tiny_llama, **{name: value})


def test_a_cut_off_checkpoint_does_not_load(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"model\.safetensors is incomplete"):
        oploom.load(folder)
