"""The GPU command, shrunk until the interpreter can run it."""

import json

import gpu
import gpu_checks
import pytest
import seeded_models
from workloads import Workload

from oploom.devices.cuda.kernels.activations import Scaling
from oploom.errors import OploomError
from oploom.testing.shapes import LLAMA_1B

TINY = LLAMA_1B | {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 256,
}


@pytest.fixture
def results(tmp_path, monkeypatch):
    path = tmp_path / "results.json"
    arguments = ["--json", str(path), "--rounds", "1", "--quant", "none"]
    monkeypatch.setattr("sys.argv", ["gpu.py", *arguments])
    monkeypatch.setenv("OPLOOM_CACHE_GB", "1")  # So that the command's own setting is undone.
    return path


@pytest.mark.slow
def test_it_times_oploom_and_the_peer_and_writes_their_figures(results, monkeypatch, capsys):
    decode = Workload("decode", 2)
    monkeypatch.setattr(gpu, "conformance", lambda: {"Silu": ""})
    monkeypatch.setattr(gpu, "MODELS", {"1B": TINY})
    monkeypatch.setattr(gpu, "DECODE", decode)
    monkeypatch.setattr(gpu, "WORKLOADS", [decode, Workload("prefill", 8)])
    monkeypatch.setattr(seeded_models, "CONTEXT", 64)
    gpu.main()
    figures = json.loads(results.read_text())["figures"]
    assert [(each["engine"], each["work"]) for each in figures] == [
        ("none", "decode 2"),
        ("none", "prefill 8"),
        (gpu.PEER, "decode 2"),
    ]
    assert figures[1]["tokens_per_s"] > 0 and gpu.PEER in capsys.readouterr().out


def test_a_check_that_fails_is_recorded_and_stops_it(results, monkeypatch):
    monkeypatch.setattr("oploom.testing.check_operator", lambda *arguments: 1 / 0)
    monkeypatch.setattr(gpu, "conformance", lambda: {"Silu": gpu_checks.fault_of("Silu")})
    with pytest.raises(OploomError, match="Silu"):
        gpu.main()
    assert "ZeroDivisionError" in json.loads(results.read_text())["conformance"]["Silu"]


@pytest.mark.slow
def test_the_check_of_a_model_passes_only_a_right_one(monkeypatch):
    monkeypatch.setattr(gpu_checks, "STEP_TOKENS", [5, 1])
    gpu_checks.check_model("int4", TINY)
    gpu_checks.check_model("none", TINY)
    monkeypatch.setattr("oploom.devices.cuda.linear.Scaling", lambda *parts: Scaling())
    with pytest.raises(AssertionError, match="A step of 5 tokens"):
        gpu_checks.check_model("none", TINY)
