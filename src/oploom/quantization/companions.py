"""The files that a quantized folder has beside its config and its weights."""

from oploom.formats import Checkpoint
from oploom.formats.layout import GENERATION_CONFIG, TOKENIZER, optional_files
from oploom.formats.quantized_writer import json_bytes


def companion_files(source: Checkpoint) -> dict[str, bytes]:
    stops = {"eos_token_id": sorted(source.eos_token_ids)} if source.eos_token_ids else {}
    files = _from_metadata(source) if source.metadata else _copied(source)
    return files | {GENERATION_CONFIG: json_bytes(source.generation_config | stops)}


def _copied(source: Checkpoint) -> dict[str, bytes]:
    folder = source.folder
    found = (
        path.relative_to(folder).as_posix() for glob in ("*", "*/*") for path in folder.glob(glob)
    )
    return {name: (folder / name).read_bytes() for name in (TOKENIZER, *optional_files(found))}


def _from_metadata(source: Checkpoint) -> dict[str, bytes]:
    from oploom.text.gguf import read_gguf_tokenizer

    tokenizer = read_gguf_tokenizer(source.metadata, source.name)
    templates = [{"name": name, "template": text} for name, text in tokenizer.templates.items()]
    return {
        TOKENIZER: tokenizer.backend.to_str().encode(),
        "tokenizer_config.json": json_bytes(tokenizer.named_tokens | {"chat_template": templates}),
    }
