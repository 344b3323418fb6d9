import pytest

from oploom.devices import find_device


@pytest.fixture(scope="session")
def cuda():
    return find_device("cuda")
