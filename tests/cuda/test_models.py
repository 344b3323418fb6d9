"""A small Llama on the device, through the engine."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support.checkpoints import VOCAB_SIZE, save_tiny_llama, transformers_logits

import oploom
from oploom import Dim, ops
from oploom.devices import find_device
from oploom.devices.cuda import is_usable, make_device, self_check
from oploom.devices.cuda.device import CudaDevice
from oploom.devices.cuda.segment import bucket
from oploom.engine.scheduler import Chunk
from oploom.errors import DeviceError, OutOfMemoryError, TensorError

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=70).tolist()
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def model(cuda, folder):
    with oploom.load(folder, device=cuda, cache_tokens=512, context=128) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def reference(folder):
    with oploom.load(folder, device="reference", context=128) as loaded:
        yield loaded


def test_logits_match_transformers(model, folder):
    assert model.runner.quant == "none"
    np.testing.assert_allclose(model.logits(TOKENS), transformers_logits(folder, TOKENS), atol=0.02)


def test_a_step_is_one_stretch_on_the_card_and_its_logits_stay_there(model):
    inputs = model.runner.inputs([Chunk([1], 0, [0], 1)])
    lowered = model.runner.plan.prepare(*inputs).lowered
    places = [lowered.devices[node].type for node in lowered.program.nodes]
    assert places == sorted(places) and places.count("cpu") == len(inputs)
    assert lowered.program.outputs[0].storage.home.type == "cuda"


def test_batching_the_prefix_cache_and_sampling_match_the_reference(model, reference):
    prompts = [TOKENS[:9], [*TOKENS[:66], 5], [7]]
    options = {"max_tokens": 3, "temperature": 0.8, "top_p": 0.9, "seed": 1, "logprobs": 2}
    model.generate(TOKENS, max_tokens=1)
    ours, theirs = (each.generate_many(prompts, **options) for each in (model, reference))
    assert ours[1].usage.cached_tokens >= 64
    for got, expected in zip(ours, theirs, strict=True):
        assert got.token_ids == expected.token_ids
        logprobs = ([entry.logprob for entry in each.logprobs] for each in (got, expected))
        np.testing.assert_allclose(*logprobs, atol=0.02)


def test_speculation_keeps_the_reply(model, reference):
    options = GREEDY | {"max_tokens": 8, "logit_bias": {9: 100}}
    before = model.stats().accepted_tokens
    reply = model.generate([9] * 20, **options)
    assert reply.token_ids == reference.generate([9] * 20, **options).token_ids
    assert model.stats().accepted_tokens > before


@pytest.mark.parametrize("shares", [{"cuda": 1, "cpu": 1}, {"cpu": 1, "cuda": 1}], ids=str)
def test_a_map_shares_the_layers_with_the_cpu(folder, reference, shares):
    with oploom.load(folder, device=shares, quant="none", cache_tokens=128) as model:
        assert {str(cache.device and cache.device.type) for cache in model.runner._caches} == {
            "cuda",
            "None",
        }
        replies = (each.generate(TOKENS[:5], max_tokens=3, **GREEDY) for each in (model, reference))
        assert next(replies).token_ids == next(replies).token_ids


@pytest.mark.slow
def test_int4_follows_the_cpu(cuda, folder):
    exact = transformers_logits(folder, TOKENS[:8])

    def error(device):
        with oploom.load(folder, device=device, quant="int4", cache_tokens=128) as model:
            return np.abs(model.logits(TOKENS[:8]) - exact).mean()

    assert error(cuda) < 1.2 * error("cpu")


def test_the_cache_follows_the_cards_free_memory(folder, monkeypatch):
    def load(free):
        monkeypatch.setattr(CudaDevice, "free_bytes", lambda self: free)
        return oploom.load(folder, device="cuda")

    with load(204_000_000) as small, load(206_000_000) as large:
        assert small.stats().cache_tokens < large.stats().cache_tokens
    with pytest.raises(OutOfMemoryError, match=r"cuda:0's memory.*int4"):
        load(10**8)


def test_a_bad_index_is_refused_before_the_card_sees_it(cuda):
    with pytest.raises(TensorError, match="holds 4"):
        oploom.run(ops.Embedding(), np.ones((4, 8), np.float32), np.array([4]), device=cuda)


def test_what_the_card_declines_runs_on_the_cpu(cuda):
    plan = oploom.compile(ops.PagedAttention(), cuda)
    cache = find_device("cpu").allocate(find_device("cpu").cache_type(1, 1, 16))
    zero = np.zeros(1, np.int32)
    lowered = plan.prepare(cache, np.ones((1, 1, 16), np.float32), zero, zero, zero[None]).lowered
    assert {device.type for device in lowered.fused.values()} == {"cpu"}


def test_replays_follow_their_inputs_at_every_length(cuda):
    plan = oploom.compile(ops.Mul(2), cuda, dims={"x": Dim("rows", 11)})
    for turn, length in enumerate([5, 6, 5, 0, 11, 9, 10, 1, 1, 1]):
        x = np.arange(3 * length, dtype=np.float32).reshape(length, 3) + turn
        np.testing.assert_array_equal(plan(x), 2 * x)
        np.testing.assert_array_equal(plan(oploom.Tensor.copy(x).to(cuda)).to("cpu"), 2 * x)


def test_buckets_waste_at_most_a_third():
    assert all(length <= bucket(length) <= 1.5 * length for length in range(600))
    assert len(set(map(bucket, range(513)))) < 20


def test_a_card_that_computes_wrongly_is_refused(monkeypatch):
    device = CudaDevice()
    monkeypatch.setattr(device.gpu, "launch", lambda *arguments, **options: None)
    for _ in range(2):
        with pytest.raises(DeviceError, match="gives wrong results"):
            oploom.run(ops.Silu(), np.ones(3, np.float32), device=device)
    monkeypatch.setattr(self_check, "_largest_error", lambda device: 1 / 0)
    with pytest.raises(DeviceError, match=r"cannot run a kernel.*ZeroDivisionError"):
        oploom.run(ops.Silu(), np.ones(3, np.float32), device=device)


def test_the_modes_of_pytorch_do_not_matter(cuda):
    x = np.ones(3, np.float32)
    with torch.inference_mode():
        plan = oploom.compile(ops.Mul(2), cuda)
        plan(x)
    with torch.device("meta"):
        np.testing.assert_array_equal(plan(x), 2 * x)


def test_libraries_that_are_too_old_leave_auto_on_the_cpu(monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda name: None)
    monkeypatch.setattr(
        "importlib.metadata.version", {"torch": "2.9.1+cu128", "triton": "3.6.0"}.get
    )
    assert not is_usable.__wrapped__()
    with pytest.raises(DeviceError, match=r"PyTorch 2\.11.*oploom\[cuda\]"):
        make_device()


def test_the_cpu_imports_neither_library(folder):
    program = (
        "import sys, oploom\n"
        f"oploom.load({str(folder)!r}, device='cpu').generate([1], max_tokens=1)\n"
        "assert not {'torch', 'triton'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
