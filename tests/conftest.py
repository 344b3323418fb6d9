"""Fixtures that every test may use."""

import os
import sys

import pytest

# Triton is built for Linux only.
collect_ignore = [] if sys.platform == "linux" else ["cuda", "benchmarks/test_gpu.py"]

# Both are read once, so they are set before any test. Hiding GPUs keeps "auto" on the CPU.
if not os.environ.get("OPLOOM_TEST_GPU"):
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's own oploom cache."""
    folder = tmp_path_factory.mktemp("oploom-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPLOOM_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a tiny float32 Llama. It is shared, so copy it before changing it."""
    from support.checkpoints import save_tiny_llama  # It imports Triton, which must come later.

    return save_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))
