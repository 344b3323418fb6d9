"""The stored format: old folders open, damaged ones are named, and none is left half written."""

import errno
import json
import os
import shutil
from hashlib import shake_128
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import oploom
from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats import open_checkpoint
from oploom.formats.quantized_writer import write_quantized
from oploom.ops.encoded import DecodeBlocks
from oploom.tensor.encodings import row_bytes

# Users have such folders. Never make these files again: add others for a new version.
VERSION_1 = Path(__file__).parent / "version_1"
HEAD = "lm_head.weight"


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({"device": "reference"}, 1e-4), ({}, 0.15)],
)
def test_version_1_gives_the_logits_that_it_always_has(settings, tolerance):
    expected = np.load(VERSION_1.with_name("version_1_logits.npy"))
    with oploom.load(VERSION_1, **settings) as model:
        np.testing.assert_allclose(model.logits(list(range(40, 48))), expected, atol=tolerance)


def as_documented(row, bits, channels):
    """One row, by the letter of docs/quantization.md and with none of oploom's code."""
    padded, stream, values = -(-len(channels) // 64) * 64, iter(row.tolist()), []
    for start in range(0, padded, 32):
        if start % 256 == 0:
            scale = np.frombuffer(bytes([0, 0, next(stream), next(stream)]), "<f4")[0]
        multiplier, codes, shift = (next(stream) ^ 128) - 128, np.zeros(32, int), 0
        for width in {4: [4], 5: [4, 1], 6: [4, 2], 8: [8]}[bits]:
            plane = int.from_bytes([next(stream) for _ in range(4 * width)], "little")
            codes += [(plane >> i * width) % 2**width << shift for i in range(32)]
            shift += width
        values += list((codes - 2 ** (bits - 1)) * multiplier * scale)
    assert next(stream, None) is None

    mix, sizes, left = np.ones((1, 1)), [2, 2, 2, 2, 4], padded // 64
    for size in 4, 2, 3, 5, 7:
        while left % size == 0:
            sizes, left = [*sizes, size], left // size
    for size in sizes:
        angles = 2 * np.pi / size * np.outer(range(size), range(size))
        mix = np.kron((np.cos(angles) + np.sin(angles)) / size**0.5, mix)
    digest = shake_128(b"signs").digest(padded // 8)
    signs = [1 - 2 * (digest[i // 8] >> 7 - i % 8 & 1) for i in range(padded)]
    return (np.kron(np.eye(left), mix) @ values * signs)[: len(channels)] * channels


@pytest.mark.parametrize("width", [100, 576, 704, 2240, 2560])
def test_the_documented_rotation_holds_at_any_width(width):
    random, size = np.random.default_rng(0), row_bytes("rot4", width)
    row = random.integers(0, 256, size, np.uint8)
    row[1::138] = 0x38  # Scales of a sane size.
    channels = random.uniform(0.5, 2, width).astype(np.float32)
    matrix = DecodeBlocks("rot4", width).run(row[None], channels)
    np.testing.assert_allclose(matrix[0], as_documented(row, 4, channels), atol=1e-5)


def test_the_documented_bytes_are_the_stored_ones():
    listed = json.loads((VERSION_1 / "config.json").read_text())["oploom_quantization"]["matrices"]
    assert {each["encoding"] for each in listed.values()} == {"rot4", "rot5", "rot6", "rot8"}
    tensors, weights = (
        load_file(VERSION_1 / "model.safetensors"),
        open_checkpoint(VERSION_1).weights,
    )
    for name, entry in listed.items():
        row = as_documented(
            tensors[name][1], int(entry["encoding"][3:]), tensors[entry["channels"]]
        )
        matrix = oploom.run(oploom.ops.Copy(), weights[name], device="reference").numpy()
        np.testing.assert_allclose(matrix[1], row, atol=1e-5)


@pytest.fixture
def damaged(tmp_path):
    def open_after(damage):
        folder = shutil.copytree(VERSION_1, tmp_path / "model")
        config = json.loads((folder / "config.json").read_text())
        tensors = load_file(folder / "model.safetensors")
        damage(config["oploom_quantization"], tensors)
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "model.safetensors")
        oploom.load(folder, device="reference")

    return open_after


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda entry, _: entry.update(version="1"), "no valid version"),
        (lambda entry, _: entry.update(matrices=[]), "lists no matrices"),
        (lambda entry, _: entry["matrices"].pop(HEAD), HEAD),
        (lambda entry, _: entry["matrices"][HEAD].update(encoding="Q4_0"), "Q4_0"),
        (lambda entry, _: entry["matrices"][HEAD].update(offset=1), f"gives {HEAD} as"),
        (lambda entry, _: entry["matrices"][HEAD].update(channels=HEAD), "not a vector"),
        (lambda _, tensors: tensors.pop(HEAD), "the weights lack"),
        (lambda _, tensors: tensors.pop(f"{HEAD}.channels"), "the weights lack"),
        (lambda _, tensors: tensors[f"{HEAD}.channels"].put(3, 0), "positive, finite"),
        (lambda _, tensors: tensors[f"{HEAD}.channels"].put(3, np.nan), "positive, finite"),
        (lambda _, tensors: tensors.update({HEAD: tensors[HEAD][:, 1:].copy()}), "uint8 rows of"),
        (lambda _, tensors: tensors.update({HEAD: tensors[HEAD][1:]}), "calls for"),
    ],
)
def test_damage_is_named(damaged, damage, message):
    with pytest.raises(CheckpointError, match=message):
        damaged(damage)


def test_a_newer_version_asks_for_an_upgrade(damaged):
    with pytest.raises(UnsupportedModelError, match=r"version 2 .* Upgrade oploom"):
        damaged(lambda entry, _: entry.update(version=2, matrices=None))


def test_a_bad_destination_is_refused_before_any_work(tiny_llama, tmp_path, monkeypatch):
    def refusal(output):
        with pytest.raises(CheckpointError) as error:
            oploom.quantize(tiny_llama, output, progress=lambda *_: pytest.fail("Work began."))
        return str(error.value)

    (notes := tmp_path / "notes").write_text("mine")
    (link := tmp_path / "link").symlink_to("nowhere")
    assert all("already exists" in refusal(each) for each in (notes, link, tmp_path, tiny_llama))
    assert "Cannot write" in refusal(notes / "model")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "MB free" in refusal(tmp_path / "model")
    assert set(tmp_path.iterdir()) == {notes, link} and notes.read_text() == "mine"


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "Full"), CheckpointError)],
)
def test_a_write_that_is_cut_short_leaves_nothing(tmp_path, monkeypatch, failure, raised):
    def fail(descriptor):
        assert not (tmp_path / "model").exists()  # So a kill leaves nothing under that name.
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        write_quantized(tmp_path / "model", {}, {}, open_checkpoint(VERSION_1).weights, {})
    assert list(tmp_path.iterdir()) == []


def test_files_that_appear_meanwhile_are_kept_and_so_is_the_work(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/notes").write_text("mine")
    with pytest.raises(CheckpointError, match="The finished model is in"):
        write_quantized(tmp_path / "model", {}, {}, open_checkpoint(VERSION_1).weights, {})
    [finished] = tmp_path.glob("model.partial-*")
    assert open_checkpoint(finished).weights.keys() == open_checkpoint(VERSION_1).weights.keys()
    assert [file.read_text() for file in (tmp_path / "model").iterdir()] == ["mine"]
