"""Checks that a prompt is something the model can read."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oploom.engine.options import is_integer
from oploom.errors import PromptTooLongError, RequestError
from oploom.text import Tokenizer

_ALWAYS_TOKENIZED_CHARACTERS = 1 << 18
_SLICE_CHARACTERS = 1 << 15


def check_token_ids(token_ids: Any, vocab_size: int) -> list[int]:
    if isinstance(token_ids, np.ndarray):
        token_ids = token_ids.tolist()
    if isinstance(token_ids, str | bytes | bytearray) or not isinstance(token_ids, Sequence):
        raise RequestError(f"Expected a list of token ids, not {reprlib.repr(token_ids)}.")
    for token in token_ids:
        # The first test only spares plain ints the second, which is slow.
        if type(token) is not int and not is_integer(token):
            raise RequestError(f"A token id must be an integer, not {reprlib.repr(token)}.")
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"Token id {token} is out of range: this model's ids are 0 to {vocab_size - 1}."
            )
    return list(map(int, token_ids))


def check_length(tokens: int, context: int) -> None:
    if tokens == 0:
        raise RequestError("The prompt is empty. Give at least one token.")
    if tokens > context:
        raise _too_long(f"{tokens} tokens", context)


def refuse_huge_text(prompt: object, tokenizer: Tokenizer, context: int) -> None:
    """Refuse a text or conversation far beyond the context without tokenizing all of it."""
    texts = list(_texts_in(prompt))
    characters = sum(map(len, texts))
    if characters <= _ALWAYS_TOKENIZED_CHARACTERS:
        return
    tokens = 0
    for piece in _slices(texts):
        tokens += len(tokenizer.encode(piece))
        # The margin covers the tokens that slicing splits and text that a template leaves out.
        if tokens > 2 * context:
            raise _too_long(f"{characters} characters, which is over {2 * context} tokens", context)


def _texts_in(prompt: object) -> Iterator[str]:
    """A prompt's text, or that of its messages. Malformed ones are for the tokenizer to refuse."""
    for message in _listed(prompt):
        for part in _listed(message.get("content") if isinstance(message, Mapping) else message):
            if isinstance(text := part.get("text") if isinstance(part, Mapping) else part, str):
                yield text


def _listed(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]


def _slices(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        for start in range(0, len(text), _SLICE_CHARACTERS):
            yield text[start : start + _SLICE_CHARACTERS]


def _too_long(size: str, context: int) -> PromptTooLongError:
    return PromptTooLongError(
        f"The prompt has {size}, but the context holds {context} tokens. "
        "Shorten it, or load a model with a larger context."
    )
