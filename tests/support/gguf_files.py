"""Tiny checkpoints as GGUF, written by the gguf package the way llama.cpp's converter does."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file
from support.checkpoints import CHATML_TEMPLATE, SPECIAL_TOKENS

Type = gguf.GGMLQuantizationType


def gguf_keys(source: Path, architecture="llama") -> dict:
    config = json.loads((source / "config.json").read_text())
    bpe = json.loads((source / "tokenizer.json").read_text())["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    own = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.dimension_count": config["head_dim"],
        "rope.freq_base": config["rope_parameters"]["rope_theta"],
    }
    return {f"{architecture}.{key}": value for key, value in own.items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in SPECIAL_TOKENS else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in bpe["merges"]],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.chat_template": CHATML_TEMPLATE,
    }


def gguf_name(name: str) -> str:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 4)
    return names.get_name(name, try_suffixes=(".weight", ".bias"))


def interleaved(source: Path, name: str, rows: np.ndarray) -> np.ndarray:
    """In each head of a query or a key, row i of the first half and then row i of the second."""
    if "q_proj" not in name and "k_proj" not in name:
        return rows
    size = json.loads((source / "config.json").read_text())["head_dim"]
    heads = range(0, len(rows), size)
    return rows[[head + i // 2 + i % 2 * size // 2 for head in heads for i in range(size)]]


def save_gguf(
    source: Path,
    path: Path,
    *,
    architecture="llama",
    matrix_type="F32",
    keys=None,
    tensors=None,
    **writer_options,
) -> Path:
    """Convert a float32 folder. `keys` and `tensors` add or replace entries; None removes one."""
    converted = {}
    for name, values in load_file(source / "model.safetensors").items():
        values = interleaved(source, name, values) if architecture == "llama" else values
        kind = Type[matrix_type if values.ndim == 2 else "F32"]
        converted[gguf_name(name)] = gguf.quantize(values, kind), kind
    all_keys = gguf_keys(source, architecture) | (keys or {})
    return write_gguf(path, all_keys, converted | (tensors or {}), architecture, **writer_options)


def write_gguf(path: Path, keys, tensors=None, architecture="llama", **writer_options) -> Path:
    """A tensor is an array, or its bytes and their type. The result is the first part's path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in keys.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif isinstance(value, gguf.GGUFValue):
            writer.add_key_value(key, value.value, value.type, value.sub_type)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
