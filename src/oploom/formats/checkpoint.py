"""From the name of a model to its config and weights."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any

from oploom.errors import CheckpointError
from oploom.formats.hub_cache import cached_snapshot, is_repo_id
from oploom.formats.layout import (
    CONFIG,
    GENERATION_CONFIG,
    check_listing,
    gguf_unsupported,
    read_json,
)
from oploom.formats.weights import map_weights
from oploom.tensor import Weight


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A model on disk. Its weights are read-only views of mapped files."""

    name: str
    folder: Path
    config: dict[str, Any] = field(repr=False)
    generation_config: dict[str, Any] = field(repr=False)
    eos_token_ids: frozenset[int]
    weights: Mapping[str, Weight] = field(repr=False)
    fingerprint: str
    """Changes whenever the weights may have, so it can key what is derived from them."""
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The keys of a GGUF file, with arrays as sequences. Other formats have none."""
    as_stored: bool = False
    """Whether someone chose each tensor's precision for running it, so that it is to be kept."""


def open_checkpoint(
    model: str | os.PathLike[str],
    revision: str | None = None,
    accept: Callable[[Mapping[str, Any]], object] | None = None,
) -> Checkpoint:
    """Open a folder or a Hugging Face repo, which is downloaded unless it is cached.

    `accept` sees the config before any weights are downloaded, and raises to refuse the model.
    """

    @cache  # A download asks for the config early; `accept` is still called once.
    def accepted_config(folder: Path) -> dict[str, Any]:
        config = read_json(folder / CONFIG)
        if accept is not None:
            accept(config)
        return config

    folder = _locate(model, revision, accepted_config)
    config = accepted_config(folder)
    generation_path = folder / GENERATION_CONFIG
    generation = read_json(generation_path) if generation_path.exists() else {}
    eos_token_ids = _eos_ids(config, folder / CONFIG) | _eos_ids(generation, generation_path)
    weights, fingerprint = map_weights(folder)
    return Checkpoint(
        name=os.fspath(model),
        folder=folder,
        config=config,
        generation_config=generation,
        eos_token_ids=eos_token_ids,
        weights=MappingProxyType(weights),
        fingerprint=fingerprint,
    )


def _locate(
    model: str | os.PathLike[str], revision: str | None, on_config: Callable[[Path], object]
) -> Path:
    if not isinstance(model, str | os.PathLike) or model == "":
        raise CheckpointError(f"A model is a Hugging Face repo id or a folder, not {model!r}.")
    if revision is not None and not (isinstance(revision, str) and revision):
        raise CheckpointError(f"A revision is a branch, a tag or a commit, not {revision!r}.")
    name = os.fspath(model)
    try:
        path = Path(name).expanduser().absolute()
        files = [file.name for file in path.iterdir()] if path.is_dir() else None
        exists = path.exists()
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"Cannot read {name}: {error}") from error

    if files is not None:
        if revision is not None:
            raise CheckpointError(f"{name} is a folder; only Hugging Face repos have revisions.")
        check_listing(name, files)
        return path
    repo, _, gguf_quant = name.partition(":")
    if path.suffix.lower() == ".gguf" or (gguf_quant and "/" in repo and is_repo_id(repo)):
        raise gguf_unsupported(name)
    if exists:
        raise CheckpointError(f"{name} is a file. Give the folder that holds it and its {CONFIG}.")
    if not isinstance(model, str) or not is_repo_id(name):
        raise CheckpointError(f"The folder {name} does not exist.")
    if folder := cached_snapshot(name, revision):
        return folder

    from oploom.formats.download import download

    return download(name, revision, on_config)


def _eos_ids(config: Mapping[str, Any], path: Path) -> frozenset[int]:
    value = config.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if any(type(token_id) is not int for token_id in ids):
        raise CheckpointError(f"eos_token_id in {path} must be an id or a list of ids: {value!r}.")
    return frozenset(ids)
