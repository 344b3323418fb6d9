"""From the name of a model to its folder or its GGUF file."""

import os
from collections.abc import Callable
from pathlib import Path

from oploom.errors import CheckpointError
from oploom.formats.gguf.filenames import choose_model, is_gguf_name
from oploom.formats.gguf.header import MAGIC
from oploom.formats.hub_cache import cached_model, is_repo_id
from oploom.formats.layout import CONFIG, check_listing, is_gguf_listing


def locate(
    model: str | os.PathLike[str], revision: str | None, on_config: Callable[[Path], object]
) -> Path:
    """A repo is downloaded if need be; `on_config` then gets its folder before its weights."""
    if not isinstance(model, str | os.PathLike) or model == "":
        raise CheckpointError(
            f"A model is a GGUF file, a Hugging Face repo id or a folder, not {model!r}."
        )
    if revision is not None and not (isinstance(revision, str) and revision):
        raise CheckpointError(f"A revision is a branch, a tag or a commit, not {revision!r}.")
    name = os.fspath(model)
    try:
        path = _on_disk(name)
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"Cannot read {name}: {error}") from error
    if path:
        if revision is not None:
            raise CheckpointError(f"{name} is on disk; only Hugging Face repos have revisions.")
        return path

    repo, colon, tag = name.partition(":")
    is_repo = is_repo_id(repo) and ("/" in repo if colon else not is_gguf_name(name))
    if not (is_repo and isinstance(model, str)):
        kind = "file" if is_gguf_name(name) else "folder"
        raise CheckpointError(f"The {kind} {name} does not exist.")
    if path := cached_model(repo, revision, tag):
        return path

    from oploom.formats.download import download

    return download(repo, revision, tag, on_config)


def _on_disk(name: str) -> Path | None:
    path = Path(name).expanduser().absolute()
    if path.is_dir():
        files = [file.name for file in path.iterdir()]
        if is_gguf_listing(files):
            return path / choose_model(name, files, remedy="Give the path of one")
        check_listing(name, files)
        return path
    if not path.exists():
        return None
    if path.is_file():
        with path.open("rb") as file:
            # Some programs store GGUF files under their hashes.
            if is_gguf_name(name) or file.read(len(MAGIC)) == MAGIC:
                return path
    raise CheckpointError(f"{name} is a file. Give the folder that holds it and its {CONFIG}.")
