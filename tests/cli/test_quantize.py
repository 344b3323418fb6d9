"""`oploom quantize`, and `oploom eval` of its results and of GGUF files."""

import json

import pytest
from support.checkpoints import CORPUS, save_tiny_llama
from support.gguf_files import save_gguf


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("\n".join(CORPUS * 8), encoding="utf-8-sig", newline="\r\n")
    return path


def test_a_folder_is_made_and_compared_with_its_source(oploom, folder, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = oploom("quantize", "model", "--quant", "int4", "-o", "small", "--text", text)
    assert status == 0 and "KL divergence    0.0" in out and "bits for each weight" in out
    assert "Quantizing: 50%" in err and "The text leaves only" in err

    monkeypatch.chdir(tmp_path / "small")
    command = ["eval", ".", "--text", text, "--json"]
    report = json.loads(oploom(*command).out)
    assert report["reference"] == str(folder) and 0.001 < report["kl_divergence"] < 0.1

    moved = folder.rename(tmp_path / "moved")
    assert "Name the original with --reference" in oploom(*command).error()
    again = json.loads(oploom(*command, "--reference", moved).out)
    assert again["kl_divergence"] == report["kl_divergence"]


def test_the_report_can_be_json(oploom, tiny_llama, tmp_path):
    flags = ["--tokens", 256, "--threads", 1, "--json"]
    report = json.loads(oploom("quantize", tiny_llama, "-o", tmp_path / "out", *flags).out)
    assert report["held_out_tokens"] == 1020 and 0 < report["kl_divergence"] < 0.1


def test_quantize_refuses_in_one_line(oploom, tiny_llama, text, tmp_path):
    command = ["quantize", tiny_llama, "-o", tmp_path / "out"]
    assert "required: -o" in oploom("quantize", tiny_llama).error(status=2)
    assert "bits must be" in oploom(*command, "--bits", "inf").error()
    assert "Cannot read" in oploom(*command, "--text", tmp_path / "absent").error()
    text.write_text("")
    assert "has 0 tokens" in oploom(*command, "--text", text).error()
    assert "already exists" in oploom("quantize", tiny_llama, "-o", tmp_path).error()


def test_eval_says_that_a_gguf_file_is_no_reference_for_itself(oploom, text, tmp_path):
    source = save_tiny_llama(tmp_path / "source", intermediate_size=160)
    command = ["eval", save_gguf(source, tmp_path / "m.gguf", matrix_type="Q4_0"), "--text", text]
    command += ["--json", "--device", "reference"]
    alone, compared = oploom(*command), oploom(*command, "--reference", source)
    assert "does not show" in alone.err and compared.err == ""
    assert json.loads(alone.out)["kl_divergence"] == 0 < json.loads(compared.out)["kl_divergence"]
