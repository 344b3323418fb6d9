"""Every kernel compiles for real cards at the shapes of an 8B model, and fits them."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import support.files

PROGRAM = support.files.__file__.replace("files.py", "cuda_compiler.py")
HOT = {"multiply_row", "multiply_rows", "finish", "_attend", "_merge", "_convert", "_rotate"}


def compiled(capability, works, streams, cache):
    hidden = os.environ.keys() - {"TRITON_INTERPRET"}
    environment = {name: os.environ[name] for name in hidden}
    environment |= {"TRITON_CACHE_DIR": str(cache), "OPLOOM_CACHE_GB": "0", "STREAMS": streams}
    command = [sys.executable, PROGRAM, str(capability), *works]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("capabilities", "works", "streams"),
    [
        ((80, 90), ["operators", "none", "int4"], "1 64"),
        slow((86,), ["operators", "none", "int4"], "1 5 64"),
        slow((80, 90), ["none", "int4", "float16", "float32"], "1 5 24 128"),
        slow((80, 90), ["Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"], "1 5"),
    ],
    ids=str,
)
def test_kernels_fit_shared_memory_and_hot_ones_do_not_spill(
    capabilities, works, streams, tmp_path
):
    with ThreadPoolExecutor() as pool:
        cards = list(pool.map(lambda each: compiled(each, works, streams, tmp_path), capabilities))
    for kernels in cards:
        assert {kernel["name"] for kernel in kernels} >= {
            "multiply_row",
            "multiply_rows",
            "_attend",
        }
        assert [kernel for kernel in kernels if kernel["shared"] > kernel["limit"]] == []
        assert [kernel for kernel in kernels if kernel["spilled"] and kernel["name"] in HOT] == []
