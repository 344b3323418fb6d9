"""A checkpoint's tokenizer."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oploom.errors import RequestError
from oploom.text.files import TokenizerFiles, read_tokenizer_files
from oploom.text.messages import checked_text

if TYPE_CHECKING:
    from oploom.text.chat import ChatEncoder, ChatPrompt
    from oploom.text.tools import Toolbox

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others in order from U+0100.
_INVISIBLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = dict(enumerate(_INVISIBLE_BYTES, start=0x100))


class Tokenizer:
    """Turns text and conversations into token ids, and back. Threads may share one."""

    def __init__(self, files: TokenizerFiles) -> None:
        self._files = files
        self._backend = files.backend
        self._added = added = self._backend.get_added_tokens_decoder()
        self._specials = {id_: token for id_, token in added.items() if token.special}
        # Counting the added tokens with the library's help would copy the whole vocabulary.
        plain_size = self._backend.get_vocab_size(with_added_tokens=False)
        self.vocab_size: int = max(plain_size, max(added, default=-1) + 1)
        self._later_bytes: dict[int, bytes | None] = {}

    @classmethod
    def from_folder(cls, folder: str | os.PathLike[str]) -> Tokenizer:
        return cls(read_tokenizer_files(Path(folder)))

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, Any], name: str) -> Tokenizer:
        """The tokenizer that a GGUF file's metadata describes. Errors call the file `name`."""
        from oploom.text.gguf import read_gguf_tokenizer

        return cls(read_gguf_tokenizer(metadata, name))

    def to_json(self) -> str:
        """The tokenizer as it is used, in the format of tokenizer.json."""
        return str(self._backend.to_str())

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no special tokens added."""
        return list(self._backend.encode(checked_text(text), add_special_tokens=False).ids)

    def encode_prompt(self, text: str) -> list[int]:
        """The ids of a raw prompt, with what the tokenizer adds, but never a second BOS."""
        encoding = self._backend.encode(checked_text(text))
        ids = list(encoding.ids)
        is_doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[0]
        return ids[1:] if is_doubled else ids

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids that ask for the next reply. Only the template can write special tokens."""
        return self.chat_prompt(messages, chat_template_kwargs).token_ids

    def chat_prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        chat_template_kwargs: Mapping[str, Any] | None = None,
        toolbox: Toolbox | None = None,
    ) -> ChatPrompt:
        """The ids of `encode_chat` with any tools on offer, and the markup of the reply."""
        return self._chat.encode(messages, chat_template_kwargs, toolbox)

    @cached_property
    def _chat(self) -> ChatEncoder:
        from oploom.text.chat import ChatEncoder

        return ChatEncoder(self._files)

    def marker_id(self, marker: str) -> int | None:
        """The id of `marker`, if it is a token that a grammar can name only by its id."""
        id_ = self._backend.token_to_id(marker)
        # llguidance takes any added token in angle brackets for a special one.
        is_bracketed = id_ in self._added and marker[0] + marker[-1] == "<>"
        return id_ if is_bracketed or id_ in self._specials else None

    def decode(self, ids: Iterable[int], skip_special: bool = False) -> str:
        """The text of `ids`. Models pad their vocabulary, and the ids of the padding have none."""
        try:
            return str(self._backend.decode(list(ids), skip_special_tokens=skip_special))
        except (OverflowError, TypeError):
            raise RequestError(
                f"Token ids must be a list of integers from 0 to {self.vocab_size - 1}."
            ) from None

    def token_bytes(self, token_id: int, *, first: bool = False) -> bytes | None:
        """The UTF-8 that a token adds to a text, or None if it is special or unknown.

        It may be part of a character. SentencePiece drops the space before a text's `first` token.
        """
        if first:
            return self._spell(token_id, first=True)
        if token_id not in self._later_bytes:
            self._later_bytes[token_id] = self._spell(token_id, first=False)
        return self._later_bytes[token_id]

    def _spell(self, token_id: int, *, first: bool) -> bytes | None:
        is_shown = 0 <= token_id < self.vocab_size and token_id not in self._specials
        token = self._backend.id_to_token(token_id) if is_shown else None
        if token is None:
            return None
        decoder = self._backend.decoder
        join = " ".join if decoder is None else decoder.decode
        text: str = join([token]) if first else join(["a", token])[1:]
        if _REPLACEMENT not in text or _REPLACEMENT in token:
            return text.encode()
        if byte := _FALLBACK_BYTE.fullmatch(token):
            return bytes.fromhex(byte[1])
        return str(token).translate(_TO_LATIN_1).encode("latin-1")
