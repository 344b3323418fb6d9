"""Find a repo in the Hugging Face cache, without the network or the slow-to-import client."""

import re
from pathlib import Path

from oploom.formats.layout import CONFIG, TOKENIZER, WEIGHT_INDEX, WEIGHTS, read_index

_REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_repo_id(name: str) -> bool:
    return _REPO_ID.fullmatch(name) is not None


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser()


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
    # A download fetches the optional files before these, and each file appears atomically.
    if not (folder / CONFIG).is_file() or not (folder / TOKENIZER).is_file():
        return False
    if (folder / WEIGHTS).is_file():
        return True
    has_index = (folder / WEIGHT_INDEX).is_file()
    return has_index and all((folder / shard).is_file() for shard in read_index(folder))
