import json
import shlex
import sys

import pytest
from engines import Engine
from rounds import Round, run_rounds
from standings import standing
from workloads import Workload

FAKE_LLAMA_BENCH = """
import json, sys
if "--help" in sys.argv:
    sys.exit()
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
assert flags["-t"] == "2", "wrong thread count"
tests = [int(n) for n in [*flags["-p"].split(","), flags["-n"]] if n != "0"]
speed = float(flags["--speed"]) / int(open(flags["-m"]).read())
print(json.dumps([{"samples_ns": [n / speed * 1e9] * int(flags["-r"])} for n in tests]))
"""


@pytest.fixture
def peer(tmp_path):
    script = tmp_path / "llama bench.py"
    script.write_text(FAKE_LLAMA_BENCH)
    return lambda label, speed: [
        "--llama-bench",
        label,
        shlex.join([sys.executable, str(script), "--speed", str(speed)]),
    ]


@pytest.fixture
def gguf(tmp_path):
    def write(bytes_per_weight):
        path = tmp_path / f"{bytes_per_weight}.gguf"
        path.write_text(str(bytes_per_weight))
        return path

    return write


def test_each_precision_gets_a_table_from_its_own_file(benchmark_command, peer, gguf):
    done = benchmark_command(
        "compare.py",
        *["--quant", "int8", "none", "--gguf", gguf(1), gguf(2), "--threads", 2, "--rounds", 1],
        *peer("slow", 100),
        *peer("fast", 400),
    )
    assert done.returncode == 0, done.stderr
    int8, none = done.stdout.split("2.gguf")
    assert "| Tokens/s | prefill 512 | prefill 4096 | decode 64 |" in int8
    assert "| slow |" + " 100.0 (0.25x) |" * 3 in int8
    assert "| fast |" + " 200.0 (1.00x) |" * 3 in none


def test_oploom_is_timed_beside_a_peer(benchmark_command, peer, gguf, tiny_llama, tmp_path):
    done = benchmark_command(
        "compare.py",
        *[tiny_llama, "--gguf", gguf(1), "--threads", 2, "--rounds", 1, "--prefill", 33],
        *["--decode", 200, "--json", tmp_path / "figures.json", *peer("peer", 10)],
    )
    assert done.returncode == 0, done.stderr
    standings = json.loads((tmp_path / "figures.json").read_text())["int8"]["standings"]
    assert [each["workload"] for each in standings] == ["prefill 33", "decode 200"]
    for each in standings:
        assert each["oploom_share_of_limit"] > 0
        ratio = each["ratios_to_fastest_peer"]["oploom"]
        assert ratio == pytest.approx(each["speeds"]["oploom"] / 10)


def test_mistakes_get_a_message_and_no_traceback(benchmark_command, peer, gguf, tmp_path):
    for arguments, message in [
        ([], "nothing to time"),
        (peer("a", 1), "one --gguf file for each --quant"),
        (["--gguf", tmp_path / "absent.gguf", *peer("a", 1)], "no file"),
        (["--gguf", gguf(1), *peer("a", 1), *peer("a", 2)], "label of its own"),
        (["--gguf", gguf(1), "--llama-bench", "a", tmp_path / "absent-bench"], "absent-bench"),
        (["--gguf", gguf(1), "--threads", 3, "--rounds", 0], "above zero"),
    ]:
        done = benchmark_command("compare.py", *arguments)
        assert done.returncode != 0
        assert message in done.stderr
        assert "Traceback" not in done.stderr


def test_a_failing_peer_ends_the_run_with_its_own_words(benchmark_command, peer, gguf):
    done = benchmark_command("compare.py", "--gguf", gguf(1), "--threads", 3, *peer("a", 1))
    assert done.returncode != 0
    assert "wrong thread count" in done.stderr


def test_rounds_interleave_and_rotate():
    turns = []

    class Slow:
        def __init__(self, label):
            self.label = label

        def seconds(self, workload, repeats):
            turns.append(self.label)
            return [10.0] * repeats

    rounds = run_rounds({label: Slow(label) for label in "abc"}, [Workload("decode", 50)], 3)
    assert "".join(turns) == "abc" + "bca" + "cab"
    assert [each.speeds["decode 50"] for each in rounds] == [dict.fromkeys("abc", 5.0)] * 3


def test_ratios_are_of_medians_and_to_the_fastest_peer():
    rounds = [
        Round({"decode 8": {"oploom": ours, "a": a, "b": b}}, {"decode": 120})
        for ours, a, b in [(60, 10, 30), (1, 900, 31), (61, 15, 29)]
    ]
    result = standing(Workload("decode", 8), rounds)
    assert result.ratios_to_fastest_peer == {"oploom": 2, "a": 0.5, "b": 1}
    assert result.oploom_share_of_limit == 0.5


def test_engines_are_timed_on_fresh_prompts_and_decode_steps_alone(monkeypatch):
    class Clockwork(Engine):
        """Takes a second for each prompt token, and ten for each step after the first token."""

        def __init__(self):
            self.now, self.prompts = 0, []

        def generate(self, prompts, new_tokens):
            self.prompts += map(tuple, prompts)
            self.now += sum(map(len, prompts)) + 10 * (new_tokens - 1)
            return len(prompts) * new_tokens

    engine = Clockwork()
    monkeypatch.setattr("engines.time.perf_counter", lambda: engine.now)
    assert engine.seconds(Workload("prefill", 64), 2) == [64, 64]
    assert engine.seconds(Workload("decode", 7), 2) == [70, 70]
    assert engine.seconds(Workload("batch", 7, streams=4, untimed_prompt_tokens=9), 1) == [70]
    assert len({prompt[:4] for prompt in engine.prompts}) == len(engine.prompts)
