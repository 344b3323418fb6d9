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


@pytest.fixture
def table_rows():
    def parse(text):
        """The cells of each row of the Markdown tables, by its first cell."""
        lines = [line for line in text.splitlines() if line.startswith("|")]
        rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
        return {first: rest for first, *rest in rows}

    return parse
