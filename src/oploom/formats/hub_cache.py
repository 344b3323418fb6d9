"""Find a repo in the Hugging Face cache, without the network or the slow-to-import client."""

import json
import os
import re
from pathlib import Path

from oploom.formats.layout import (
    CONFIG,
    TOKENIZER,
    WEIGHT_INDEX,
    WEIGHTS,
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


def cached_snapshot(repo: str, revision: str | None) -> Path | None:
    """The folder of a finished download, if there is one."""
    storage = cache_folder() / "--".join(["models", *repo.split("/")])
    commit = revision or "main"
    try:
        if not _COMMIT.fullmatch(commit):
            commit = (storage / "refs" / commit).read_text(encoding="ascii").strip()
        folder = storage / "snapshots" / commit
        return folder if _is_complete(folder) else None
    except (OSError, ValueError):
        return None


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
