import subprocess
import sys

import pytest
from footprint import watch_footprint
from startup import kv_bytes_per_token

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory maps")

MB = 10**6
HOLD_MEMORY = """
import mmap, sys, time
private, shared = b"x" * 30_000_000, mmap.mmap(-1, 40_000_000)
shared[::4096] = shared[::4096]
files = [open(path, "rb") for path in sys.argv[1:]]
mappings = [mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) for file in files]
touched = [mapping[::4096] for mapping in mappings]
time.sleep(0.5)
"""


def test_the_footprint_counts_packed_weights_but_not_the_checkpoint(tmp_path):
    files = {"cache/weights": 50 * MB, "blobs/source": 60 * MB, "lib/library": 70 * MB}
    for name, size in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(bytes(size))
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.safetensors").symlink_to(tmp_path / "blobs/source")

    with subprocess.Popen([sys.executable, "-c", HOLD_MEMORY, *files], cwd=tmp_path) as process:
        peak = watch_footprint(process, tmp_path / "cache", tmp_path / "snapshot")

    interpreter = 25 * MB
    assert 0 < peak.own - (30 + 40 + 50) * MB < interpreter
    assert 0 < peak.with_libraries - peak.own - 70 * MB < interpreter


def test_kv_size_follows_the_key_value_heads():
    config = {"hidden_size": 576, "num_attention_heads": 9, "num_hidden_layers": 30}
    assert kv_bytes_per_token(config | {"num_key_value_heads": 3}) == 23_040
    assert kv_bytes_per_token(config | {"head_dim": 128}) == 138_240


def test_the_command_is_measured_cold_and_warm(benchmark_command, tiny_llama):
    done = benchmark_command("startup.py", tiny_llama, "--rounds", 1, "--words", 20)
    assert done.returncode == 0, done.stderr
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if "cache" in line]
    assert [row[0] for row in rows] == ["cold cache", "warm cache"] * 2
    assert all(float(row[1]) > 0 for row in rows)
    assert [row[-1] for row in rows[2:]] == ["yes", "yes"]


def test_a_missing_model_gets_a_message(benchmark_command, tmp_path):
    done = benchmark_command("startup.py", tmp_path / "absent")
    assert done.returncode != 0
    assert "absent" in done.stderr
    assert "Traceback" not in done.stderr
