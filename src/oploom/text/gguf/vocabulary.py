"""What both kinds of GGUF tokenizer have: tokens, their types and roles, and merges."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any, cast

import tokenizers
from tokenizers import AddedToken, models, processors

from oploom.text.gguf.fields import Fields

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

# A template's name for a token, and GGUF's, which does misspell "separator".
_ROLES = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "eot_token": "eot_token_id",
    "eom_token": "eom_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
    "sep_token": "seperator_token_id",
    "mask_token": "mask_token_id",
}
_NO_TOKEN = (-1, 2**32 - 1)
_BRACKETED = re.compile(r"<.+>|\[.+\]")


@dataclass(frozen=True, slots=True)
class Merges:
    """Pairs of tokens, made as the library reads them: a list of them is slow and large."""

    entries: Sequence[Any]
    pair_of: Callable[[Any], tuple[str, ...]]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> tuple[str, ...]:
        return self.pair_of(self.entries[index])

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        return map(self.pair_of, self.entries)


class Vocabulary:
    def __init__(self, fields: Fields, default_ids: Mapping[str, int]) -> None:
        self._fields = fields
        tokens: list[str] = fields.array("tokens", str)
        self.stored_size = size = len(tokens)
        has_types = fields.get("token_type") is not None
        types = fields.array("token_type", int, length=size) if has_types else [NORMAL] * size
        if unknown := set(types).difference(range(BYTE + 1)):
            raise fields.malformed("token_type", f"has the unknown type {min(unknown)}")
        if "" in tokens:
            types = [kind if token else UNUSED for token, kind in zip(tokens, types, strict=True)]
            tokens = [token or _padding(id_) for id_, token in enumerate(tokens)]
        # Converters pad the tokenizer to the size of the embedding.
        while tokens and tokens[-1] == _padding(len(tokens) - 1):
            del tokens[-1], types[-1]
        if not tokens:
            raise fields.malformed("tokens", "is empty")
        self.tokens, self.types = tokens, types
        self._longest = self._most_bytes("tokens", tokens)
        self.ids = dict(zip(tokens, range(len(tokens)), strict=True))
        if len(self.ids) < len(tokens):
            twice = next(token for id_, token in enumerate(tokens) if self.ids[token] != id_)
            raise fields.malformed("tokens", f"has {brief(twice)} more than once")
        self.named_tokens = self._named_tokens(default_ids)

    def stored_merges(self) -> Merges:
        merges = self._fields.array("merges", str)
        # The library reports other unknown tokens, but panics at one longer than all it knows.
        if self._most_bytes("merges", merges) > self._longest + len(" "):
            raise self._fields.malformed("merges", "has an entry that is longer than any token")
        return Merges(merges, lambda merge: tuple(merge.split(" ")))

    def backend(
        self,
        merges: Merges,
        *,
        adds_bos: bool,
        strips_after: Callable[[str], bool] = lambda token: False,
        **options: Any,
    ) -> tokenizers.Tokenizer:
        """A BPE tokenizer with these tokens. `adds_bos` applies where the file does not say."""
        try:
            model = models.BPE(self.ids, cast(Any, merges), **options)
        except Exception as error:  # The library raises nothing narrower.
            odd = next((" ".join(pair) for pair in merges if len(pair) != 2), None)
            problem = error if odd is None else f"{brief(odd)} is not a pair"
            raise self._fields.malformed("merges", f"does not fit the tokens: {problem}") from error
        backend = tokenizers.Tokenizer(model)
        backend.add_tokens(
            [
                AddedToken(token, special=is_special, rstrip=strips_after(token), normalized=False)
                for token, is_special in self._whole_tokens().items()
            ]
        )
        before, after = self._added("bos_token", adds_bos), self._added("eos_token", False)
        if before or after:
            # Roles stand for the tokens, whose own text the library would try to parse.
            specials = [
                {"id": role, "ids": [self.ids[token]], "tokens": [token]}
                for role, token in (before | after).items()
            ]
            backend.post_processor = processors.TemplateProcessing(
                single=[*before, "$A", *after], special_tokens=specials
            )
        return backend

    def _most_bytes(self, key: str, strings: list[str]) -> int:
        try:
            return max(map(len, map(str.encode, strings)), default=0)
        except UnicodeError:
            raise self._fields.malformed(key, "has an entry that is not UTF-8") from None

    def _named_tokens(self, default_ids: Mapping[str, int]) -> dict[str, str]:
        named = {}
        for role, key in _ROLES.items():
            id_ = self._fields.scalar(key, int, default_ids.get(role, -1))
            if 0 <= id_ < len(self.tokens):
                named[role] = self.tokens[id_]
            # Working files have stray ids for the roles that generation never uses.
            elif role in ("bos_token", "eos_token") and id_ not in _NO_TOKEN:
                raise self._fields.malformed(key, f"is {id_}, among {len(self.tokens)} tokens")
        return named

    def _whole_tokens(self) -> dict[str, bool]:
        """The tokens that are found before a text is split, and whether each is special."""
        whole = {}
        for id_ in [id_ for id_, kind in enumerate(self.types) if kind != NORMAL]:
            token, kind = self.tokens[id_], self.types[id_]
            is_special = kind in (CONTROL, UNKNOWN) or token == _padding(id_)
            if is_special or kind == USER_DEFINED:
                whole[token] = is_special
        for token in self.named_tokens.values():
            # Some files pad with an ordinary token such as "!", which must stay text.
            if token in whole or (_BRACKETED.fullmatch(token) and self._is_normal(token)):
                whole[token] = True
        return whole

    def _is_normal(self, token: str) -> bool:
        return bool(self.types[self.ids[token]] == NORMAL)

    def _added(self, role: str, by_default: bool) -> dict[str, str]:
        """The token of this role, if every prompt gets it."""
        key = f"add_{role}"
        if not self._fields.scalar(key, bool, by_default and role in self.named_tokens):
            return {}
        if role not in self.named_tokens:
            raise self._fields.malformed(key, f"is set, but there is no {_ROLES[role]}")
        return {role: self.named_tokens[role]}


def _padding(id_: int) -> str:
    return f"[PAD{id_}]"
