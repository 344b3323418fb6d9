"""Encode a rendered conversation so that only the template can write special tokens.

The conversation is rendered again with a mask over each character of the caller's that could
begin a special token. The special tokens left in that text are the template's own.

Markup counts as special here even where the tokenizer does not flag it, as Qwen's does not.
"""

import re
import uuid
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import tokenizers
from tokenizers import AddedToken

from oploom.errors import RequestError
from oploom.text.files import TokenizerFiles
from oploom.text.markup import INLINE_MARKERS
from oploom.text.messages import map_strings

# Digits pass unchanged through filters such as trim, lower and tojson. The random part is octal,
# so the leading 8 or 9 cannot recur in it and neighbouring digits cannot shift a match.
_SECRET = f"{uuid.uuid4().int:o}"
_MASK, _ALIAS = f"8{_SECRET}", f"9{_SECRET}"
_MASKED_CHARACTER = re.compile(_MASK + "([0-9]{7})")

_BRACKETED = re.compile(r"<.+>|\[.+\]")
_ROLES_WITH_MARKUP = ("system", "developer", "assistant")


class SpecialTokenGuard:
    def __init__(self, files: TokenizerFiles) -> None:
        self._backend = files.backend
        self._specials = specials = _guarded_tokens(files)
        self._aliases = {token.content: f"{_ALIAS}{id_:07}" for id_, token in specials.items()}
        self._first_character = _any_of({content[0] for content in self._aliases})

    def encode(self, render: Callable[[Any], str], inputs: dict[str, Any]) -> list[int]:
        """The ids of `render(inputs)`, with special tokens from `inputs` as ordinary text."""
        text = render(inputs)
        masked_inputs = _masked_inputs(self._first_character, inputs)
        if masked_inputs != inputs:
            masked = render(masked_inputs)
            if _unmask(masked) != text:
                # The template looks for markup such as </think>, so mask only whole tokens.
                masked = render(_masked_inputs(self._special, inputs))
            if self._special.findall(masked) != self._special.findall(text):
                return self._encode_masked(masked)
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def _encode_masked(self, masked: str) -> list[int]:
        # One call for the whole text keeps merges and prefix spaces as they would otherwise be.
        text = _unmask(self._special.sub(lambda match: self._aliases[match[0]], masked))
        backend, original_ids = self._aliased_backend
        encoding = backend.encode(text, add_special_tokens=False)
        for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if (
                id_ in self._specials
                and (content := self._specials[id_].content) in text[start:end]
            ):
                raise RequestError(f"This model's tokenizer cannot spell {content!r} as text.")
        return [original_ids.get(id_, id_) for id_ in encoding.ids]

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return _any_of(self._aliases)

    @cached_property
    def _aliased_backend(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A copy that knows special tokens only by their aliases, and the ids they stand for."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.add_special_tokens([token.content for token in self._specials.values()])
        backend.encode_special_tokens = True
        aliases = {
            id_: AddedToken(
                self._aliases[token.content],
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=False,
            )
            for id_, token in self._specials.items()
        }
        backend.add_tokens(list(aliases.values()))
        return backend, {backend.token_to_id(alias.content): id_ for id_, alias in aliases.items()}


def _guarded_tokens(files: TokenizerFiles) -> dict[int, AddedToken]:
    markup = " ".join(map(str, (*files.templates.values(), *INLINE_MARKERS)))
    return {
        id_: token
        for id_, token in files.backend.get_added_tokens_decoder().items()
        if token.special or (_BRACKETED.fullmatch(token.content) and token.content in markup)
    }


def _masked_inputs(pattern: re.Pattern[str], inputs: dict[str, Any]) -> dict[str, Any]:
    mask = partial(_mask, pattern)

    def masked_message(message: dict[str, Any]) -> Any:
        masked = map_strings(mask, message)
        if message["role"] in _ROLES_WITH_MARKUP:
            content = mask(message["content"])
            for marker in INLINE_MARKERS:
                content = content.replace(mask(marker), marker)
            masked["content"] = content
        return masked

    variables = map_strings(mask, inputs | {"messages": None})
    return {**variables, "messages": list(map(masked_message, inputs["messages"]))}


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(strings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _mask(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: "".join(f"{_MASK}{ord(c):07}" for c in match[0]), text)


def _unmask(text: str) -> str:
    return _MASKED_CHARACTER.sub(lambda match: chr(int(match[1])), text)
