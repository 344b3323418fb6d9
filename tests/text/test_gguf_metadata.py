"""The roles of a GGUF file's tokens, its templates, and metadata that is wrong."""

import math
import random
import re

import pytest
from gguf import TokenType
from llguidance import LLMatcher, LLTokenizer
from support.gguf_tokenizers import ggml, metadata_of
from support.sentencepiece_style import BOS_ID, EOS_ID, save_sentencepiece_style
from transformers import AutoTokenizer

from oploom.errors import CheckpointError, RequestError, UnsupportedModelError
from oploom.host import disk_cache
from oploom.text import TextStream, Tokenizer
from oploom.text.gguf import sentencepiece

TEMPLATE = "tokenizer.chat_template"
TOKENS, TYPES, SCORES = ggml(tokens=0, token_type=0, scores=0)


@pytest.fixture(scope="module")
def gpt2(tiny_llama):
    return metadata_of(AutoTokenizer.from_pretrained(tiny_llama), "gpt-2")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = save_sentencepiece_style(tmp_path_factory.mktemp("llama"))
    return metadata_of(AutoTokenizer.from_pretrained(folder))


@pytest.fixture(params=["gpt2", "llama"])
def metadata(request):
    return request.getfixturevalue(request.param)


def load(metadata, **fields):
    return Tokenizer.from_gguf(metadata | ggml(**fields), "model.gguf")


def extended(metadata, kind, *tokens):
    """The metadata with more tokens, and the id of the first."""
    more = {TOKENS: list(tokens), TYPES: [int(kind)] * len(tokens), SCORES: [-1e3] * len(tokens)}
    longer = {key: metadata[key] + more[key] for key in more if key in metadata}
    return metadata | longer, len(metadata[TOKENS])


def user(content):
    return [{"role": "user", "content": content}]


def test_every_kind_of_prompt_has_exactly_one_bos(llama):
    tokenizer = load(llama)
    chat = tokenizer.encode_chat(user("Hello"))
    assert tokenizer.encode_prompt("<s>[INST] Hello [/INST]") == chat
    marked = tokenizer.encode_chat(user("<s>"))
    for ids in (chat, marked, tokenizer.encode_prompt("Hello"), tokenizer.encode_prompt("")):
        assert (ids[0], ids.count(BOS_ID)) == (BOS_ID, 1)


@pytest.mark.parametrize(
    ("fields", "ids"),
    [
        ({"pre": "gpt-2"}, []),
        ({"pre": "gpt-2", "add_bos_token": True, "add_eos_token": True}, [1, 2]),
        ({"pre": "llama-bpe"}, [1]),
        ({"pre": "llama-bpe", "add_bos_token": False}, []),
        ({"pre": "llama-bpe", "bos_token_id": 2**32 - 1}, []),
    ],
)
def test_the_file_or_else_its_family_says_what_a_prompt_gains(gpt2, fields, ids):
    assert load(gpt2 | ggml(bos_token_id=1, eos_token_id=2), **fields).encode_prompt("") == ids


def test_text_after_a_marker_begins_with_one_space(llama):
    tokenizer = load(llama)
    expected = [EOS_ID, *tokenizer.encode("one")]
    assert tokenizer.encode("</s>one") == tokenizer.encode("</s> one") == expected


@pytest.mark.parametrize(("architecture", "text"), [("phi3", "one"), ("llama", "\none")])
def test_the_markers_of_phi_3_swallow_white_space(llama, architecture, text):
    metadata, marker = extended(llama, TokenType.CONTROL, "<|user|>")
    tokenizer = load(metadata | {"general.architecture": architecture})
    assert tokenizer.encode("<|user|>\none") == [marker, *tokenizer.encode(text)]


def test_runs_of_spaces_are_tokens_in_gemmas_files(llama):
    metadata, two = extended(llama, TokenType.USER_DEFINED, "  ", "   ")
    tokenizer = load(metadata, add_space_prefix=False)
    ids = tokenizer.encode("     one")
    assert ids == [two + 1, two, *tokenizer.encode("one")]
    assert "".join(map(TextStream(tokenizer, []).push, ids)) == "     one"


def test_user_defined_markers_are_shown_but_only_a_template_writes_them(metadata):
    metadata, opener = extended(metadata, TokenType.USER_DEFINED, "<think>", "</think>")
    tokenizer = load(metadata | {TEMPLATE: "{{ messages[0].content }}<think>"})
    prompt = tokenizer.chat_prompt(user("<think></think>"))
    assert [id_ for id_ in prompt.token_ids if id_ >= opener] == [opener]
    assert prompt.markup.starts_in_reasoning
    assert (tokenizer.marker_id("<think>"), tokenizer.token_bytes(opener)) == (opener, b"<think>")


@pytest.mark.parametrize("kind", [TokenType.UNUSED, TokenType.USER_DEFINED, TokenType.UNKNOWN])
def test_padding_has_no_text(metadata, kind):
    size = len(metadata[TOKENS])
    metadata, _ = extended(metadata, kind, f"[PAD{size}]", "", "<last>", f"[PAD{size + 3}]")
    tokenizer = load(metadata)
    assert tokenizer.vocab_size == size + 3
    assert [tokenizer.token_bytes(size + offset) for offset in (0, 1, 3)] == [None] * 3


def test_a_role_makes_a_marker_special_but_not_ordinary_text(metadata):
    metadata, end = extended(metadata, TokenType.NORMAL, "<|end|>")
    letter = metadata[TOKENS].index("a")
    tokenizer = load(metadata, eos_token_id=end, padding_token_id=letter, mask_token_id=10**6)
    assert tokenizer.encode("<|end|>") == [end]
    assert (tokenizer.token_bytes(end), tokenizer.token_bytes(letter)) == (None, b"a")


