import json
import re

import pytest
from support.files import cut_off, resave, update_json

from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats import open_checkpoint


def test_a_folder_opens_by_path_string_or_home_relative_name(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("HOME", str(folder.parent))
    for name in (folder, str(folder), "model", "model/", "./model", "~/model"):
        checkpoint = open_checkpoint(name)
        assert (checkpoint.name, checkpoint.folder) == (str(name), folder)
        assert checkpoint.config == json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("in_config", "in_generation_config", "expected"),
    [(2, [2, 7], {2, 7}), ([2, 5], 7, {2, 5, 7}), (0, None, {0}), (None, None, set())],
)
def test_end_tokens_come_from_both_configs(folder, in_config, in_generation_config, expected):
    update_json(folder / "config.json", eos_token_id=in_config)
    update_json(folder / "generation_config.json", eos_token_id=in_generation_config)
    assert open_checkpoint(folder).eos_token_ids == expected


@pytest.mark.parametrize("value", ["2", 2.0, True, [2, "</s>"]])
def test_an_end_token_must_be_an_id(folder, value):
    update_json(folder / "generation_config.json", eos_token_id=value)
    with pytest.raises(CheckpointError, match=r"eos_token_id in .*generation_config\.json"):
        open_checkpoint(folder)


def test_the_generation_config_is_optional(folder):
    (folder / "generation_config.json").unlink()
    checkpoint = open_checkpoint(folder)
    assert (checkpoint.generation_config, checkpoint.eos_token_ids) == ({}, {2})


def test_configs_saved_on_windows_read_the_same(sharded):
    before = open_checkpoint(sharded)
    for path in sharded.glob("*.json"):
        resave(path, "utf-8-sig", "\r\n")
    after = open_checkpoint(sharded)
    assert (after.config, after.generation_config) == (before.config, before.generation_config)
    assert after.weights.keys() == before.weights.keys()


def test_a_config_in_another_encoding_says_which_to_use(folder):
    resave(folder / "config.json", "utf-16", "\r\n")
    with pytest.raises(CheckpointError, match=r"config\.json .* UTF-8"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "model.safetensors.index.json"]
)
def test_a_cut_off_json_file_is_named(sharded, name):
    cut_off(sharded / name, 20)
    with pytest.raises(CheckpointError, match=re.escape(f"{sharded / name} is incomplete")):
        open_checkpoint(sharded)


def test_a_config_must_be_an_object(folder):
    (folder / "config.json").write_text("[]")
    with pytest.raises(CheckpointError, match="must hold a JSON object, not list"):
        open_checkpoint(folder)


def test_a_refused_config_is_reported_before_the_weights_are_read(folder):
    def refuse(config):
        raise UnsupportedModelError(config["model_type"])

    cut_off(folder / "model.safetensors", 100)
    with pytest.raises(UnsupportedModelError, match=r"^llama$"):
        open_checkpoint(folder, accept=refuse)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "has no weights"),
        (["config.json", "adapter_model.safetensors", "training_args.bin"], "has no weights"),
        (["model.safetensors"], r"has no config\.json"),
        (["config.json", "pytorch_model.bin"], "only pickled weights"),
        (["model-Q8_0.gguf"], r"model-Q8_0\.gguf is incomplete"),
        (["a.gguf", "b.gguf"], r"several GGUF models. Give the path of one: a.gguf, b.gguf$"),
        (["mmproj-F16.gguf"], "has no GGUF model"),
    ],
)
def test_a_folder_that_is_no_checkpoint_says_why(tmp_path, files, message):
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "repo id or a folder"),
        (None, "repo id or a folder"),
        ("./absent", r"folder \./absent does not exist"),
        ("a/b/c", "does not exist"),
        ("model/model.safetensors", "is a file. Give the folder"),
        ("model.gguf", r"file model\.gguf does not exist"),
        ("models/model.GGUF", r"file models/model\.GGUF does not exist"),
        ("llama3:8b", "does not exist"),
    ],
)
def test_a_name_that_is_no_model_says_why(folder, monkeypatch, name, message):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(name)


@pytest.mark.parametrize(
    ("revision", "message"),
    [("main", "only Hugging Face repos have revisions"), ("", "a branch"), (1, "a branch")],
)
def test_a_revision_that_cannot_apply_is_refused(tiny_llama, revision, message):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tiny_llama, revision=revision)
