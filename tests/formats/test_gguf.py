"""A GGUF model as a checkpoint: its parts, its config, and how its replies end."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.checkpoints import save_tiny_llama
from support.files import cut_off
from support.gguf_files import save_gguf, write_gguf

import oploom
from oploom.engine.options import OptionDefaults
from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats import open_checkpoint
from oploom.formats.gguf.filenames import choose_model

CONTROL, NORMAL, USER_DEFINED = 3, 1, 4


@pytest.fixture
def parts(convert):
    return sorted(convert(split_max_tensors=8).parent.glob("m-*.gguf"))


def test_the_config_is_that_of_the_source(convert, tiny_llama):
    checkpoint, source = open_checkpoint(path := convert()), open_checkpoint(tiny_llama)
    config = dict(checkpoint.config)
    assert config.pop("gguf_file") == str(path)
    assert len(config) == 14
    assert config == {name: source.config[name] for name in config}
    assert checkpoint.metadata["llama.block_count"] == 2
    assert (checkpoint.as_stored, source.as_stored, source.metadata) == (True, False, {})


def test_optional_keys_have_the_defaults_of_llama_cpp(convert):
    absent = ("attention.head_count_kv", "attention.key_length", "rope.freq_base")
    config = open_checkpoint(convert(keys={f"llama.{key}": None for key in absent})).config
    assert (config["num_key_value_heads"], config["rope_parameters"]["rope_theta"]) == (6, 10000)


def test_a_file_is_found_in_its_folder_or_without_its_suffix(convert, tmp_path):
    path = convert("only/m.GGUF")
    for name in ("mmproj-m-F16.gguf", "imatrix.gguf", "._m.GGUF", "config.json"):
        path.with_name(name).touch()
    assert open_checkpoint(path.parent).fingerprint == open_checkpoint(path).fingerprint
    assert open_checkpoint(path.rename(tmp_path / "sha256-0123")).config["hidden_size"] == 96


def test_safetensors_win_over_a_gguf_in_their_folder(convert, folder):
    convert(f"{folder.name}/m.gguf")
    assert not open_checkpoint(folder).metadata


def test_qwen2_rows_are_left_as_stored(tmp_path):
    source = save_tiny_llama(tmp_path / "source", attention_bias=True, tie_word_embeddings=True)
    no_output_bias = {f"blk.{layer}.attn_output.bias": None for layer in range(2)}
    path = save_gguf(source, tmp_path / "q.gguf", architecture="qwen2", tensors=no_output_bias)
    checkpoint, original = open_checkpoint(path), load_file(source / "model.safetensors")
    assert checkpoint.weights.keys() == {name for name in original if "o_proj.bias" not in name}
    for name, weight in checkpoint.weights.items():
        np.testing.assert_array_equal(weight.numpy(), original[name])
    expected = json.loads((source / "config.json").read_text())
    expected |= {"model_type": "qwen2", "gguf_file": str(path)}
    assert checkpoint.config.items() <= expected.items()
    with pytest.raises(UnsupportedModelError, match=r"q\.gguf sets model_type to 'qwen2'"):
        oploom.load(path)


def test_any_part_or_their_folder_opens_all_parts(parts):
    opened = [open_checkpoint(path) for path in (*parts, parts[0].parent)]
    assert len(parts) == 3
    assert {(len(each.weights), each.fingerprint) for each in opened} == {
        (21, opened[0].fingerprint)
    }
    parts[2].write_bytes(parts[2].read_bytes() + bytes(32))
    assert open_checkpoint(parts[0]).fingerprint != opened[0].fingerprint


@pytest.mark.parametrize("number", range(3))
def test_a_missing_or_cut_off_part_is_named(parts, number):
    cut_off(parts[number], 100)
    with pytest.raises(CheckpointError, match=re.escape(f"{parts[number]} is incomplete")):
        open_checkpoint(parts[number - 1])
    parts[number].unlink()
    for name in (parts[number - 1], parts[0].parent):
        with pytest.raises(CheckpointError, match=re.escape(f"{parts[number]} is missing")):
            open_checkpoint(name)


def test_parts_that_disagree_are_refused(parts):
    last = parts[2].read_bytes()
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(CheckpointError, match="does not fit the other parts"):
        open_checkpoint(parts[0])
    parts[1].write_bytes(last)
    with pytest.raises(CheckpointError, match=rf"{parts[1].name} .* split\.no is 2, not 1"):
        open_checkpoint(parts[0])
    with pytest.raises(CheckpointError, match=r"renamed\.gguf is one of 3 parts"):
        open_checkpoint(parts[0].rename(parts[0].with_name("renamed.gguf")))


def test_merged_parts_are_one_file(convert):
    assert len(open_checkpoint(convert(keys={"split.count": 0, "split.no": 0})).weights) == 21


@pytest.mark.parametrize(
    ("architecture", "kind", "message"),
    [
        ("llama", "adapter", "is a LoRA adapter"),
        ("clip", None, r"is .* \(mmproj\)"),
        ("llama", "imatrix", "is an importance matrix"),
        ("mamba", "model", "has the architecture 'mamba'"),
    ],
)
def test_a_file_of_another_kind_is_named(tmp_path, architecture, kind, message):
    path = write_gguf(tmp_path / "m.gguf", {"general.type": kind}, architecture=architecture)
    with pytest.raises(UnsupportedModelError, match=rf"m\.gguf {message}"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("expert_count", 8, "expert_count to 8 .a mixture of experts"),
        ("logit_scale", 0.5, "llama.logit_scale to 0.5"),
        ("attention.scale", 0.1, "llama.attention.scale"),
        ("attention.value_length", 8, "value_length"),
        ("attention.causal", False, "is_causal"),
        ("attention.sliding_window", 64, "sliding_window"),
        ("attention.head_count_kv", [2, 3], r"head_count_kv .* not \[2, 3\]"),
        ("attention.head_count", 0, "head_count .* not 0"),
        ("attention.layer_norm_rms_epsilon", None, "lacks llama.attention.layer_norm_rms_epsilon"),
        ("rope.dimension_count", 8, "dimension_count"),
        ("rope.scaling.type", "longrope", "longrope"),
        ("rope.scaling.attn_factor", 1.2, "attn_factor"),
        ("block_count", None, "lacks llama.block_count"),
        ("block_count", 3, "lack model.layers.2"),
        ("block_count", 1, "hold model.layers.1"),
        ("vocab_size", 400, r"\[331, 96\].*\[400, 96\]"),
    ],
)
def test_a_key_is_implemented_or_refused(convert, key, value, message):
    path = convert(keys={f"llama.{key}": value})
    with pytest.raises(CheckpointError, match=message) as error:
        oploom.load(path)
    assert str(path) in str(error.value)
    assert "config.json" not in str(error.value)


def test_keys_that_change_nothing_are_accepted(convert):
    plain = open_checkpoint(convert()).config
    keys = {
        "llama.expert_count": 0,
        "llama.rope.scaling.type": "none",
        "llama.rope.scaling.factor": 4.0,
        "llama.rope.scaling.finetuned": True,
        "llama.tensor_data_layout": "Meta AI original pth",
        "quantize.imatrix.file": "imatrix.dat",
    }
    assert open_checkpoint(convert(keys=keys)).config == plain


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("blk.0.attn_q.scale", [1], "holds blk.0.attn_q.scale"),
        ("blk.0.ffn_gate_inp.weight", [1], "holds blk.0.ffn_gate_inp.weight"),
        ("blk.{}.attn_q.weight", [1], "holds blk.{}"),
        ("output.bias", [1] * 331, "hold lm_head.bias"),
        ("rope_freqs.weight", [1] * 7, "a list of 8 numbers"),
        ("rope_freqs.weight", [1] * 7 + [0], "a positive number"),
        ("rope_freqs.weight", [[1] * 8], "cannot have shape"),
    ],
)
def test_a_tensor_is_used_or_refused(convert, name, values, message):
    with pytest.raises(CheckpointError, match=message):
        oploom.load(convert(tensors={name: np.array(values, np.float32)}))


@pytest.mark.parametrize(
    ("vocabulary", "ids", "expected"),
    [
        (["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|python_tag|>"], {"eos": 0}, {0, 1, 2}),
        (["<|endoftext|>", "<|im_start|>", ("<|im_end|>", NORMAL)], {"eos": 0}, {0, 2}),
        (["<|endoftext|>", "<|user|>", ("<|end|>", USER_DEFINED)], {"eos": 0}, {0, 2}),
        (["<unk>", "<s>", "</s>"], {}, {2}),
        (["<a>", ("</s>", NORMAL), "<b>", "<c>"], {"eos": 0, "eot": 2, "eom": 3}, {0, 2, 3}),
        (["<a>", "<b>"], {"eos": 1, "eot": 32010}, {1}),
    ],
    ids=["Llama 3", "ChatML", "Phi", "Llama 2", "by key", "stray id"],
)
def test_the_tokens_that_end_a_reply(convert, vocabulary, ids, expected):
    entries = [each if isinstance(each, tuple) else (each, CONTROL) for each in vocabulary]
    tokens, types = map(list, zip(*entries, strict=True))
    keys = {"tokens": tokens, "token_type": types, "eos_token_id": None}
    keys |= {f"{name}_token_id": token_id for name, token_id in ids.items()}
    path = convert(keys={f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert open_checkpoint(path).eos_token_ids == expected


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({}, {"temperature": 0}),
        ({"temp": 0.6, "top_p": 0.9}, {"temperature": 0.6, "top_p": 0.9}),
        ({"top_k": -1, "min_p": 0.05}, {"temperature": 1, "top_k": 0, "min_p": 0.05}),
        ({"temp": 0.0, "top_k": 20}, {"temperature": 0}),
        ({"penalty_repeat": 1.1}, {"temperature": 0, "repetition_penalty": 1.1}),
    ],
)
def test_sampling_keys_are_the_defaults(convert, stored, expected):
    path = convert(keys={f"general.sampling.{key}": value for key, value in stored.items()})
    options = OptionDefaults(open_checkpoint(path).generation_config).fill({})
    assert {name: getattr(options, name) for name in expected} == expected


FILES = [
    "m-Q4_K.gguf",
    "m-Q4_K_M.gguf",
    "m-IQ4_XS-imatrix.gguf",
    "m.BF16.gguf",
    "m_f16.gguf",
    "m-Q2_K.gguf",
    "m-UD-Q2_K.gguf",
    "Q8_0/m-00002-of-00002.gguf",
    "Q8_0/m-00001-of-00002.gguf",
    "mmproj-m-F16.gguf",
    "m-F16.imatrix.gguf",
    "Q4_K_M.md",
]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("Q4_K", "m-Q4_K.gguf"),
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("IQ4_XS", "m-IQ4_XS-imatrix.gguf"),
        ("F16", "m_f16.gguf"),
        ("bf16", "m.BF16.gguf"),
        ("UD-Q2_K", "m-UD-Q2_K.gguf"),
        ("m-Q2_K.gguf", "m-Q2_K.gguf"),
        ("Q8_0", "Q8_0/m-00001-of-00002.gguf"),
        ("Q8_0/m-00002-of-00002.gguf", "Q8_0/m-00001-of-00002.gguf"),
    ],
)
def test_a_tag_names_one_model(tag, expected):
    assert choose_model("repo", FILES, tag) == expected


@pytest.mark.parametrize(
    ("tag", "message", "listed"),
    [("Q2_K", "several", 2), ("Q4_XS", "no GGUF", 8), ("Q4", "no GGUF", 8), ("", "several", 8)],
)
def test_a_tag_that_names_none_or_several_lists_them(tag, message, listed):
    with pytest.raises(CheckpointError, match=f"repo has {message}") as error:
        choose_model("repo", FILES, tag)
    assert str(error.value).count(".gguf") == listed
