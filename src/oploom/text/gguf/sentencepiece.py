"""SentencePiece BPE, which GGUF calls "llama": scored pieces, with bytes as a fallback."""

import marshal
import math
import re
from array import array

import tokenizers
import xxhash
from tokenizers import normalizers, pre_tokenizers

from oploom.host import disk_cache
from oploom.text.files import sentencepiece_decoder
from oploom.text.gguf.fields import Fields
from oploom.text.gguf.vocabulary import NORMAL, USER_DEFINED, Merges, Vocabulary

_DEFAULT_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
_PHI_3 = re.compile(r"phi-?3|phimoe", re.IGNORECASE)
_PHI_3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")
# Finding the halves of a piece takes time that grows with the square of its length.
_LONGEST_PIECE = 512
# Part of the cache's key: raise it when `_derive_merges` changes.
_MERGES_VERSION = 1


def read_sentencepiece(fields: Fields) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    vocabulary = Vocabulary(fields, _DEFAULT_IDS)
    has_merges = bool(fields.get("merges"))
    # Phi-3's markers swallow the white space after them, which GGUF has no field for.
    identity = [fields.metadata.get(f"general.{key}") for key in ("architecture", "name")]
    is_phi_3 = bool(_PHI_3.search(str(identity)))
    backend = vocabulary.backend(
        vocabulary.stored_merges() if has_merges else _merges_from_scores(fields, vocabulary),
        adds_bos=True,
        strips_after=lambda token: is_phi_3 and token not in _PHI_3_KEEPS_SPACE_AFTER,
        unk_token=vocabulary.named_tokens.get("unk_token"),
        fuse_unk=True,
        byte_fallback=True,
    )
    adds_space = fields.scalar("add_space_prefix", bool, True)
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = sentencepiece_decoder(strips_space=adds_space)
    if adds_space:
        # A text gains a space even if it begins with one, as in SentencePiece. What follows a
        # marker gains one only if it has none, since templates such as Mistral's write their own.
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False),
                pre_tokenizers.Metaspace("▁", prepend_scheme="always", split=False),
            ]
        )
    return backend, vocabulary.named_tokens


def _merges_from_scores(fields: Fields, vocabulary: Vocabulary) -> Merges:
    scores = fields.array("scores", float, int, length=vocabulary.stored_size)
    if any(map(math.isnan, scores)):
        raise fields.malformed("scores", "has an entry that is not a number")
    tokens, types = vocabulary.tokens, vocabulary.types
    if max(map(len, tokens)) > _LONGEST_PIECE:
        raise fields.malformed("tokens", f"has an entry of over {_LONGEST_PIECE} characters")
    # Later versions of marshal's format depend on which objects are shared.
    digest = xxhash.xxh3_128_hexdigest(marshal.dumps((tokens, types, scores), 2))
    ids = disk_cache.fetch(
        "merges",
        f"{_MERGES_VERSION}:{digest}",
        f"the tokenizer of {fields.file_name}",
        lambda: [_derive_merges(tokens, types, scores)],
    ).cast("I")
    return Merges(range(0, len(ids), 2), lambda at: (tokens[ids[at]], tokens[ids[at + 1]]))


def _derive_merges(tokens: list[str], types: list[int], scores: list[float]) -> "array[int]":
    """The ids of each two pieces that make a third, in the order in which they are joined."""
    pieces = {
        token: id_
        for id_, (token, kind) in enumerate(zip(tokens, types, strict=True))
        if kind == NORMAL or (kind == USER_DEFINED and "▁" in token)
    }
    if len({scores[id_] for id_ in pieces.values()}) == 1:
        # Converted from tokenizer.json, which has no scores. Pieces are listed as they were
        # learned, except for runs of spaces, which are joined last.
        scores = [-id_ if token.strip("▁") else -math.inf for id_, token in enumerate(tokens)]
    # Of equal scores SentencePiece takes the leftmost, which is the one that has grown longest.
    ranked = sorted(pieces, key=lambda piece: (-scores[pieces[piece]], -len(piece)))
    merges, find = array("I"), pieces.get
    for piece in ranked:
        for cut in range(len(piece) - 1, 0, -1):
            if (left := find(piece[:cut])) is not None and (right := find(piece[cut:])) is not None:
                merges.extend((left, right))
    return merges
