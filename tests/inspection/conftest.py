import pytest
from support.checkpoints import save_tiny_llama

import oploom
from oploom.devices.cpu.limits import Limits
from oploom.inspection import inspect_model


@pytest.fixture(scope="session")
def limits():
    return Limits(read_gb_per_s=20.0, int8_gops=200.0)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = save_tiny_llama(tmp_path_factory.mktemp("four-layers"), num_hidden_layers=4)
    with oploom.load(folder, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def report(model, limits):
    return inspect_model(model, prompt_tokens=100, past_tokens=30, rounds=3, limits=limits)
