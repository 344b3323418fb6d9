"""How each architecture's keys and tensors are spelled in GGUF, and in transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_FIELDS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
}
_TENSORS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
    "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
    "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
    "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
    "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    fields: Mapping[str, str] = field(default_factory=_FIELDS.copy)
    """The config's field for each key, which is given without the architecture's prefix."""
    tensors: Mapping[str, str] = field(default_factory=_TENSORS.copy)
    """The checkpoint's name for each of GGUF's, before `.weight` or `.bias`."""
    flags: Mapping[str, str] = field(default_factory=dict)
    """Fields that are true if the file has this tensor."""
    paired: Mapping[str, str] = field(default_factory=dict)
    """Tensors whose rows the converter interleaved, and the field that counts their heads."""


ARCHITECTURES = {
    "llama": Architecture(
        "llama",
        flags={"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"},
        paired={"blk.{}.attn_q": "num_attention_heads", "blk.{}.attn_k": "num_key_value_heads"},
    ),
    "qwen2": Architecture("qwen2"),
}
