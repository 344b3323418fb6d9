"""Downloads, with the real client against a mock hub."""

import contextlib
import errno
import json
import os
import pty
import re
import runpy
import subprocess
import sys
import termios
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from support.files import cut_off, update_json
from support.mock_hub import TOKEN, running_hub

from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats import open_checkpoint
from oploom.formats.hub_cache import cache_folder

REPO = "acme/tiny"
CACHE_VARIABLES = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub that this process and its children use, with an empty cache and no login."""
    home = tmp_path / "hf"
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with running_hub() as hub:
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        # The client has already read its settings from the environment.
        for name, value in runpy.run_path(constants.__file__).items():
            if name.startswith(("HF_", "HUGGINGFACE_CO_", "ENDPOINT")):
                monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        huggingface_hub.close_session()
        yield hub
        huggingface_hub.close_session()


def unplug(hub):
    hub.shutdown()
    hub.server_close()


def test_only_the_files_that_a_model_needs_are_downloaded(hub, folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    needed = {path.relative_to(folder).as_posix() for path in folder.rglob("*.*")}
    (folder / "onnx").mkdir()
    for name in ("README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"):
        (folder / name).write_text(name)
    hub.publish(REPO, folder)

    checkpoint = open_checkpoint(REPO)
    assert checkpoint.name == REPO
    assert sorted(hub.downloads) == sorted(needed)
    for name in needed:
        assert (checkpoint.folder / name).read_bytes() == (folder / name).read_bytes()


def test_a_download_shows_its_progress_on_the_terminal(hub, tiny_llama):
    hub.publish(REPO, tiny_llama)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    script = f"from oploom.formats import open_checkpoint; open_checkpoint({REPO!r})"
    child = subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=terminal
    )
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # Linux ends a terminal's output with EIO.
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert (child.communicate()[0], child.returncode) == (b"", 0)
    assert re.search(rb"model\.safetensors: +100%", shown)


@pytest.mark.parametrize("layout", ["tiny_llama", "sharded_llama"])
def test_a_downloaded_model_opens_without_a_request(hub, request, layout):
    source = request.getfixturevalue(layout)
    hub.publish(REPO, source)
    first = open_checkpoint(REPO)
    assert first.weights.keys() == open_checkpoint(source).weights.keys()
    hub.requests.clear()
    assert open_checkpoint(REPO).fingerprint == first.fingerprint
    assert hub.requests == []


def test_a_downloaded_model_starts_offline_and_without_slow_imports(hub, tiny_llama):
    hub.publish(REPO, tiny_llama)
    open_checkpoint(REPO)
    unplug(hub)
    script = f"""
