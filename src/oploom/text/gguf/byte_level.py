"""Byte-level BPE, which GGUF calls "gpt2".

A file only names its way of splitting text, in `tokenizer.ggml.pre`. Each entry here is what the
tokenizer.json of the model behind that name does, which llama.cpp sometimes only approximates.
"""

from dataclasses import dataclass

import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, PreTokenizer, Punctuation, Split

from oploom.text.gguf.fields import Fields
from oploom.text.gguf.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Scheme:
    steps: tuple[str | PreTokenizer, ...]
    """Applied in order. A string is a regex, whose matches become pieces of their own."""
    nfc: bool = False
    ignore_merges: bool = False
    """Whether a piece that is a token is taken whole, whatever the merges would make of it."""
    adds_bos: bool = False
    """For files that do not say."""


_BYTES = ByteLevel(add_prefix_space=False, use_regex=False)
_GPT2_WORDS_AS_BYTES = ByteLevel(add_prefix_space=False, use_regex=True)
_EACH_DIGIT = Digits(individual_digits=True)
_PUNCTUATION = Punctuation("contiguous")

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"


def _either(*patterns: str) -> str:
    return "|".join((*patterns, _SPACES))


_LLAMA3 = _either(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*")
_QWEN2 = _either(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS + r"[\r\n]*")
_QWEN35 = _either(
    _CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
)
_TEKKEN = _either(*_CASED_WORD, r"\p{N}", _SYMBOLS + r"[\r\n/]*")
_GPT4O = _either(
    *(f"{word}{_CONTRACTION}?" for word in _CASED_WORD), r"\p{N}{1,3}", _SYMBOLS + r"[\r\n/]*"
)
_BLOOM = " ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+"

_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    "\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    _EACH_DIGIT,
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _EACH_DIGIT)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    _either(
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
    ),
)

_SCHEMES_BY_NAMES = {
    "gpt-2 phi-2 mellum granite-docling": Scheme((_GPT2_WORDS_AS_BYTES,)),
    "mpt olmo": Scheme((_GPT2_WORDS_AS_BYTES,), nfc=True),
    "smollm starcoder refact codeshell": Scheme((_EACH_DIGIT, _GPT2_WORDS_AS_BYTES)),
    "command-r": Scheme((_EACH_DIGIT, _GPT2_WORDS_AS_BYTES), nfc=True),
    "falcon": Scheme((_PUNCTUATION, _GPT2_WORDS_AS_BYTES, Digits(), "[0-9][0-9][0-9]")),
    "falcon3": Scheme((_PUNCTUATION, _GPT2_WORDS_AS_BYTES, _EACH_DIGIT)),
    "llama-bpe llama3 llama-v3 pixtral lfm2": Scheme(
        (_LLAMA3, _BYTES), ignore_merges=True, adds_bos=True
    ),
    "glm4 chatglm-bpe": Scheme((_LLAMA3, _BYTES), ignore_merges=True),
    "dbrx smaug-bpe": Scheme((_LLAMA3, _BYTES)),
    "qwen2 deepseek-r1-qwen": Scheme((_QWEN2, _BYTES), nfc=True),
    "qwen35": Scheme((_QWEN35, _BYTES), nfc=True),
    "stablelm2": Scheme((_QWEN2, _BYTES)),
    "tekken": Scheme((_TEKKEN, _BYTES), ignore_merges=True, adds_bos=True),
    "gpt-4o llama4": Scheme((_GPT4O, _BYTES), ignore_merges=True),
    "deepseek-llm": Scheme((*_DEEPSEEK_LLM, _BYTES)),
    "deepseek-coder": Scheme((*_DEEPSEEK_CODER, _BYTES)),
    "deepseek-v3 joyai-llm": Scheme((*_DEEPSEEK_V3, _BYTES)),
    "bloom poro-chat gpt3-finnish": Scheme((_BLOOM, _BYTES)),
    "viking": Scheme((_BLOOM, _EACH_DIGIT, _BYTES)),
}
SCHEMES = {name: scheme for names, scheme in _SCHEMES_BY_NAMES.items() for name in names.split()}


def read_byte_level(fields: Fields) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    scheme = fields.choice("pre", SCHEMES)
    vocabulary = Vocabulary(fields, default_ids={})
    backend = vocabulary.backend(
        vocabulary.stored_merges(), adds_bos=scheme.adds_bos, ignore_merges=scheme.ignore_merges
    )
    if scheme.nfc:
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [Split(Regex(step), "isolated") if isinstance(step, str) else step for step in scheme.steps]
    )
    backend.decoder = decoders.ByteLevel()
    return backend, vocabulary.named_tokens
