"""The Qwen3 example, registered by a call and installed as a package of its own."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.checkpoints import TINY_LLAMA, VOCAB_SIZE, _randomize, transformers_logits
from support.extensions import EXAMPLES, example

import oploom
from oploom.errors import UnsupportedModelError

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=70).tolist()
plugin = example("qwen3_plugin/oploom_qwen3.py")


@pytest.fixture(scope="module")
def tiny_qwen3(tiny_llama, tmp_path_factory):
    import transformers

    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("qwen3") / "tiny")
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**TINY_LLAMA, head_dim=24))
    _randomize(model, seed=0)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that pip has installed the example into."""
    root = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLES / "qwen3_plugin", root / "source")  # Building litters it.
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    python("-m", "pip", "install", *offline, "--target", root / "site", source)
    return root / "site"


def python(*arguments, path=()):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr
    return done


def test_logits_match_transformers(tiny_qwen3):
    with pytest.raises(UnsupportedModelError, match="qwen3"):
        oploom.load(tiny_qwen3)
    plugin.register()
    expected = transformers_logits(tiny_qwen3, TOKENS)
    with oploom.load(tiny_qwen3, device="reference") as model:
        np.testing.assert_allclose(model.logits(TOKENS), expected, atol=1e-4)
    with oploom.load(tiny_qwen3, quant="none") as model:
        np.testing.assert_allclose(model.logits(TOKENS), expected, atol=5e-3)
    with oploom.load(tiny_qwen3) as model:
        assert np.abs(model.logits(TOKENS) - expected).mean() < 0.05 * expected.std()


def test_a_sliding_window_is_refused(tiny_qwen3, tmp_path):
    plugin.register()
    path = shutil.copytree(tiny_qwen3, tmp_path / "copy") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"use_sliding_window": True}))
    with pytest.raises(UnsupportedModelError, match="use_sliding_window"):
        oploom.load(path.parent)


def test_the_installed_package_needs_no_import(site, tiny_qwen3, tmp_path):
    script = (
        "import sys, numpy, oploom\n"
        f"numpy.save(sys.argv[2], oploom.load(sys.argv[1], quant='none').logits({TOKENS}))"
    )
    python("-c", script, tiny_qwen3, tmp_path / "logits.npy", path=[site])
    expected = transformers_logits(tiny_qwen3, TOKENS)
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), expected, atol=5e-3)


def test_the_command_finds_it_and_outlives_a_broken_plugin(site, tiny_qwen3, tmp_path):
    (broken := tmp_path / "broken-1.dist-info").mkdir()
    (broken / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text("[oploom.plugins]\nbroken = no_such_module:f\n")
    options = ["-p", "Hello", "--temperature", "0", "--max-tokens", "6", "--json"]
    done = python("-m", "oploom", "run", tiny_qwen3, *options, path=[tmp_path, site])
    assert "Plug-in broken failed" in done.stderr and "Traceback" not in done.stderr
    plugin.register()
    with oploom.load(tiny_qwen3) as model:
        reply = model.chat([{"role": "user", "content": "Hello"}], temperature=0, max_tokens=6)
    assert json.loads(done.stdout)["token_ids"] == list(reply.token_ids)
