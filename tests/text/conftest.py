import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from support.sentencepiece_style import save_sentencepiece_style
from transformers import AutoTokenizer

from oploom.text import Tokenizer


@pytest.fixture(scope="session", params=["byte-level", "metaspace", "legacy", "smollm2"])
def each_folder(request, tiny_llama, tmp_path_factory):
    """A checkpoint folder for each kind of tokenizer."""
    match request.param:
        case "byte-level":
            return tiny_llama
        case "metaspace":
            return save_sentencepiece_style(tmp_path_factory.mktemp("metaspace"))
        case "legacy":
            folder = tmp_path_factory.mktemp("legacy")
            return save_sentencepiece_style(folder, spaces="normalizer", legacy=True)
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="*.json"))


@pytest.fixture(scope="session")
def tokenizer(each_folder):
    return Tokenizer.from_folder(each_folder)


@pytest.fixture(scope="session")
def oracle(each_folder):
    return AutoTokenizer.from_pretrained(each_folder)


@pytest.fixture
def folder(tiny_llama, tmp_path):
    """A copy of the tiny Llama's byte-level tokenizer and ChatML template, to change."""
    weights = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(tiny_llama, tmp_path / "model", ignore=weights)
