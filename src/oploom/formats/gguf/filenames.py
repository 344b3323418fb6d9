"""What the names of GGUF files say: which are models, their quantization, and their parts."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from oploom.errors import CheckpointError

_PART = re.compile(r"-(\d{5})-of-((?!00000)\d{5})(?=\.gguf$)", re.IGNORECASE | re.ASCII)
# A model that was quantized with an importance matrix may say so too, beside its type.
_NO_MODEL = re.compile(r"^\.|mmproj|^(?!.*q\d_).*imatrix", re.IGNORECASE)


def is_gguf_name(file: str) -> bool:
    return file.lower().endswith(".gguf")


def part_names(file: str) -> list[str]:
    """The names of all the files of the model that this is one of."""
    if not (match := _PART.search(file)):
        return [file]
    return [_renumbered(file, number) for number in range(1, int(match[2]) + 1)]


def models_among(files: Iterable[str]) -> list[str]:
    """The first part of each model, whether or not that part is there."""
    models = (f for f in files if is_gguf_name(f) and not _NO_MODEL.search(PurePosixPath(f).name))
    return sorted({_renumbered(file, 1) for file in models})


def choose_model(where: str, files: Iterable[str], tag: str = "", remedy: str = "") -> str:
    """The only model among the files, or the only one that has this tag or this name."""
    if not (models := models_among(files)):
        raise CheckpointError(f"{where} has no GGUF model.")
    chosen = _tagged(models, tag) if tag else models
    if len(chosen) == 1:
        return chosen[0]
    amount, tagged = "several GGUF models" if chosen else "no GGUF model", tag and f" for {tag}"
    raise CheckpointError(f"{where} has {amount}{tagged}. {remedy}: {', '.join(chosen or models)}")


def _tagged(models: list[str], tag: str) -> list[str]:
    if named := [model for model in models if model.lower() == _renumbered(tag, 1).lower()]:
        return named
    # An underscore may come before a type, but after it one goes on to another type.
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    return [model for model in models if word.search(model)]


def _renumbered(file: str, number: int) -> str:
    return _PART.sub(rf"-{number:05}-of-\2", file)
