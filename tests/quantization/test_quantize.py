"""Tiny models through `oploom.quantize`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from api.edits import edit_json
from safetensors.numpy import load_file, save_file
from support.checkpoints import CORPUS, save_tiny_llama, transformers_logits
from support.gguf_files import save_gguf

import oploom
from oploom.api.quality import compare
from oploom.errors import CheckpointError, RequestError
from oploom.formats import open_checkpoint
from oploom.quantization import compensation
from oploom.tensor import Encoded

TEXT = " ".join(CORPUS * 12)
CHAT = [{"role": "user", "content": "Hello world!"}]


def divergence(folder, source, quant="auto"):
    with oploom.load(folder, quant) as model, oploom.load(source, "none") as original:
        options = {"temperature": 1, "max_tokens": 200, "ignore_eos": True}
        texts = [original.generate([9], seed=seed, **options).token_ids for seed in range(4)]
        return compare(model, original, texts).kl_divergence


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_the_report_describes_the_folder(quantized, tiny_llama):
    files = list(Path(quantized.folder).iterdir())
    assert quantized.bytes == sum(file.stat().st_size for file in files)
    assert len({file.stat().st_mode for file in files}) == 1
    measured = divergence(quantized.folder, tiny_llama)
    assert quantized.kl_divergence == pytest.approx(measured, rel=0.3)
    with oploom.load(quantized.folder) as model, oploom.load(tiny_llama) as original:
        assert model.encode(CHAT) == original.encode(CHAT)


@pytest.mark.slow
def test_each_step_of_calibration_pays(tiny_llama, tmp_path, monkeypatch):
    def result(name):
        oploom.quantize(tiny_llama, tmp_path / name, bits=4.32, tokens=4096)
        return divergence(tmp_path / name, tiny_llama)

    whole = result("whole")
    monkeypatch.setattr(compensation, "_CORRECTION", 0)
    uncorrected = result("uncorrected")
    monkeypatch.setattr("oploom.quantization.basis._LEAST_DAMPING", 1e6)
    assert whole < 0.95 * uncorrected and uncorrected < 0.9 * result("plainly rounded")


def test_bits_keep_to_their_budget_and_products_stay_fused(quantized):
    weights = open_checkpoint(quantized.folder).weights
    matrices = {name: each for name, each in weights.items() if isinstance(each, Encoded)}
    assert all(len(each.shape) == 1 for name, each in weights.items() if name not in matrices)
    bits = [int(each.encoding[3:]) + 0.3125 for each in matrices.values()]
    assert 4.7 < np.average(bits, weights=[np.prod(m.shape) for m in matrices.values()]) <= 4.8

    gate, up = (matrices[f"model.layers.1.mlp.{name}_proj.weight"] for name in ("gate", "up"))
    assert gate.encoding == up.encoding and gate.channels is up.channels
    attention = (matrices[f"model.layers.0.self_attn.{name}_proj.weight"] for name in "qkv")
    assert len({each.channels.data_ptr for each in attention}) == 1


def test_spare_bits_go_to_a_tied_head_and_not_to_idle_matrices(tiny_llama, tmp_path):
    source = shutil.copytree(tiny_llama, tmp_path / "source")
    edit_json(source / "config.json", tie_word_embeddings=True)
    edit_weights(source, lambda w: w.pop("lm_head.weight"))
    # This also leaves the next matrix with no input at all.
    edit_weights(source, lambda w: w["model.layers.0.self_attn.v_proj.weight"].fill(0))
    report = oploom.quantize(source, tmp_path / "out", bits=6, text=TEXT, tokens=512)
    weights = open_checkpoint(report.folder).weights
    idle = {weights[f"model.layers.0.self_attn.{name}_proj.weight"].encoding for name in "qk"}
    assert idle == {"rot4"} and weights["model.embed_tokens.weight"].encoding != "rot4"
    assert report.kl_divergence < 0.01


@pytest.mark.slow
def test_odd_widths_biases_and_a_tied_head_follow_transformers(tmp_path):
    shape = {"hidden_size": 100, "intermediate_size": 576, "num_attention_heads": 2}
    flags = dict.fromkeys(["attention_bias", "mlp_bias", "tie_word_embeddings"], True)
    source = save_tiny_llama(tmp_path / "source", dtype="bfloat16", **shape, **flags)
    # An empty folder may be there already, and far fewer tokens than channels are enough.
    (tmp_path / "out").mkdir()
    oploom.quantize(source, tmp_path / "out", bits=8.32, tokens=256)
    ids = list(range(20, 90))
    with oploom.load(tmp_path / "out", device="reference") as model:
        np.testing.assert_allclose(model.logits(ids), transformers_logits(source, ids), atol=0.08)


@pytest.mark.slow
def test_a_seed_gives_the_same_bytes(quantized, tiny_llama, tmp_path):
    def made(seed):
        folder = tmp_path / "new" / str(seed)
        oploom.quantize(tiny_llama, folder, tokens=2048, seed=seed)
        return (folder / "model.safetensors").read_bytes()

    assert made(0) == Path(quantized.folder, "model.safetensors").read_bytes() != made(1)


def test_a_gguf_file_keeps_its_template_and_its_stops(tiny_llama, tmp_path):
    source = save_gguf(tiny_llama, tmp_path / "model.gguf")
    oploom.quantize(source, tmp_path / "out", text=TEXT, tokens=512)
    stops = open_checkpoint(source).eos_token_ids
    source.unlink()
    assert open_checkpoint(tmp_path / "out").eos_token_ids == stops and len(stops) == 2
    assert divergence(tmp_path / "out", tiny_llama) < 0.04
    with oploom.load(tmp_path / "out") as model, oploom.load(tiny_llama) as original:
        assert model.encode(CHAT) == original.encode(CHAT)


@pytest.mark.slow
def test_a_base_model_with_a_short_context_writes_its_own_text(tiny_llama, tmp_path):
    source = shutil.copytree(tiny_llama, tmp_path / "source")
    (source / "chat_template.jinja").unlink()
    edit_json(source / "config.json", max_position_embeddings=40)
    report = oploom.quantize(source, tmp_path / "out", tokens=400)
    assert report.held_out_tokens == 4 * 39
    record = json.loads((tmp_path / "out/config.json").read_text())["oploom_quantization"]
    assert record["source"] == {"name": str(source), "revision": None}
    assert record["recipe"]["tokens"] == 400


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "int8"}, 'quant must be "int4"'),
        ({"bits": 4}, "bits must be a number from 4.32 to 8.32"),
        ({"bits": float("nan")}, "bits must be"),
        ({"tokens": 1e4}, "tokens must be a whole number"),
        ({"seed": -1}, "seed must be"),
        ({"threads": 0}, "threads must be"),
        ({"text": Path("notes.txt")}, "the text itself"),
        ({"text": ""}, "has 0 tokens"),
        ({"text": CORPUS[0]}, "needs at least 512"),
    ],
)
def test_bad_options_are_named(tiny_llama, tmp_path, options, message):
    with pytest.raises(oploom.OploomError, match=message):
        oploom.quantize(tiny_llama, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_a_quantized_or_damaged_source_is_refused(quantized, tiny_llama, tmp_path):
    with pytest.raises(RequestError, match="already made by"):
        oploom.quantize(quantized.folder, tmp_path / "out")
    source = shutil.copytree(tiny_llama, tmp_path / "source")
    edit_weights(source, lambda w: w["model.layers.1.mlp.down_proj.weight"][3].fill(np.inf))
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.down_proj.*NaN or infinity"):
        oploom.quantize(source, tmp_path / "out", text=TEXT, tokens=512)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_real_model_beats_rounding_at_load_in_fewer_bytes(tmp_path):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    report = oploom.quantize(source, tmp_path / "out", tokens=4096)
    assert report.bits_per_weight < 5 and report.kl_divergence < 0.06
    assert divergence(tmp_path / "out", source) < divergence(source, source, "int4") / 3
