import pytest

import oploom


@pytest.fixture(scope="session")
def quantized(tiny_llama, tmp_path_factory):
    """The report on the tiny Llama's quantized folder, which is shared: copy it to change it."""
    return oploom.quantize(tiny_llama, tmp_path_factory.mktemp("quantized") / "model", tokens=2048)
