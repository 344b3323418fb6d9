import shutil

import pytest

from oploom.api import load


@pytest.fixture(scope="module")
def model(tiny_llama):
    with load(tiny_llama, quant="none") as loaded:
        yield loaded


@pytest.fixture
def folder(tiny_llama, tmp_path):
    """A copy of the tiny checkpoint, for a test to change."""
    return shutil.copytree(tiny_llama, tmp_path / "model")
