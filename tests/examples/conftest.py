import pytest
from support.extensions import private_registries


@pytest.fixture(autouse=True)
def registries():
    with private_registries():
        yield
