"""Usage errors, `oploom bench`, `oploom eval` and `oploom cache`."""

import json
import subprocess
import sys

import pytest
from support.checkpoints import CORPUS, save_tiny_llama

from oploom.api import Delta, Usage
from oploom.cli import speed
from oploom.devices.cpu.limits import Limits
from oploom.host import disk_cache


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: command"),
        (["fly"], "invalid choice: 'fly'"),
        (["run", "--fast"], "--fast"),
        (["run", "--threads", "0"], "--threads: must be at least 1"),
        (["run", "--max-tokens", "few"], "--max-tokens: invalid int value"),
        (["run", "--logit-bias", "{"], "--logit-bias: not valid JSON"),
        (["bench"], "required: MODEL"),
        (["eval", "./model"], "required: --text"),
        (["cache", "burn"], "invalid choice"),
    ],
)
def test_a_usage_error_is_one_line(oploom, arguments, message):
    assert message in oploom(*arguments).error(status=2)


@pytest.mark.parametrize("command", ["run", "bench", "quantize", "eval", "inspect", "cache"])
def test_each_command_has_help(oploom, command):
    status, out, _ = oploom(command, "--help")
    assert status == 0 and out.startswith(f"usage: oploom {command}")


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "oploom", *arguments]
    done = subprocess.run(command, input="", capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_slow_imports_wait_until_they_are_needed(tiny_llama):
    never = {"torch", "transformers", "huggingface_hub", "rich"}
    runtime = {"numpy", "llvmlite", "tokenizers", "jinja2"}
    assert imported_by("--help") & (never | runtime) == set()
    assert imported_by("run", tiny_llama, "-p", "Hi", "--max-tokens", "1") & never == set()


def test_speed_counts_the_first_delta_as_prefill(monkeypatch):
    monkeypatch.setattr(speed, "perf_counter", iter([10, 12, 12.25, 12.5]).__next__)
    deltas = [Delta("a", [5]), Delta("b", [6]), Delta("c", [7], None, "length", Usage(100, 3))]
    line = "prompt: 100 tokens, 50 tokens/s; reply: 3 tokens, 4.0 tokens/s"
    assert str(speed.read_timed(deltas)) == line


@pytest.fixture
def known_limits(monkeypatch):
    limits = Limits(read_gb_per_s=20.0, int8_gops=1000.0)
    monkeypatch.setattr("oploom.devices.cpu.limits.measure_limits", lambda threads: limits)


def test_bench_sets_its_speeds_beside_the_limits(oploom, model, tiny_llama, known_limits):
    command = ["bench", tiny_llama, "--context", 64, "--rounds", 2, "--threads", 1]
    report = json.loads(oploom(*command, "--json").out)
    prefill, decode = report["prefill"], report["decode"]
    assert (report["quant"], report["threads"]) == ("int8", 1)
    assert (prefill["tokens"], decode["tokens"]) == (64, 62)
    operations = prefill["tokens_per_s"] * model.runner.linear_ops_per_token
    assert 0 < prefill["share_of_limit"] == pytest.approx(operations / 1000e9)
    streamed = decode["tokens_per_s"] * model.runner.weight_bytes
    assert 0 < decode["share_of_limit"] == pytest.approx(streamed / 20e9)

    *_, prefill_row, decode_row = oploom(*command, "--decode-tokens", 5).out.splitlines()
    assert prefill_row.split()[:2] == ["prefill", "64"] and "1,000.0 GOPS" in prefill_row
    assert decode_row.split()[:2] == ["decode", "5"] and "20.0 GB/s" in decode_row


@pytest.mark.parametrize("flag", ["--prompt-tokens", "--decode-tokens"])
def test_bench_refuses_more_than_the_context_holds(oploom, tiny_llama, flag):
    assert "holds 64" in oploom("bench", tiny_llama, "--context", 64, flag, 10**12).error()


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(" ".join(CORPUS))
    return path


def test_eval_compares_with_the_unquantized_model(oploom, model, tiny_llama, text):
    status, out, err = oploom("eval", tiny_llama, "--text", text, "--json")
    report = json.loads(out)
    assert (status, err, report["quant"]) == (0, "", "int8")
    assert report["tokens"] == len(model.tokenize(text.read_text())) - 1
    assert 0 < report["kl_divergence"] < 0.01
    assert report["perplexity"] == pytest.approx(report["reference_perplexity"], rel=0.02)


def test_eval_of_a_model_against_itself_is_exact(oploom, tiny_llama, text):
    flags = ["--quant", "none", "--reference", tiny_llama, "--window", 10, "--max-tokens", 30]
    _, out, err = oploom("eval", tiny_llama, "--text", text, *flags)
    assert "27 tokens predicted, in windows of 10" in out
    assert "KL divergence         0.000000\ntop-1 agreement       100.00%\n" in out
    assert "only the start of the text" in err


def test_eval_refuses_what_it_cannot_score(oploom, tiny_llama, text, tmp_path):
    command = ["eval", tiny_llama, "--text", text]
    other = save_tiny_llama(tmp_path / "other", vocab_size=400)
    assert "different vocabularies" in oploom(*command, "--reference", other).error()
    assert "does not fit the context" in oploom(*command, "--window", 2000).error()
    text.write_text("")
    assert "too short" in oploom(*command, "--max-tokens", 10**30).error()
    text.write_bytes(b"caf\xe9 au lait")
    assert "not Unicode text" in oploom(*command).error()
    text.unlink()
    assert "Cannot read" in oploom(*command).error()


def test_cache_lists_and_clears(oploom, tmp_path, monkeypatch):
    monkeypatch.setenv("OPLOOM_CACHE", str(tmp_path / "cache"))
    assert oploom("cache").out.startswith("0 bytes of at most")
    disk_cache.fetch("weights", "key", "[a model]", lambda: [bytes(2_000_000)])

    _, row, total = oploom("cache").out.splitlines()
    assert row.split()[:3] == ["weights", "[a", "model]"] and row.endswith("2.0 MB")
    assert total.startswith("2.0 MB of at most") and total.endswith(str(tmp_path / "cache"))
    assert oploom("cache", "clear").out.startswith("Freed 2.0 MB")
    assert disk_cache.entries() == []

    monkeypatch.setenv("OPLOOM_CACHE_GB", "lots")
    assert "OPLOOM_CACHE_GB" in oploom("cache", "list").error()
