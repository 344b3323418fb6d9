"""Find a repo in the Hugging Face cache, without the network or the slow-to-import client."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from oploom.errors import CheckpointError
from oploom.formats.gguf.filenames import choose_model, part_names
from oploom.formats.layout import (
    CONFIG,
    TOKENIZER,
    WEIGHT_INDEX,
    WEIGHTS,
    is_gguf_listing,
    optional_files,
    read_index,
)

_REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_repo_id(name: str) -> bool:
    return _REPO_ID.fullmatch(name) is not None


def cache_folder() -> Path:
    """Where every Hugging Face client keeps its downloads."""
    home = os.getenv("HF_HOME") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(folder)).expanduser()


def cached_model(repo: str, revision: str | None, tag: str) -> Path | None:
    """The folder or the GGUF file of a finished download, if there is one."""
    with suppress(OSError, ValueError):
        folder = _snapshot(repo, revision)
        if not tag and _is_complete(folder):
            return folder
        if path := _gguf_in(folder, tag):
            return path
    with suppress(OSError, ValueError):
        path = _storage(repo) / _choice_record(repo, revision, tag).read_text(encoding="utf-8")
        if _has_all_parts(path):
            return path
    return None


def record_choice(repo: str, revision: str | None, tag: str, path: Path) -> None:
    """Note which GGUF file a name meant.

    The cache may not show that a file was the repo's only one, and loses sight of it when the
    download of another moves the branch.
    """
    record = _choice_record(repo, revision, tag)
    with suppress(OSError, ValueError):  # Without the record, the Hub is asked again.
        record.parent.mkdir(exist_ok=True)
        record.write_text(path.relative_to(_storage(repo)).as_posix(), encoding="utf-8")


def _storage(repo: str) -> Path:
    return cache_folder() / "--".join(["models", *repo.split("/")])


def _choice_record(repo: str, revision: str | None, tag: str) -> Path:
    return _storage(repo) / "oploom" / quote(f"{revision or 'main'}:{tag.lower()}", safe="")


def _snapshot(repo: str, revision: str | None) -> Path:
    commit = revision or "main"
    if not _COMMIT.fullmatch(commit):
        commit = (_storage(repo) / "refs" / commit).read_text(encoding="ascii").strip()
    return _storage(repo) / "snapshots" / commit


def _gguf_in(folder: Path, tag: str) -> Path | None:
    files = _recorded_listing(folder)
    if tag and not files:
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    if tag or is_gguf_listing(files):
        with suppress(CheckpointError):  # The Hub may have more files by now.
            if _has_all_parts(path := folder / choose_model(folder.name, files, tag)):
                return path
    return None


def _has_all_parts(path: Path) -> bool:
    return all(path.with_name(name).is_file() for name in part_names(path.name))


def _is_complete(folder: Path) -> bool:
    # Our download fetches the optional files before the others, and each appears atomically.
    needed = [CONFIG, TOKENIZER, *optional_files(_recorded_listing(folder))]
    if not all((folder / file).is_file() for file in needed):
        return False
    if (folder / WEIGHTS).is_file():
        return True
    has_index = (folder / WEIGHT_INDEX).is_file()
    return has_index and all((folder / shard).is_file() for shard in read_index(folder))


def _recorded_listing(folder: Path) -> list[str]:
    """The repo's files, if known. `hf download` records them all, even when it fetches a few."""
    try:
        record = (folder.parents[1] / "trees" / f"{folder.name}.json").read_bytes()
        return list(json.loads(record)["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return []