import json, sys
from oploom.formats import open_checkpoint
from oploom.text import Tokenizer
ids = Tokenizer.from_folder(open_checkpoint({REPO!r}).folder).encode_prompt("Hello")
print(json.dumps([ids, list(sys.modules)]))
"""
    ids, modules = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert ids
    slow = {"huggingface_hub", "httpx", "ssl", "tqdm", "jinja2", "torch", "transformers"}
    assert slow.isdisjoint(modules)


def test_a_download_by_the_official_client_is_used(hub, tiny_llama):
    hub.publish(REPO, tiny_llama)
    snapshot = huggingface_hub.snapshot_download(REPO)
    hub.requests.clear()
    assert open_checkpoint(REPO).folder == Path(snapshot)
    assert hub.requests == []


def test_a_partial_download_by_the_official_client_is_completed(hub, tiny_llama):
    hub.publish(REPO, tiny_llama)
    huggingface_hub.snapshot_download(REPO, allow_patterns=["*.json", "*.safetensors"])
    hub.downloads.clear()
    open_checkpoint(REPO)
    assert hub.downloads == ["chat_template.jinja"]


@pytest.mark.parametrize("failing", ["chat_template.jinja", "model-00002-*"])
def test_a_failed_download_goes_on_where_it_stopped(hub, sharded_llama, failing):
    [failing] = (path.name for path in sharded_llama.glob(failing))
    repo = hub.publish(REPO, sharded_llama)
    repo.failing[failing] = 410
    with pytest.raises(CheckpointError, match="HTTP 410"):
        open_checkpoint(REPO)
    repo.failing.clear()
    open_checkpoint(REPO)
    assert sorted(hub.downloads) == sorted(path.name for path in sharded_llama.iterdir())


def test_a_damaged_download_is_mended_by_doing_what_the_error_says(hub, tiny_llama):
    hub.publish(REPO, tiny_llama)
    cut_off(open_checkpoint(REPO).folder / "model.safetensors", 100)
    with pytest.raises(CheckpointError, match=r"model\.safetensors is incomplete") as error:
        open_checkpoint(REPO)
    Path(re.search("Delete (.+) and download", str(error.value))[1]).unlink()
    assert open_checkpoint(REPO).weights.keys() == open_checkpoint(tiny_llama).weights.keys()


def test_each_revision_has_its_own_files(hub, folder):
    main_commit = hub.publish(REPO, folder).revisions["main"]
    update_json(folder / "config.json", eos_token_id=9)
    hub.publish(REPO, folder, revision="refs/pr/1")
    expected = {None: 2, "main": 2, main_commit: 2, "refs/pr/1": 9}
    for _ in ("online", "offline"):
        found = {name: open_checkpoint(REPO, name).config["eos_token_id"] for name in expected}
        assert found == expected
        unplug(hub)


def test_a_branch_moves_only_when_the_official_client_updates_it(hub, folder):
    hub.publish(REPO, folder)
    open_checkpoint(REPO)
    update_json(folder / "config.json", eos_token_id=9)
    hub.publish(REPO, folder)
    assert open_checkpoint(REPO).config["eos_token_id"] == 2
    huggingface_hub.snapshot_download(REPO)
    assert open_checkpoint(REPO).config["eos_token_id"] == 9


def test_a_refused_model_costs_only_its_config(hub, tiny_llama):
    def refuse(config):
        raise UnsupportedModelError(config["model_type"])

    hub.publish(REPO, tiny_llama)
    with pytest.raises(UnsupportedModelError, match=r"^llama$"):
        open_checkpoint(REPO, accept=refuse)
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("name", "new_name", "message"),
    [
        ("tokenizer.json", "tokenizer.model", r"has no tokenizer\.json"),
        ("model.safetensors", "pytorch_model.bin", "only pickled weights"),
    ],
)
def test_an_unreadable_format_is_refused_before_any_weights(hub, folder, name, new_name, message):
    (folder / name).rename(folder / new_name)
    hub.publish(REPO, folder)
    with pytest.raises(UnsupportedModelError, match=message):
        open_checkpoint(REPO)
    assert set(hub.downloads) <= {"config.json"}


def test_a_shard_that_the_repo_lacks_is_named_before_any_weights(hub, sharded):
    shard = max(sharded.glob("*.safetensors"))
    shard.unlink()
    hub.publish(REPO, sharded)
    with pytest.raises(CheckpointError, match=f"incomplete: it has no {shard.name}"):
        open_checkpoint(REPO)
    assert not any(name.endswith(".safetensors") for name in hub.downloads)


def test_a_gated_repo_says_how_to_log_in_and_then_opens(hub, tiny_llama, monkeypatch):
    hub.publish(REPO, tiny_llama).gated = True
    with pytest.raises(CheckpointError, match=f"gated.*{hub.url}/{REPO}.*hf auth login.*HF_TOKEN"):
        open_checkpoint(REPO)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert open_checkpoint(REPO).config["model_type"] == "llama"


def test_a_forbidden_file_is_not_blamed_on_the_network(hub, tiny_llama):
    hub.publish(REPO, tiny_llama).failing["config.json"] = 403
    with pytest.raises(CheckpointError, match=r"HTTP 403.*hf auth login"):
        open_checkpoint(REPO)


def test_a_missing_repo_or_revision_is_named(hub, tiny_llama):
    hub.publish(REPO, tiny_llama)
    with pytest.raises(CheckpointError, match="acme/absent is neither a folder here nor a model"):
        open_checkpoint("acme/absent")
    with pytest.raises(CheckpointError, match="no branch, tag or commit called 'v9'"):
        open_checkpoint(REPO, revision="v9")


def test_a_hub_that_refuses_connections_is_reported(hub):
    unplug(hub)
    with pytest.raises(CheckpointError, match=f"Cannot download {REPO}.*network connection"):
        open_checkpoint(REPO)


def test_a_hub_that_never_answers_is_reported(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    hub.shutdown()
    with pytest.raises(CheckpointError, match=r"timed out.*network connection"):
        open_checkpoint(REPO)


def test_offline_mode_is_obeyed_and_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        open_checkpoint(REPO)
    assert hub.requests == []


def test_a_cache_that_cannot_be_written_is_named(hub, tiny_llama, tmp_path):
    hub.publish(REPO, tiny_llama)
    (tmp_path / "hf").write_text("a file where the folder should be")
    with pytest.raises(CheckpointError, match="folder that you can write to"):
        open_checkpoint(REPO)


def test_a_full_disk_is_named(hub, tiny_llama, monkeypatch):
    def fail_to_write(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    hub.publish(REPO, tiny_llama)
    monkeypatch.setattr(huggingface_hub.file_download, "http_get", fail_to_write)
    with pytest.raises(CheckpointError, match="disk is too full"):
        open_checkpoint(REPO)


@pytest.mark.parametrize("first_set", range(len(CACHE_VARIABLES) + 1))
@pytest.mark.parametrize("prefix", ["/data", "~", "$HOME"])
def test_the_cache_is_where_the_official_client_has_it(monkeypatch, first_set, prefix):
    for name in CACHE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name in CACHE_VARIABLES[first_set:]:
        monkeypatch.setenv(name, f"{prefix}/{name.lower()}")
    assert cache_folder() == Path(runpy.run_path(constants.__file__)["HF_HUB_CACHE"])


@pytest.fixture
def ggufs(convert, tmp_path):
    """The folder of a repo with a whole model, a split one in a subfolder, and a projector."""
    convert("repo/m-BF16.gguf", matrix_type="BF16")
    convert("repo/F16/m-F16.gguf", matrix_type="F16", split_max_tensors=12)
    (tmp_path / "repo/mmproj-F16.gguf").write_text("projector")
    return tmp_path / "repo"


F16_PARTS = [f"F16/m-F16-0000{number}-of-00002.gguf" for number in (1, 2)]


@pytest.mark.parametrize(("tag", "files"), [("bf16", ["m-BF16.gguf"]), ("F16", F16_PARTS)])
def test_a_tag_downloads_its_model_alone_and_once(hub, ggufs, tag, files):
    hub.publish(REPO, ggufs)
    checkpoint = open_checkpoint(f"{REPO}:{tag}")
    assert (checkpoint.name, len(checkpoint.weights)) == (f"{REPO}:{tag}", 21)
    assert hub.downloads == files
    unplug(hub)
    script = f"""
