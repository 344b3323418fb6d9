"""However requests are served together, each gets the bits that it would get alone."""

import asyncio
import os
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest
from engine.scripted import wait_until_idle
from support.checkpoints import VOCAB_SIZE, save_tiny_llama, transformers_logits

import oploom
from oploom.engine.speculation.speculator import Speculator

GREEDY = {"temperature": 0}
SEEDED = {"temperature": 0.6, "top_p": 0.9, "top_k": 50, "frequency_penalty": 0.1, "seed": 4}
COMMON = {"max_tokens": 90, "ignore_eos": True, "logprobs": 2}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def prompts():
    random = Random(0)
    start = random.choices(range(3, VOCAB_SIZE), k=600)
    cuts = [(0, 1), (0, 40), (63, 2), (64, 0), (100, 30), (600, 5), (129, 1), (64, 0)]
    return [start[:shared] + random.choices(range(3, 9), k=own) for shared, own in cuts]


@pytest.fixture(scope="module", params=[GREEDY, SEEDED], ids=["greedy", "seeded"])
def options(request):
    return COMMON | request.param


@pytest.fixture(scope="module")
def alone(tiny_llama, prompts, options):
    replies = []
    for prompt in prompts:
        with oploom.load(tiny_llama, threads=1) as model:
            replies.append(model.generate(prompt, speculate=False, **options).logprobs)
    return replies


@pytest.fixture
def eager(monkeypatch):
    """Every guess is tried, whatever the clock says."""

    def choose(self, offers, replies, spent):
        return {reply: tokens[:4] for reply, (tokens, _) in offers.items()}, 0.0

    monkeypatch.setattr(Speculator, "_choose", choose)
    monkeypatch.setattr(Speculator, "_repays", lambda *arguments: True)


def test_batched_chunked_and_cached(tiny_llama, prompts, options, alone):
    with oploom.load(tiny_llama, threads=2) as model:
        for _ in range(2):
            replies = model.generate_many(prompts, speculate=False, **options)
            assert [reply.logprobs for reply in replies] == alone
        assert [reply.usage.cached_tokens + 1 for reply in replies] == list(map(len, prompts))
        assert model.stats().steps < 3 * 2 * 90


def test_preempted(tiny_llama, prompts, options, alone):
    with oploom.load(tiny_llama, cache_tokens=320) as model:
        short = [i for i, prompt in enumerate(prompts) if len(prompt) < 200]
        long = options | {"max_tokens": 180}
        replies = model.generate_many([prompts[i] for i in short], speculate=False, **long)
        assert [reply.logprobs[:90] for reply in replies] == [alone[i] for i in short]
        assert model.stats().preemptions > 0


@pytest.mark.parametrize("has_draft", [False, True])
def test_speculated(tiny_llama, prompts, options, alone, eager, has_draft):
    with oploom.load(tiny_llama, draft=tiny_llama if has_draft else None) as model:
        assert model.generate(prompts[5], **options).logprobs == alone[5]
        assert [reply.logprobs for reply in model.generate_many(prompts, **options)] == alone
        stats = model.stats()
        assert stats.drafted_tokens > 0
        assert not has_draft or stats.accepted_tokens > stats.completion_tokens / 2


def test_arrivals_and_cancellations_under_a_tiny_cache(tiny_llama, prompts, options, alone, eager):
    def visit(seed):
        random = Random(seed)
        index, patience = random.randrange(len(prompts)), random.choice([0, 1, 20, 90, 90])
        stream = model.stream(prompts[index], **options)
        stream.start()
        got = [next(stream).logprobs[0] for _ in range(patience)]
        stream.close()
        return got == alone[index][:patience]

    with oploom.load(tiny_llama, draft=tiny_llama, cache_tokens=704) as model:
        with ThreadPoolExecutor(8) as threads:
            assert all(threads.map(visit, range(50)))
        wait_until_idle(model)


def test_a_prefix_is_copied_on_any_device(tiny_llama, prompts):
    with oploom.load(tiny_llama, quant="none", device={"cpu": 1, "reference": 1}) as model:
        first, again = (model.generate(prompts[4], max_tokens=5, logprobs=0) for _ in range(2))
    assert again.usage.cached_tokens == 129
    np.testing.assert_allclose(*([e.logprob for e in r.logprobs] for r in (first, again)), 1e-3)


