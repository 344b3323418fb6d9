"""The benchmarks are scripts, which import each other from their own folder."""

import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "benchmarks"
sys.path.append(str(FOLDER))


@pytest.fixture
def benchmark_command():
    def run(script, *arguments):
        command = [sys.executable, FOLDER / script, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    return run
