"""Edits to the files of a checkpoint."""

import json
from pathlib import Path


def update_json(path: Path, **entries) -> None:
    path.write_text(json.dumps(json.loads(path.read_bytes()) | entries))


def cut_off(path: Path, missing_bytes: int) -> None:
    path.write_bytes(path.read_bytes()[:-missing_bytes])


def resave(path: Path, encoding: str, newline: str) -> None:
    """Write a text file again as an editor with other settings would."""
    path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline=newline)
