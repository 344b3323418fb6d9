"""Build a tokenizer and its chat templates from the metadata of a GGUF file."""

from collections.abc import Mapping
from typing import Any

from oploom.errors import CheckpointError
from oploom.text.files import TokenizerFiles
from oploom.text.gguf.byte_level import read_byte_level
from oploom.text.gguf.fields import Fields
from oploom.text.gguf.sentencepiece import read_sentencepiece

_READERS = {"gpt2": read_byte_level, "llama": read_sentencepiece}
# Other kinds of tokenizer use these, and they would change the ids.
_UNIMPLEMENTED = (
    "remove_extra_whitespaces",
    "precompiled_charsmap",
    "normalizer.lowercase",
    "normalizer.strip_accents",
)


def read_gguf_tokenizer(metadata: Mapping[str, Any], name: str) -> TokenizerFiles:
    fields = Fields(metadata, name)
    read = fields.choice("model", _READERS)
    for key in _UNIMPLEMENTED:
        if fields.get(key):
            raise fields.unsupported(key, "is set, which is not supported")
    backend, named_tokens = read(fields)
    return TokenizerFiles(backend, named_tokens, _templates(metadata, name))


def _templates(metadata: Mapping[str, Any], name: str) -> dict[str, str]:
    templates = {}
    for key in metadata:
        before, _, template_name = f"{key}.".partition("tokenizer.chat_template.")
        if not before:
            if not isinstance(source := metadata[key], str):
                raise CheckpointError(f"In {name}, {key} is not a string.")
            templates[template_name[:-1] or "default"] = source.removeprefix("\N{BOM}")
    return templates