import sys
from oploom.formats import open_checkpoint
print(open_checkpoint("{REPO}:{tag.swapcase()}").fingerprint, *sys.modules)
"""
    fingerprint, *modules = subprocess.check_output([sys.executable, "-c", script]).split()
    assert fingerprint.decode() == checkpoint.fingerprint
    assert {b"huggingface_hub", b"httpx", b"gguf"}.isdisjoint(modules)


@pytest.mark.parametrize("suffix", ["", ":Q4_K_M"])
def test_a_repo_lists_its_choices_whatever_is_cached(hub, ggufs, suffix):
    hub.publish(REPO, ggufs)
    open_checkpoint(f"{REPO}:BF16")
    with pytest.raises(CheckpointError, match=rf"{REPO}:TYPE .*: {F16_PARTS[0]}, m-BF16.gguf$"):
        open_checkpoint(REPO + suffix)
    assert hub.downloads == ["m-BF16.gguf"]


def test_the_only_model_of_a_repo_needs_no_tag(hub, ggufs):
    (ggufs / "m-BF16.gguf").unlink()
    hub.publish(REPO, ggufs)
    first = open_checkpoint(REPO)
    assert hub.downloads == F16_PARTS
    unplug(hub)
    assert open_checkpoint(REPO).fingerprint == first.fingerprint


def test_a_repo_with_both_formats_gives_safetensors_unless_tagged(hub, folder, convert):
    hub.publish(REPO, folder)
    with pytest.raises(CheckpointError, match=f"{REPO} has no GGUF model"):
        open_checkpoint(f"{REPO}:F32")
    convert(f"{folder.name}/m-F32.gguf")
    hub.publish(REPO, folder)
    for _ in ("online", "offline"):
        assert open_checkpoint(f"{REPO}:F32").metadata
        assert not open_checkpoint(REPO).metadata
        unplug(hub)


def test_a_gguf_from_the_official_client_is_used_or_completed(hub, ggufs):
    hub.publish(REPO, ggufs)
    for name in ("m-BF16.gguf", F16_PARTS[0]):
        huggingface_hub.hf_hub_download(REPO, name)
    hub.requests.clear()
    open_checkpoint(f"{REPO}:BF16")
    assert hub.requests == []
    open_checkpoint(f"{REPO}:F16")
    assert hub.downloads == ["m-BF16.gguf", *F16_PARTS]


def test_a_gguf_stays_cached_when_another_moves_the_branch(hub, ggufs):
    hub.publish(REPO, ggufs)
    first = open_checkpoint(f"{REPO}:BF16")
    (ggufs / "README.md").write_text("news")
    hub.publish(REPO, ggufs)
    assert first.folder not in open_checkpoint(f"{REPO}:F16").folder.parents
    with pytest.raises(CheckpointError, match="no branch, tag or commit called 'v2'"):
        open_checkpoint(f"{REPO}:BF16", revision="v2")
    unplug(hub)
    assert open_checkpoint(f"{REPO}:BF16").fingerprint == first.fingerprint


def test_a_part_that_the_repo_lacks_is_named_before_any_download(hub, ggufs):
    (ggufs / F16_PARTS[1]).unlink()
    hub.publish(REPO, ggufs)
    with pytest.raises(CheckpointError, match=f"incomplete: it has no {F16_PARTS[1]}"):
        open_checkpoint(f"{REPO}:F16")
    assert hub.downloads == []


def test_a_damaged_gguf_is_mended_by_doing_what_the_error_says(hub, ggufs):
    hub.publish(REPO, ggufs)
    cut_off(open_checkpoint(f"{REPO}:BF16").folder / "m-BF16.gguf", 100)
    with pytest.raises(CheckpointError, match=r"m-BF16\.gguf is incomplete") as error:
        open_checkpoint(f"{REPO}:BF16")
    Path(re.search("Delete (.+) and download", str(error.value))[1]).unlink()
    assert len(open_checkpoint(f"{REPO}:BF16").weights) == 21
