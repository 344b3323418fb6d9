"""The generation_config.json that a GGUF file's keys amount to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oploom.errors import CheckpointError
from oploom.formats.gguf.config import as_typed
from oploom.formats.gguf.header import Strings

_OPTIONS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}

# The keys hold one id each, where a model may have several, so the rest are known by their text.
_END_MARKERS = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
# Some vocabularies have these as ordinary text: </s> is also a tag of HTML.
_END_MARKERS_IF_CONTROL = {"</s>", "<eos>", "<EOT>", "\u2581<EOT>", "[EOT]", "[EOS]"}
_CONTROL = 3


def read_generation_config(metadata: Mapping[str, Any], path: Path) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name, option in _OPTIONS.items():
        if (value := metadata.get(key := f"general.sampling.{name}")) is not None:
            if type(value) not in (int, float):
                raise CheckpointError(f"{key} in {path} must be a number, not {value!r:.80}.")
            config[option] = max(as_typed(value), 0)  # llama.cpp reads a negative one as 0.
    # GGUF has no do_sample. Settings that only sampling can use stand for it.
    samples = bool(config.keys() - {"repetition_penalty"}) and config.get("temperature") != 0
    return config | {"do_sample": samples, "eos_token_id": sorted(_end_ids(metadata, path))}


def _end_ids(metadata: Mapping[str, Any], path: Path) -> set[int]:
    tokens = metadata.get("tokenizer.ggml.tokens")
    types = metadata.get("tokenizer.ggml.token_type")
    if not isinstance(tokens, Strings):  # The tokenizer says what is wrong with that.
        return set()
    markers = _END_MARKERS | _END_MARKERS_IF_CONTROL
    ids = {
        index
        for index, token in enumerate(tokens)
        if token in markers
        if token in _END_MARKERS
        or (isinstance(types, list) and types[index : index + 1] == [_CONTROL])
    }
    for name in ("eos", "eot", "eom"):
        token_id = metadata.get(key := f"tokenizer.ggml.{name}_token_id", -1)
        if type(token_id) is not int:
            raise CheckpointError(f"{key} in {path} must be an id, not {token_id!r:.80}.")
        if 0 <= token_id < len(tokens):  # Converters have written ids beyond it to mean none.
            ids.add(token_id)
    return ids
