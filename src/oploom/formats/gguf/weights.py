"""A GGUF file's tensors under the names that the model families read, and what they imply."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats.gguf.architectures import Architecture
from oploom.tensor import Encoded, PairedRows, Tensor, Weight

Tensors = Mapping[str, Tensor | Encoded]

_EMBEDDING, _ROPE_DIVISORS = "token_embd.weight", "rope_freqs.weight"
_LAYER = re.compile(r"(?<=^blk\.)\d+")
_LARGEST_HEAD = 1 << 16


def complete_config(
    config: Mapping[str, Any], architecture: Architecture, tensors: Tensors, path: Path
) -> dict[str, Any]:
    """With the fields for which GGUF has no keys."""
    if _EMBEDDING not in tensors:
        raise CheckpointError(f"{path} has no {_EMBEDDING}, so it is not a whole model.")
    completed = {
        "vocab_size": tensors[_EMBEDDING].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        **{flag: name in tensors for flag, name in architecture.flags.items()},
        **config,
    }
    if (divisors := tensors.get(_ROPE_DIVISORS)) is not None:
        shape = divisors.shape
        if isinstance(divisors, Encoded) or len(shape) != 1 or shape[0] > _LARGEST_HEAD:
            raise CheckpointError(f"{_ROPE_DIVISORS} in {path} cannot have shape {list(shape)}.")
        rope = {"frequency_divisors": divisors.numpy().astype(float).tolist()}
        completed["rope_parameters"] = config["rope_parameters"] | rope
    return completed


def name_weights(
    config: Mapping[str, Any], architecture: Architecture, tensors: Tensors, path: Path
) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for name, tensor in tensors.items():
        if name == _ROPE_DIVISORS:
            continue
        stem, _, role = _LAYER.sub("{}", name).rpartition(".")
        if stem not in architecture.tensors or role not in ("weight", "bias") or "{" in name:
            raise UnsupportedModelError(f"{path} holds {name}, which is not supported.")
        own_name = f"{architecture.tensors[stem].format(*_LAYER.findall(name))}.{role}"
        heads = architecture.paired.get(stem)
        weights[own_name] = _paired(tensor, config[heads]) if heads else tensor
    return weights


def _paired(tensor: Tensor | Encoded, heads: int) -> Weight:
    if isinstance(tensor, Tensor):
        return PairedRows(tensor, heads)
    assert isinstance(tensor.data, Tensor)
    return replace(tensor, data=PairedRows(tensor.data, heads))
