import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from support.gguf_tokenizers import metadata_of
from support.sentencepiece_style import save_sentencepiece_style
from transformers import AutoTokenizer

from oploom.text import Tokenizer

GGUF_FIELDS = {"gguf-gpt2": {"pre": "gpt-2"}, "gguf-llama": {"add_space_prefix": False}}


@pytest.fixture(
    scope="session", params=["byte-level", "metaspace", "legacy", "smollm2", *GGUF_FIELDS]
)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def each_folder(kind, tiny_llama, tmp_path_factory):
    """A checkpoint folder for each kind of tokenizer."""
    match kind:
        case "byte-level" | "gguf-gpt2":
            return tiny_llama
        case "gguf-llama":
            return save_sentencepiece_style(tmp_path_factory.mktemp(kind), add_prefix_space=False)
        case "metaspace":
            return save_sentencepiece_style(tmp_path_factory.mktemp("metaspace"))
        case "legacy":
            folder = tmp_path_factory.mktemp("legacy")
            return save_sentencepiece_style(folder, spaces="normalizer", legacy=True)
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="*.json"))


@pytest.fixture(scope="session")
def tokenizer(kind, each_folder, oracle):
    if kind in GGUF_FIELDS:
        return Tokenizer.from_gguf(metadata_of(oracle, **GGUF_FIELDS[kind]), "model.gguf")
    return Tokenizer.from_folder(each_folder)


@pytest.fixture(scope="session")
def oracle(each_folder):
    return AutoTokenizer.from_pretrained(each_folder)


@pytest.fixture
def folder(tiny_llama, tmp_path):
    """A copy of the tiny Llama's byte-level tokenizer and ChatML template, to change."""
    weights = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(tiny_llama, tmp_path / "model", ignore=weights)
