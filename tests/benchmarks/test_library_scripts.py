"""The benchmarks of operators and plans run, and compare like with like."""

import pytest


def test_operators_are_timed_beside_pytorch(benchmark_command):
    done = benchmark_command("operators.py", "--rounds", 1, "--only", "SoftMax", "CatDirectBatch")
    assert done.returncode == 0, done.stderr
    names = [line.split("|")[1].strip() for line in done.stdout.splitlines()[2:]]
    assert names == ["CatDirectBatch", "SoftMax", "Geometric mean"]


@pytest.mark.slow
def test_all_32_operators_agree_with_their_pytorch_code(benchmark_command):
    done = benchmark_command("operators.py", "--rounds", 1)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == 2 + 32 + 1


@pytest.mark.slow
def test_plans_are_timed(benchmark_command):
    done = benchmark_command("plans.py", "--rounds", 1)
    assert done.returncode == 0, done.stderr
    assert "Each node" in done.stdout and "256 after 0" in done.stdout
