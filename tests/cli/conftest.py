import shutil
import sys
from typing import NamedTuple

import pytest
from api.edits import edit_json

from oploom.api import load
from oploom.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def error(self, status=1):
        """The message of a command that failed as all must: one line, and no output."""
        assert (self.status, self.out) == (status, "")
        (line,) = self.err.splitlines()
        assert line.startswith("error: ")
        return line


@pytest.fixture
def oploom(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, which spares each test a start-up."""

    def run(*arguments, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin)
        capsys.readouterr()
        with (tmp_path / "stdin").open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            try:
                status = main(list(map(str, arguments)))
            except SystemExit as exit:
                status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def model(tiny_llama):
    with load(tiny_llama) as loaded:
        yield loaded


@pytest.fixture
def folder(tiny_llama, tmp_path):
    """A copy of the tiny checkpoint, for a test to change."""
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture
def long_winded(folder):
    """Arguments for a reply that outgrows any pipe's buffer, so it cannot end unread."""
    edit_json(folder / "config.json", max_position_embeddings=1 << 16)
    return [folder, "--ignore-eos"]
