"""Read the tokenizer and the chat templates of a checkpoint folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from oploom.errors import CheckpointError, UnsupportedModelError

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True, slots=True)
class TokenizerFiles:
    backend: tokenizers.Tokenizer
    named_tokens: dict[str, str]
    """What a template's `bos_token`, `eos_token` and the like stand for."""
    templates: dict[str, str]


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    backend = _read_backend(folder / "tokenizer.json")
    config_path = folder / "tokenizer_config.json"
    config = _read_settings(config_path)
    if "added_tokens_decoder" not in config:  # Only older checkpoints rely on the separate map.
        config |= _read_settings(folder / "special_tokens_map.json")
    try:
        named_tokens = _named_tokens(config)
        _apply_prefix_space_rule(backend, config)
        _add_configured_tokens(backend, config, named_tokens)
        templates = _template_files(folder) or _configured_templates(config)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"{config_path} has a malformed entry: {error!r}.") from error
    return TokenizerFiles(backend, named_tokens, templates)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise CheckpointError(f"{path} is incomplete or not saved as UTF-8: {error}.") from error


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(_read_text(path))} if path.exists() else {}
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is incomplete or not a JSON object: {error}.") from error


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    if not path.exists():
        raise UnsupportedModelError(
            f"{path.parent} has no {path.name}, the only tokenizer format read. Write one with "
            "transformers: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    source = _read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(f"{path} is incomplete or not a tokenizer: {error}.") from error
    # Left over from training, these would silently cut or pad a prompt.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    entries = config | extra if isinstance(extra, dict) else config
    tokens = {name: _content(token) for name, token in entries.items() if name.endswith("_token")}
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _apply_prefix_space_rule(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """For Llama's SentencePiece, the config says where a text gets a leading space."""
    is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    # Some byte-level tokenizers also name that class.
    if not is_llama or not getattr(backend.model, "byte_fallback", False):
        return
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
    backend.normalizer = normalizers.Sequence([])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = sentencepiece_decoder(strips_space=scheme != "never")


def sentencepiece_decoder(*, strips_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strips_space else steps)


def _add_configured_tokens(
    backend: tokenizers.Tokenizer, config: dict[str, Any], named_tokens: dict[str, str]
) -> None:
    """Fine-tunes often declare their turn markers only in the config."""
    declared = config.get("added_tokens_decoder") or {}
    tokens = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    changed = {}
    for entry in (declared[token_id] for token_id in sorted(declared, key=int)):
        content = entry["content"]
        flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
        known = tokens.get(content)
        if known is None or any(getattr(known, flag) != value for flag, value in flags.items()):
            tokens[content] = changed[content] = AddedToken(content, **flags)
    unnamed = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    listed = map(_content, unnamed) if isinstance(unnamed, list) else ()
    for content in (*named_tokens.values(), *listed):
        token = tokens.get(content) or AddedToken(content, normalized=False)
        if not token.special:
            token.special = True
            changed[content] = token
    if changed:
        backend.add_tokens(list(changed.values()))


def _template_files(folder: Path) -> dict[str, str]:
    paths = {path.stem: path for path in (folder / "additional_chat_templates").glob("*.jinja")}
    paths["default"] = folder / "chat_template.jinja"
    return {name: _read_text(path) for name, path in paths.items() if path.exists()}


def _configured_templates(config: dict[str, Any]) -> dict[str, str]:
    templates = config.get("chat_template") or {}
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return dict(templates)
