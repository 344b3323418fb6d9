import shutil

import pytest
from support.checkpoints import save_tiny_llama
from support.gguf_files import save_gguf


@pytest.fixture
def folder(tiny_llama, tmp_path):
    """A copy of the tiny Llama, to change."""
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture
def convert(tiny_llama, tmp_path):
    """Writes the tiny Llama as GGUF, with the options of `save_gguf`."""
    return lambda name="m.gguf", **options: save_gguf(tiny_llama, tmp_path / name, **options)


@pytest.fixture(scope="session")
def sharded_llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("sharded"), max_shard_size="400KB")


@pytest.fixture
def sharded(sharded_llama, tmp_path):
    """A copy of the same model in several files, to change."""
    return shutil.copytree(sharded_llama, tmp_path / "sharded")