def test_prompt_logprobs_are_those_of_transformers(model, tiny_llama, prompts):
    import torch

    prompt = prompts[5][:300]
    truth = torch.from_numpy(transformers_logits(tiny_llama, prompt[:-1])).log_softmax(-1)
    entries = model.generate(prompt, max_tokens=1, prompt_logprobs=3).prompt_logprobs
    expected = truth[range(len(entries)), prompt[1:]]
    np.testing.assert_allclose([entry.logprob for entry in entries], expected, atol=5e-3)
    np.testing.assert_allclose([[*e.top.values()] for e in entries], truth.topk(3)[0], atol=5e-3)


def test_asyncio_tasks_and_threads_share_a_model(model):
    expected = model.chat(HELLO, **COMMON).token_ids

    async def streamed():
        return [t async for delta in model.astream(HELLO, **COMMON) for t in delta.token_ids]

    async def in_bulk():
        stream, tokens = model.astream(HELLO, **COMMON), []
        while deltas := await stream.aread():
            tokens += [token for delta in deltas for token in delta.token_ids]
        return tokens

    async def main():
        whole = await asyncio.gather(
            model.achat(HELLO, **COMMON),
            model.agenerate(model.encode(HELLO), **COMMON),
            asyncio.to_thread(model.chat, HELLO, **COMMON),
        )
        return [reply.token_ids for reply in whole] + await asyncio.gather(streamed(), in_bulk())

    assert asyncio.run(main()) == [expected] * 5


@pytest.mark.parametrize("streams", [False, True])
def test_a_cancelled_task_cancels_its_request(tiny_llama, streams):
    async def ask(token):
        if streams:
            return [delta async for delta in model.astream([token], ignore_eos=True)]
        return await model.agenerate([token], ignore_eos=True)

    async def main():
        tasks = [asyncio.create_task(ask(token)) for token in range(3, 30)]
        while not model.stats().running:
            await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        # The tasks, and so their tracebacks, are still alive.
        wait_until_idle(model)

    with oploom.load(tiny_llama, device="reference") as model:
        asyncio.run(main())
        assert model.stats().completion_tokens < model.context


def test_generate_many_names_a_bad_prompt_or_returns_its_error(model):
    steps = model.stats().steps
    with pytest.raises(oploom.PromptTooLongError, match=r"prompts\[1\]"):
        model.generate_many(["Hello", [5] * 2000])
    with pytest.raises(oploom.RequestError, match="takes a list"):
        model.generate_many("Hello")
    assert model.stats().steps == steps and model.generate_many([]) == []
    text, error, chat = model.generate_many(["Hi", [], HELLO], return_exceptions=True, max_tokens=3)
    assert isinstance(error, oploom.RequestError)
    assert text.token_ids == model.generate("Hi", max_tokens=3).token_ids
    assert chat.token_ids == model.chat(HELLO, max_tokens=3).token_ids


def test_a_draft_model_needs_the_same_vocabulary_but_not_the_same_padding(folder, tmp_path, eager):
    padded = save_tiny_llama(tmp_path / "padded", vocab_size=VOCAB_SIZE + 200)
    for target, draft in (folder, padded), (padded, folder):
        with oploom.load(target, draft=draft) as model:
            replies = [model.generate("Hi", speculate=each, **COMMON) for each in (True, False)]
            assert replies[0].logprobs == replies[1].logprobs
    path = padded / "tokenizer.json"
    path.write_text(path.read_text().replace('"!"', '"_swap_"').replace('"#"', '"!"'))
    with pytest.raises(oploom.UnsupportedModelError, match="another vocabulary"):
        oploom.load(folder, draft=padded)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork.")
def test_a_child_forked_in_the_middle_of_a_reply_can_use_the_model(model):
    expected = model.chat(HELLO, **COMMON).token_ids
    streams = [model.stream([i], ignore_eos=True) for i in range(3, 9)]
    for stream in streams:
        next(stream)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        signal.alarm(30)
        os._exit(model.chat(HELLO, **COMMON).token_ids != expected)
    assert os.waitpid(child, 0)[1] == 0
    assert streams[-1].result().finish_reason == "length"


def test_a_program_may_end_in_the_middle_of_a_reply(tiny_llama):
    program = (
        "import oploom, sys; s = oploom.load(sys.argv[1]).stream([5], ignore_eos=True); next(s)"
    )
    done = subprocess.run([sys.executable, "-c", program, tiny_llama], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
