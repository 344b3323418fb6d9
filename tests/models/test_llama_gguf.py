"""Llama from GGUF files, against transformers on their sources."""

import itertools
import shutil

import gguf
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file
from support.blocks import random_matrix
from support.checkpoints import VOCAB_SIZE, save_tiny_llama, transformers_logits
from support.files import update_json
from support.gguf_files import Type, gguf_name, interleaved, save_gguf
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import oploom
from oploom.tensor.encodings import BLOCK_SIZES

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=700).tolist()
FEW = TOKENS[:60]
ORIGINAL = {"original_max_position_embeddings": 128}


def logits(path, tokens=FEW, device="reference", **options):
    with oploom.load(path, device=device, **options) as model:
        return model.logits(tokens)


def with_rope(source, folder, **parameters):
    shutil.copytree(source, folder)
    update_json(folder / "config.json", rope_parameters={"rope_theta": 500.0, **parameters})
    return folder


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": 6},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 40, "rms_norm_eps": 0.01},
    ],
    ids=["fewer KV heads", "tied", "biased"],
)
def test_a_float32_file_has_the_logits_of_its_source(tmp_path, variant):
    source = save_tiny_llama(tmp_path / "source", **variant)
    path, expected = save_gguf(source, tmp_path / "m.gguf"), transformers_logits(source, FEW)
    np.testing.assert_allclose(logits(path), expected, atol=1e-4)
    np.testing.assert_allclose(logits(path, device="cpu"), expected, atol=5e-3)


@pytest.mark.parametrize(("matrix_type", "dtype"), [("F16", "float16"), ("BF16", "bfloat16")])
def test_a_half_precision_file_has_the_logits_of_its_source(tmp_path, matrix_type, dtype):
    source = save_tiny_llama(tmp_path / "source", dtype=dtype)
    expected = transformers_logits(source, FEW)
    weights = load_file(source / "model.safetensors")
    widened = {name: values.astype(np.float32) for name, values in weights.items()}
    save_file(widened, source / "model.safetensors")
    path = save_gguf(source, tmp_path / "m.gguf", matrix_type=matrix_type)
    np.testing.assert_allclose(logits(path), expected, atol=1e-4)


def test_split_files_match_the_whole_one(tiny_llama, tmp_path):
    expected = logits(save_gguf(tiny_llama, tmp_path / "whole.gguf"))
    first = save_gguf(tiny_llama, tmp_path / "m.gguf", split_max_tensors=12)
    assert first.name == "m-00001-of-00002.gguf"
    np.testing.assert_array_equal(logits(first), expected)
    bare = save_gguf(tiny_llama, tmp_path / "n.gguf", split_max_tensors=12, small_first_shard=True)
    np.testing.assert_array_equal(logits(bare), expected)


def test_rope_freqs_give_llama3_scaling_at_far_positions(tiny_llama, tmp_path):
    factors = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    source = with_rope(tiny_llama, tmp_path / "source", rope_type="llama3", **factors, **ORIGINAL)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](transformers.AutoConfig.from_pretrained(source))
    divisors = 500.0 ** -(np.arange(8, dtype=np.float32) / 8) / scaled.numpy()
    path = save_gguf(source, tmp_path / "m.gguf", tensors={"rope_freqs.weight": divisors})
    expected = transformers_logits(source, TOKENS)
    np.testing.assert_allclose(logits(path, TOKENS), expected, atol=1e-3)
    unscaled = logits(save_gguf(source, tmp_path / "unscaled.gguf"), TOKENS)
    assert np.abs(unscaled - expected)[-100:].mean() > 0.05


@pytest.mark.parametrize(
    ("parameters", "keys"),
    [
        ({"rope_type": "linear"}, {"scaling.type": "linear", "scaling.factor": 4.0}),
        ({"rope_type": "linear"}, {"scale_linear": 4.0}),
        (
            {"rope_type": "yarn", "beta_fast": 8.0, **ORIGINAL},
            {
                "scaling.type": "yarn",
                "scaling.factor": 4.0,
                "scaling.original_context_length": 128,
                "scaling.yarn_beta_fast": 8.0,
            },
        ),
    ],
    ids=["linear", "linear by the old key", "yarn"],
)
def test_rope_scaling_keys(tiny_llama, tmp_path, parameters, keys):
    source = with_rope(tiny_llama, tmp_path / "source", factor=4.0, **parameters)
    keys = {f"llama.rope.{key}": value for key, value in keys.items()}
    path = save_gguf(source, tmp_path / "m.gguf", keys=keys)
    np.testing.assert_allclose(logits(path), transformers_logits(source, FEW), atol=1e-4)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file with every quantized type in it, and the logits of its dequantized weights."""
    folder = tmp_path_factory.mktemp("mixed")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
    source = save_tiny_llama(folder / "source", num_hidden_layers=3, **sizes)
    kinds = itertools.cycle(kind for kind in Type if kind.name in BLOCK_SIZES)
    weights, tensors = load_file(source / "model.safetensors"), {}
    matrices = sorted(name for name, values in weights.items() if values.ndim == 2)
    for seed, (name, kind) in enumerate(zip(matrices, kinds, strict=False)):
        data = random_matrix(kind.name, *weights[name].shape, seed).data.numpy()
        weights[name] = gguf.dequantize(data, kind)
        tensors[gguf_name(name)] = interleaved(source, name, data), kind
    save_file(weights, source / "model.safetensors")
    return save_gguf(source, folder / "m.gguf", tensors=tensors), transformers_logits(source, FEW)


def test_mixed_types_have_the_logits_of_their_dequantized_weights(mixed):
    path, expected = mixed
    np.testing.assert_allclose(logits(path), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["auto", "int4", "none"])
def test_mixed_types_run_on_the_cpu(mixed, quant):
    path, expected = mixed
    error = np.abs(logits(path, device="cpu", quant=quant) - expected).mean()
    assert error < (0.001 if quant == "none" else 0.03) * np.abs(expected).mean()


def test_a_file_chats_and_drafts_like_its_source(tiny_llama, tmp_path):
    path = save_gguf(tiny_llama, tmp_path / "m.gguf")
    messages = [{"role": "user", "content": "Why is the sky blue? 12345"}]
    replies = []
    for name, draft in (tiny_llama, None), (path, None), (tiny_llama, path):
        with oploom.load(name, draft=draft, device="reference") as model:
            replies.append(model.chat(messages, max_tokens=8).text)
    assert replies[0]
    assert replies == replies[:1] * 3
