"""The configs of published models, for tests and timings that need their shapes but no download."""

from collections.abc import Mapping
from typing import Any

from oploom.models import DecoderBuilder, family_for

_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
LLAMA_1B = _LLAMA_3 | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
"""Llama-3.2-1B."""
LLAMA_8B = _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
"""Llama-3.1-8B."""


class _AllBut:
    def __init__(self, absent: str | None) -> None:
        self._absent = absent

    def __contains__(self, name: object) -> bool:
        return name != self._absent


def weight_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """The tensors of a checkpoint with this config."""
    stored = _AllBut("lm_head.weight" if config.get("tie_word_embeddings") else None)
    return family_for(config).build(DecoderBuilder(stored)).weights
