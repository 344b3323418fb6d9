import gc

import pytest
from support.extensions import CountingSimulator, private_registries


@pytest.fixture(autouse=True)
def registries():
    with private_registries():
        yield


@pytest.fixture
def sim():
    """The collector is off, as device memory must not wait for it."""
    gc.disable()
    yield CountingSimulator()
    gc.enable()
