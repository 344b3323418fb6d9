"""Ragged batches, memory limits and the cache of packed weights."""

import numpy as np
import pytest
from support.checkpoints import VOCAB_SIZE, save_tiny_llama

import oploom
from oploom.engine import budget
from oploom.engine.runner import Runner
from oploom.engine.scheduler import Chunk
from oploom.errors import OploomError, OutOfMemoryError
from oploom.formats import open_checkpoint
from oploom.host import disk_cache


@pytest.mark.parametrize("quant", ["int8", "none"])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_logits_have_the_same_bits_in_any_batch(tiny_llama, quant, threads):
    random = np.random.default_rng(threads)
    prompts = [random.integers(VOCAB_SIZE, size=n).tolist() for n in (700, 1, 7, 33, 300)]
    with oploom.load(tiny_llama, quant=quant, threads=2) as model:
        alone = [model.logits(prompt) for prompt in prompts]

    runner = Runner(open_checkpoint(tiny_llama), quant=quant, threads=threads)
    done, tables = [0] * len(prompts), random.permutation(80).reshape(len(prompts), -1).tolist()
    while active := [i for i, prompt in enumerate(prompts) if done[i] < len(prompt)]:
        chunks, expected = [], []
        for i in random.permutation(active):
            tokens = prompts[i][done[i] : done[i] + random.choice([1, 1, 2, 7, 33, 90])]
            outputs, end = int(random.integers(min(len(tokens), 20) + 1)), done[i] + len(tokens)
            chunks.append(Chunk(tokens, done[i], tables[i], outputs))
            expected.append(alone[i][end - outputs : end])
            done[i] = end
        np.testing.assert_array_equal(runner.step(chunks), np.concatenate(expected))


@pytest.mark.parametrize("token", [-1, VOCAB_SIZE])
def test_a_token_out_of_range_never_reaches_a_kernel(tiny_llama, token):
    with pytest.raises(OploomError, match=f"'tokens'.*{token}.*{VOCAB_SIZE}"):
        Runner(open_checkpoint(tiny_llama)).step([Chunk([token], 0, [0], 1)])


def test_memory_lowers_the_context_or_refuses_the_model(tiny_llama, monkeypatch, caplog):
    with oploom.load(tiny_llama) as model:
        needed = budget.OVERHEAD_BYTES + model.runner.weight_bytes
        expected = model.logits([1, 2, 3])
    monkeypatch.setattr(budget, "available_memory", lambda: needed + 60_000)
    with oploom.load(tiny_llama) as model:
        assert model.context == 192 and "from 1024 to 192" in caplog.text
        np.testing.assert_array_equal(model.logits([1, 2, 3]), expected)
    with pytest.raises(OutOfMemoryError, match="only 192 tokens"):
        oploom.load(tiny_llama, context=500)
    monkeypatch.setattr(budget, "available_memory", lambda: needed)
    with pytest.raises(OutOfMemoryError, match="GB is available"):
        oploom.load(tiny_llama)


@pytest.mark.parametrize(
    "option",
    [{"context": 0}, {"context": 1025}, {"context": "9"}, {"quant": "int3"}, {"device": "tpu"}],
)
def test_bad_options_are_named(tiny_llama, option):
    [(name, value)] = option.items()
    with pytest.raises(OploomError, match=f"{name}.*{value}"):
        oploom.load(tiny_llama, **option)


def test_packed_weights_are_reused_until_damaged_or_outdated(tmp_path, monkeypatch):
    monkeypatch.setenv("OPLOOM_CACHE", str(tmp_path / "cache"))
    folder = save_tiny_llama(tmp_path / "model")

    def logits():
        with oploom.load(folder) as model:
            return model.logits([1, 2, 3])

    def packed():
        return [entry.path for entry in disk_cache.entries() if entry.kind == "weights"]

    first, [path] = logits(), packed()
    inode = path.stat().st_ino
    np.testing.assert_array_equal(logits(), first)
    assert packed() == [path] and path.stat().st_ino == inode

    damaged = bytes(1000) + path.read_bytes()[1000:]
    path.unlink()
    path.write_bytes(damaged)
    np.testing.assert_array_equal(logits(), first)

    save_tiny_llama(folder, seed=1)
    assert not np.allclose(logits(), first, atol=0.1)


def test_cache_tokens_sizes_the_cache_and_bounds_the_context(tiny_llama, caplog):
    with oploom.load(tiny_llama, cache_tokens=128) as model:
        assert (model.context, model.stats().cache_tokens) == (128, 128)
        assert "to fit in cache_tokens" in caplog.text
    with pytest.raises(OploomError, match=r"cache_tokens.*context of 200"):
        oploom.load(tiny_llama, cache_tokens=128, context=200)
    with pytest.raises(OutOfMemoryError, match="Lower cache_tokens"):
        oploom.load(tiny_llama, cache_tokens=10**12)


def test_the_default_cache_leaves_half_of_the_memory_and_keeps_less_when_idle(monkeypatch):
    monkeypatch.setattr(budget, "available_memory", lambda: budget.OVERHEAD_BYTES + 1000 * 10**6)
    planned = budget.plan_memory(
        [budget.Demand(weight_bytes=200 * 10**6, page_bytes=10**6)],
        budget.Wishes(None, None, 4096),
        is_roomy=True,
    )
    assert planned == budget.Budget(context=4096, pages=400, kept_pages=200)
