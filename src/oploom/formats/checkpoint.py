"""From the name of a model to its config and weights."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any

from oploom.errors import CheckpointError
from oploom.formats.gguf.config import read_config
from oploom.formats.gguf.generation import read_generation_config
from oploom.formats.gguf.parts import read_parts
from oploom.formats.gguf.tensors import map_tensors
from oploom.formats.gguf.weights import complete_config, name_weights
from oploom.formats.layout import CONFIG, GENERATION_CONFIG, read_json
from oploom.formats.locate import locate
from oploom.formats.quantized import is_quantized, read_quantized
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
    """Open a folder, a GGUF file or a Hugging Face repo, which is downloaded unless it is cached.

    `accept` sees the config, before any safetensors are downloaded, and raises to refuse the model.
    """

    @cache  # A download asks for the config early; `accept` is still called once.
    def accepted_config(folder: Path) -> dict[str, Any]:
        config = read_json(folder / CONFIG)
        if accept is not None:
            accept(config)
        return config

    path = locate(model, revision, accepted_config)
    if path.is_dir():
        return _open_folder(os.fspath(model), path, accepted_config(path))
    checkpoint = _open_gguf(os.fspath(model), path)
    if accept is not None:
        accept(checkpoint.config)
    return checkpoint


def _open_folder(name: str, folder: Path, config: dict[str, Any]) -> Checkpoint:
    generation_path = folder / GENERATION_CONFIG
    generation = read_json(generation_path) if generation_path.exists() else {}
    eos_token_ids = _eos_ids(config, folder / CONFIG) | _eos_ids(generation, generation_path)
    tensors, fingerprint = map_weights(folder)
    as_stored = is_quantized(config)
    config, weights = read_quantized(config, tensors, folder) if as_stored else (config, tensors)
    return Checkpoint(
        name=name,
        folder=folder,
        config=config,
        generation_config=generation,
        eos_token_ids=eos_token_ids,
        weights=MappingProxyType(weights),
        fingerprint=fingerprint,
        as_stored=as_stored,
    )


def _open_gguf(name: str, path: Path) -> Checkpoint:
    parts = read_parts(path)
    metadata, path = parts[0].metadata, parts[0].path
    architecture, config = read_config(metadata, path)
    tensors = map_tensors(parts)
    generation = read_generation_config(metadata, path)
    return Checkpoint(
        name=name,
        folder=path.parent,
        config=complete_config(config, architecture, tensors, path),
        generation_config=generation,
        eos_token_ids=_eos_ids(generation, path),
        weights=MappingProxyType(name_weights(config, architecture, tensors, path)),
        fingerprint="".join(part.fingerprint for part in parts),
        metadata=MappingProxyType(metadata),
        as_stored=True,
    )


def _eos_ids(config: Mapping[str, Any], path: Path) -> frozenset[int]:
    value = config.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if any(type(token_id) is not int for token_id in ids):
        raise CheckpointError(f"eos_token_id in {path} must be an id or a list of ids: {value!r}.")
    return frozenset(ids)