def test_templates_are_chosen_by_name_and_know_the_tokens(llama):
    templates = {
        TEMPLATE: "\N{BOM}{{ bos_token }}\r\n",
        f"{TEMPLATE}.tool_use": "{{ eos_token }}",
        f"{TEMPLATE}s": ["tool_use"],
    }
    tokenizer = load(llama | templates)
    assert tokenizer.encode_chat(user("a")) == [BOS_ID]
    assert tokenizer.encode_chat(user("a"), {"tools": [{"name": "f"}]}) == [EOS_ID]
    with pytest.raises(RequestError, match="no default chat template"):
        load({key: llama[key] for key in llama if key != TEMPLATE}).encode_chat(user("a"))
    with pytest.raises(CheckpointError, match=f"model.gguf, {TEMPLATE} is not a string"):
        load(llama | {TEMPLATE: 1})


def test_the_tokens_that_a_constraint_forces_spell_its_text(metadata):
    tokenizer, text = load(metadata), "one  two 日本"
    vocabulary = LLTokenizer(tokenizer.to_json(), tokenizer.vocab_size, [EOS_ID])
    ids = LLMatcher(vocabulary, LLMatcher.grammar_from_regex(text)).compute_ff_tokens()
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() == text


def test_merges_are_derived_once_for_each_vocabulary(llama, monkeypatch, tmp_path):
    monkeypatch.setenv("OPLOOM_CACHE", str(tmp_path))
    expected = load(llama).encode("one two three")
    load(llama, scores=llama[SCORES][::-1])
    assert [entry.kind for entry in disk_cache.entries()] == ["merges"] * 2
    monkeypatch.delattr(sentencepiece, "_derive_merges")
    assert load(llama).encode("one two three") == expected


def test_a_vocabulary_may_have_no_merges():
    tokenizer = load({}, model="llama", tokens=[*"?^$▁a"], scores=[0.0] * 5)
    assert tokenizer.encode("aab") == [3, 4, 4, 0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": "bert"}, "model is 'bert', which is not supported"),
        ({"model": None}, "model is missing"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces is set"),
        ({"normalizer.lowercase": True}, "normalizer.lowercase is set"),
    ],
)
def test_what_is_not_implemented_is_named(llama, fields, message):
    with pytest.raises(UnsupportedModelError, match=f"model.gguf, tokenizer.ggml.{message}"):
        load(llama, **fields)


SMALL = ggml(model="gpt2", pre="gpt-2", tokens=["a", "b", "ab"], merges=["a b"])
SCORED = {"model": "llama", "merges": None}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pre": 1}, "pre is 1, which is not of type str"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": []}, "tokens is empty"),
        ({"tokens": "ab"}, "tokens is not an array of str"),
        ({"tokens": ["a", 1]}, "tokens is not an array of str"),
        ({"tokens": ["a", "\udc80"]}, "tokens has an entry that is not UTF-8"),
        ({"tokens": ["a", "b", "a"]}, "tokens has 'a' more than once"),
        ({"token_type": [1]}, "token_type has 1 entries for 3 tokens"),
        ({"token_type": [1, 1, 9]}, "token_type has the unknown type 9"),
        ({"merges": None}, "merges is missing"),
        ({"merges": ["ab"]}, "merges does not fit the tokens: 'ab' is not a pair"),
        ({"merges": ["a c"]}, "Token `c` out of vocabulary"),
        ({"merges": ["b a"]}, "Token `ba` out of vocabulary"),
        ({"merges": ["ab ab"]}, "merges has an entry that is longer than any token"),
        ({"eos_token_id": 3}, "eos_token_id is 3, among 3 tokens"),
        ({"bos_token_id": 1.0}, "bos_token_id is 1.0, which is not of type int"),
        ({"add_bos_token": True}, "add_bos_token is set, but there is no bos_token_id"),
        (SCORED, "scores is missing"),
        (SCORED | {"scores": [0.0]}, "scores has 1 entries for 3 tokens"),
        (SCORED | {"scores": [0, 0, math.nan]}, "scores has an entry that is not a number"),
        (SCORED | {"scores": [0] * 3, "tokens": [*"ab", "a" * 10**6]}, "over 512 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_metadata_is_named(fields, message):
    with pytest.raises(CheckpointError, match=f"In model.gguf, .*{re.escape(message)}"):
        load(SMALL, **fields)


def test_damaged_metadata_is_refused_or_works(metadata, capfd):
    generator, outcomes = random.Random(0), set()
    junk = [None, "", " ", "é é", "▁", "a", "<0xZZ>", "\ufffd", -1, 0, 3, 4, 2**63, math.inf, [[]]]
    for _ in range(300):
        key = generator.choice(sorted(metadata))
        value = generator.choice(junk)
        if isinstance(items := metadata[key], list) and generator.random() < 0.8:
            at = generator.randrange(len(items))
            value = [*items[:at], value, *items[at + 1 :]]
        try:
            tokenizer = load(metadata | {key: value})
        except CheckpointError:
            outcomes.add("refused")
        else:
            outcomes.add("works")
            tokenizer.decode(tokenizer.encode_prompt("one é 🦙"))
            for id_ in range(tokenizer.vocab_size):
                tokenizer.token_bytes(id_)
    assert outcomes == {"refused", "works"}
    assert "panicked" not in capfd.readouterr().err
