"""The config.json that a GGUF file's keys amount to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats.gguf.architectures import ARCHITECTURES, Architecture

_OTHER_KINDS = {
    "adapter": "a LoRA adapter",
    "mmproj": "an image or audio projector (mmproj)",
    "imatrix": "an importance matrix",
}
_SIZES = (
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "block_count",
    "attention.head_count",
    "attention.head_count_kv",
)
_SCALING_FIELDS = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_WITHOUT_EFFECT = ("rope.scaling.finetuned", "attention.layer_norm_epsilon")
_NEUTRAL_VALUES = {
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "tensor_data_layout": "Meta AI original pth",
}


def read_config(metadata: Mapping[str, Any], path: Path) -> tuple[Architecture, dict[str, Any]]:
    """All but what only the tensors show. Each of the architecture's keys must be understood."""
    name = _architecture_name(metadata, path)
    architecture, prefix = ARCHITECTURES[name], f"{name}."
    keys = {
        k.removeprefix(prefix): as_typed(v) for k, v in metadata.items() if k.startswith(prefix)
    }
    keys.setdefault("attention.head_count_kv", keys.get("attention.head_count"))
    for key in (*_SIZES, "attention.layer_norm_rms_epsilon"):
        if (value := keys.get(key)) is None:
            raise CheckpointError(f"{path} lacks {prefix}{key}.")
        if key in _SIZES and (type(value) is not int or value < 1):
            raise CheckpointError(
                f"{prefix}{key} in {path} must be a positive whole number, not {value!r:.80}."
            )

    config = {"model_type": architecture.model_type, "gguf_file": str(path)}
    head_size = keys.get(
        "attention.key_length", keys["embedding_length"] // keys["attention.head_count"]
    )
    fields = _take(keys, architecture.fields) | {"rope_parameters": _take_rope(keys)}
    neutral = _NEUTRAL_VALUES | dict.fromkeys(
        ("attention.value_length", "rope.dimension_count"), head_size
    )
    for key, value in keys.items():
        if key not in _WITHOUT_EFFECT and value != neutral.get(key):
            meaning = " (a mixture of experts)" if key.startswith("expert") else ""
            raise UnsupportedModelError(
                f"{path} sets {prefix}{key} to {value!r:.80}{meaning}, which is not supported."
            )
    return architecture, config | fields


def as_typed(value: Any) -> Any:
    """The 0.6 that someone wrote, for the 0.60000002 that float32 made of it."""
    with np.errstate(over="ignore"):
        is_float32 = isinstance(value, float) and float(np.float32(value)) == value
    return float(str(np.float32(value))) if is_float32 else value


def _architecture_name(metadata: Mapping[str, Any], path: Path) -> str:
    name = metadata.get("general.architecture")
    kind = "mmproj" if name == "clip" else str(metadata.get("general.type"))
    if kind in _OTHER_KINDS:
        raise UnsupportedModelError(f"{path} is {_OTHER_KINDS[kind]}, not a language model.")
    if not isinstance(name, str):
        raise CheckpointError(f"{path} lacks general.architecture.")
    if name not in ARCHITECTURES:
        raise UnsupportedModelError(
            f"{path} has the architecture {name!r:.80}, which is not supported."
        )
    return name


def _take(keys: dict[str, Any], fields: Mapping[str, str]) -> dict[str, Any]:
    return {field: keys.pop(key) for key, field in fields.items() if key in keys}


def _take_rope(keys: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_theta": keys.pop("rope.freq_base", 10000.0)}
    kind = keys.pop("rope.scaling.type", "linear")
    factor = keys.pop("rope.scaling.factor", keys.pop("rope.scale_linear", 0)) or 1
    scaling = _take(keys, _SCALING_FIELDS)
    if kind == "none" or (kind == "linear" and factor == 1):
        return {"rope_type": "default", **rope}
    return {"rope_type": kind, "factor": factor, **rope, **scaling}
