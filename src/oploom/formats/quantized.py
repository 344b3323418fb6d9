"""Reads the folders that `oploom quantize` writes. docs/quantization.md defines their format."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats.layout import CONFIG
from oploom.tensor import FLOAT32, UINT8, Encoded, Tensor, Weight
from oploom.tensor.encodings import row_bytes

ENTRY = "oploom_quantization"
VERSION = 1
STORED_ENCODINGS = {4: "rot4", 5: "rot5", 6: "rot6", 8: "rot8"}
"""By the bits in a code."""


def is_quantized(config: Mapping[str, Any]) -> bool:
    return ENTRY in config


def recorded_source(config: Mapping[str, Any]) -> tuple[str, str | None] | None:
    """The name and the revision of the model that was quantized."""
    match config[ENTRY].get("source"):
        case {"name": str(name), "revision": str() | None as revision}:
            return name, revision
    return None


def read_quantized(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], folder: Path
) -> tuple[dict[str, Any], dict[str, Weight]]:
    """The config without its list of matrices, and the weights that the tensors stand for."""
    matrices = _listed_matrices(config[ENTRY], folder)
    for name in (*matrices, *(channels for _, channels in matrices.values())):
        if name not in tensors:
            raise _damaged(folder, f"its {CONFIG} lists {name}, which the weights lack")
    weights: dict[str, Weight] = dict(tensors)
    for name in {channels for _, channels in matrices.values()}:
        if not _are_factors(tensors[name].numpy()):
            raise _damaged(folder, f"{name} is not a vector of positive, finite float32")
        del weights[name]
    for name, (encoding, channels) in matrices.items():
        data, [width] = tensors[name], tensors[channels].shape
        size = row_bytes(encoding, width)
        if data.dtype != UINT8 or data.shape[1:] != (size,):
            wanted = f"{width} weights of {encoding} are uint8 rows of {size} bytes"
            raise _damaged(folder, f"{name} is {data.type}, but {wanted}")
        weights[name] = Encoded(data, encoding, width, tensors[channels])
    record = {key: value for key, value in config[ENTRY].items() if key != "matrices"}
    return {**config, ENTRY: record}, weights


def _listed_matrices(entry: Any, folder: Path) -> dict[str, tuple[str, str]]:
    """The encoding of each matrix, and the name of its channels."""
    version = entry.get("version") if isinstance(entry, dict) else None
    if type(version) is not int or version < 1:
        raise _damaged(folder, f"{ENTRY} in its {CONFIG} has no valid version")
    if version > VERSION:
        raise UnsupportedModelError(
            f"{folder} is in version {version} of oploom's quantized format, and this release "
            f"reads up to version {VERSION}. Upgrade oploom, or quantize the model again."
        )
    if not isinstance(entry.get("matrices"), dict):
        raise _damaged(folder, f"{ENTRY} in its {CONFIG} lists no matrices")
    matrices = {}
    for name, described in entry["matrices"].items():
        match described:
            case {"encoding": str(encoding), "channels": str(channels), **rest} if (
                encoding in STORED_ENCODINGS.values() and not rest
            ):
                matrices[name] = encoding, channels
            case _:
                raise _damaged(folder, f"its {CONFIG} gives {name} as {reprlib.repr(described)}")
    return matrices


def _are_factors(values: np.ndarray[Any, Any]) -> bool:
    is_vector = values.dtype == FLOAT32 and values.ndim == 1 and values.size > 0
    return is_vector and bool(0 < values.min() <= values.max() < np.inf)


def _damaged(folder: Path, problem: str) -> CheckpointError:
    return CheckpointError(f"{folder} is damaged: {problem}. Copy or quantize the model again.")
