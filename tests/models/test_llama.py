"""Llama against transformers, and what the loader refuses."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.checkpoints import VOCAB_SIZE, save_tiny_llama, transformers_logits
from support.targets import every_target

import oploom
from oploom.devices.cpu import CpuDevice
from oploom.errors import CheckpointError, UnsupportedModelError

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=700).tolist()
ORIGINAL = {"original_max_position_embeddings": 128}
ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"factor": 8.0, **ORIGINAL},
    "yarn tuned": {"factor": 8.0, "beta_fast": 8, "beta_slow": 2, "truncate": False, **ORIGINAL},
    "yarn mscale": {"factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.5, **ORIGINAL},
    "yarn factor": {"factor": 8.0, "attention_factor": 0.8, **ORIGINAL},
}


def edited(source, folder, **fields):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def logits(folder, tokens=TOKENS, **options):
    with oploom.load(folder, **options) as model:
        return model.logits(tokens)


def mean_error(got, expected):
    return np.abs(got - expected).mean()


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"dtype": "bfloat16", "tie_word_embeddings": True, "max_shard_size": "100KB"},
        {"dtype": "float16", "attention_bias": True, "mlp_bias": True, "head_dim": 40},
        {"num_key_value_heads": 6, "rms_norm_eps": 0.01, "num_hidden_layers": 1},
    ],
    ids=["plain", "bf16 tied sharded", "f16 biased", "no groups"],
)
def test_logits_match_transformers(tmp_path, variant):
    folder = save_tiny_llama(tmp_path, **variant)
    expected = transformers_logits(folder, TOKENS)
    np.testing.assert_allclose(logits(folder, device="reference"), expected, atol=1e-4)
    int8_error = mean_error(logits(folder), expected)
    assert int8_error < 0.03
    assert mean_error(logits(folder, quant="none"), expected) < int8_error / 3


@every_target
def test_every_target_matches_transformers(tiny_llama, target):
    expected, device = transformers_logits(tiny_llama, TOKENS), CpuDevice(2, target)
    np.testing.assert_allclose(logits(tiny_llama, device=device, quant="none"), expected, atol=5e-3)
    assert mean_error(logits(tiny_llama, device=device), expected) < 0.03


@pytest.mark.parametrize("name", ROPES)
def test_rope_scaling_in_either_spelling(tiny_llama, tmp_path, name):
    kind, fields = name.split()[0], ROPES[name]
    parameters = {"rope_type": kind, "rope_theta": 500.0, **fields}
    new = edited(tiny_llama, tmp_path / "new", rope_parameters=parameters)
    older = {"rope_parameters": None, "rope_theta": 500, "rope_scaling": {"type": kind, **fields}}
    old = edited(tiny_llama, tmp_path / "old", **older)
    got = logits(new, quant="none")
    np.testing.assert_allclose(got, transformers_logits(new, TOKENS), atol=5e-3)
    np.testing.assert_array_equal(logits(old, quant="none"), got)
    assert mean_error(got, logits(tiny_llama, quant="none")) > 0.05


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"model_type": "mamba"}, UnsupportedModelError, "mamba"),
        ({"model_type": None}, CheckpointError, "model_type"),
        ({"model_type": ["llama"]}, UnsupportedModelError, "model_type"),
        ({"architectures": ["LlamaModel"]}, UnsupportedModelError, "LlamaModel"),
        ({"hidden_act": "gelu"}, UnsupportedModelError, "hidden_act"),
        ({"sliding_window": 16}, UnsupportedModelError, "sliding_window"),
        ({"rope_interleaved": True}, UnsupportedModelError, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, UnsupportedModelError, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, UnsupportedModelError, "quantized"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, UnsupportedModelError, "dynamic"),
        ({"rope_parameters": {"factor": 2.0}}, UnsupportedModelError, "factor"),
        ({"rope_parameters": {"rope_type": "linear"}}, CheckpointError, "lacks factor"),
        ({"rope_scaling": "yarn"}, CheckpointError, "rope_scaling"),
        (
            {"rope_parameters": {"rope_theta": 9}, "rope_scaling": {"type": "default"}},
            CheckpointError,
            "contradicts",
        ),
        ({"is_causal": False}, UnsupportedModelError, "is_causal"),
        ({"hidden_size": "96"}, CheckpointError, "hidden_size"),
        ({"vocab_size": None}, CheckpointError, "lacks vocab_size"),
        ({"num_key_value_heads": 4}, CheckpointError, "num_key_value_heads"),
        ({"intermediate_size": 64}, CheckpointError, r"mlp.*\[96, 168\].*\[96, 64\]"),
        ({"num_hidden_layers": 1}, CheckpointError, "hold model.layers.1"),
        ({"num_hidden_layers": 10**7}, CheckpointError, "lack model.layers.2"),
        ({"attention_bias": True}, CheckpointError, "lack .*q_proj.bias"),
    ],
)
def test_a_config_is_implemented_whole_or_refused(tiny_llama, tmp_path, fields, error, message):
    with pytest.raises(error, match=message):
        oploom.load(edited(tiny_llama, tmp_path, **fields))


def test_integer_weights_are_refused(tiny_llama, tmp_path):
    path = edited(tiny_llama, tmp_path) / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"].astype(np.int8)}, path)
    with pytest.raises(UnsupportedModelError, match=r"lm_head\.weight is stored as int8"):
        oploom.load(tmp_path)


@pytest.mark.slow
def test_a_real_model_matches_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with oploom.load(name, device="reference") as model:
        tokens = model.tokenize(" ".join(f"Line {i}: the square is {i * i}." for i in range(40)))
        expected = transformers_logits(name, tokens)
        np.testing.assert_allclose(model.logits(tokens), expected, atol=1e-3)
    for quant in ("int8", "none"):
        agreed = logits(name, tokens, quant=quant).argmax(axis=1) == expected.argmax(axis=1)
        assert agreed.mean() > 0.95
