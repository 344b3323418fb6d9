import shlex
import sys

import pytest

# Each step takes 10 ms, however many streams it has.
FAKE_BATCHED_BENCH = """
import sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
prompt, steps = int(flags["-npp"]), int(flags["-ntg"])
print("main: n_kv_max = 1\\n\\n|    PP |   TG |  B |  T_PP s |  T_TG s |\\n|---|---|---|---|---|")
for streams in map(int, flags["-npl"].split(",")):
    if streams * (prompt + steps) <= int(flags["-c"]):
        print(f"| {prompt} | {steps} | {streams} | 9.000 | {steps / 100:.3f} |")
"""


def test_streams_are_timed_beside_a_peer(benchmark_command, table_rows, tiny_llama, tmp_path):
    script = tmp_path / "bench.py"
    script.write_text(FAKE_BATCHED_BENCH)
    done = benchmark_command(
        "batching.py",
        *[tiny_llama, "--threads", 1, "--rounds", 1, "--streams", 1, 3, "--steps", 300],
        *["--gguf", script, "--llama-batched-bench", "peer"],
        shlex.join([sys.executable, str(script)]),
    )
    assert done.returncode == 0, done.stderr
    rows = table_rows(done.stdout)
    assert rows["Tokens/s"] == ["1 at once", "3 at once"]
    assert rows["peer"] == ["100.0 (1.00x)", "300.0 (1.00x)"]
    one, three = (float(cell.split()[0].replace(",", "")) for cell in rows["oploom"])
    gain = float(rows["oploom against its 1 at once"][1].removesuffix("x"))
    assert gain == pytest.approx(three / one, abs=0.02)


def test_long_contexts_and_cached_prefixes_are_timed(benchmark_command, table_rows, tiny_llama):
    done = benchmark_command(
        "long_context.py",
        *[tiny_llama, "--threads", 1, "--rounds", 1, "--context", 200, "--prefix", 128],
    )
    assert done.returncode == 0, done.stderr
    rows = table_rows(done.stdout)
    assert rows["200"][-1].endswith("%")
    assert 128 <= int(rows["128 + 20"][0]) < 128 + 20


def test_the_time_outside_the_model_is_a_part_of_a_step(benchmark_command, table_rows, tiny_llama):
    done = benchmark_command(
        "overhead.py", tiny_llama, "--threads", 1, "--rounds", 1, "--streams", 2, "--steps", 20
    )
    assert done.returncode == 0, done.stderr
    step, outside, _ = table_rows(done.stdout)["Top-p and penalties, 2 at once"]
    assert 0 < int(outside.replace(",", "")) < int(step.replace(",", ""))
