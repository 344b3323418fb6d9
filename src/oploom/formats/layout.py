"""The files of a checkpoint folder, and which of them hold the weights."""

import json
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any

from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats.gguf.filenames import is_gguf_name

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"

_OPTIONAL_FILES = (
    GENERATION_CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise CheckpointError(f"{path} is incomplete or not saved as UTF-8: {error}.") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is incomplete or not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not {type(content).__name__}.")
    return content


def optional_files(files: Iterable[str]) -> list[str]:
    """Those of a repo's files that a model may lack, but that change its replies if it has them."""
    return [file for file in files if any(fnmatchcase(file, glob) for glob in _OPTIONAL_FILES)]


def is_gguf_listing(files: Collection[str]) -> bool:
    """Whether a folder or a repo has its weights only as GGUF."""
    return WEIGHTS not in files and WEIGHT_INDEX not in files and any(map(is_gguf_name, files))


def check_listing(name: str, files: Collection[str]) -> None:
    """Reject a folder or a repo whose file names already show that it cannot be loaded."""
    if WEIGHTS not in files and WEIGHT_INDEX not in files:
        suffixes = {Path(file).suffix for file in files}
        if ".safetensors" not in suffixes and suffixes.intersection(_PICKLE_SUFFIXES):
            raise UnsupportedModelError(
                f"{name} has only pickled weights, which can run code when they are read, so "
                "oploom never opens them. Use a copy of the model in safetensors format."
            )
        raise CheckpointError(f"{name} has no weights: neither {WEIGHTS} nor {WEIGHT_INDEX}.")
    if CONFIG not in files:
        raise CheckpointError(f"{name} has no {CONFIG}, so its architecture is unknown.")


def read_index(folder: Path) -> dict[str, set[str]]:
    """The tensor names that the index promises, for each shard."""
    path = folder / WEIGHT_INDEX
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{path} has no weight_map from tensor names to files.")
    shards: dict[str, set[str]] = {}
    for tensor, shard in weight_map.items():
        if not isinstance(shard, str) or (shard not in shards and not _is_shard_name(shard)):
            raise CheckpointError(
                f"{path} puts {tensor} in {shard!r}, which is not the name of a .safetensors "
                "file inside the checkpoint's folder."
            )
        shards.setdefault(shard, set()).add(tensor)
    return dict(sorted(shards.items()))


def _is_shard_name(name: str) -> bool:
    path = PureWindowsPath(name)  # It splits at both kinds of slash, and knows drives.
    is_inside = not path.anchor and ".." not in path.parts
    return is_inside and name.isprintable() and path.suffix == ".safetensors"
