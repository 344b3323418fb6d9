"""The GGUF metadata of a tokenizer of transformers, by the rules of llama.cpp's converter."""

import json

from gguf import TokenType


def ggml(**fields):
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def metadata_of(original, pre=None, **fields):
    """Byte-level BPE under the name `pre`, or without one SentencePiece."""
    model = json.loads(original.backend_tokenizer.to_str())["model"]
    tokens = original.convert_ids_to_tokens(range(len(original)))
    types = [TokenType.BYTE if token.startswith("<0x") else TokenType.NORMAL for token in tokens]
    for id_, token in original.added_tokens_decoder.items():
        types[id_] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    if pre:
        kind = ggml(model="gpt2", pre=pre, merges=[" ".join(pair) for pair in model["merges"]])
    else:
        ranks = {"".join(pair): rank for rank, pair in enumerate(model["merges"])}
        kind = ggml(model="llama", scores=[-float(ranks.get(token, 1e6)) for token in tokens])
    metadata = kind | ggml(
        tokens=tokens,
        token_type=list(map(int, types)),
        bos_token_id=original.bos_token_id,
        eos_token_id=original.eos_token_id,
        **fields,
    )
    metadata["tokenizer.chat_template"] = original.chat_template
    return {key: value for key, value in metadata.items() if value is not None}
