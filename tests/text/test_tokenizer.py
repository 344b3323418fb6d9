import pytest
from support.sentencepiece_style import BOS_ID, save_sentencepiece_style
from support.texts import TEXTS

from oploom.errors import RequestError
from oploom.text import Tokenizer


def test_ids_and_text_are_those_of_transformers(tokenizer, oracle):
    assert tokenizer.vocab_size == len(oracle)
    for text in [*TEXTS, f"a{oracle.eos_token}b {oracle.bos_token} c"]:
        ids = tokenizer.encode(text)
        assert ids == oracle.encode(text, add_special_tokens=False)
        assert tokenizer.encode_prompt(text) == oracle.encode(text)
        assert tokenizer.decode(ids) == oracle.decode(ids)
        plain = oracle.decode(ids, skip_special_tokens=True)
        assert tokenizer.decode(ids, skip_special=True) == plain


def test_the_bytes_of_every_token_spell_its_text(tokenizer, oracle):
    [anchor] = oracle.encode("a", add_special_tokens=False)
    for token_id in range(len(oracle)):
        piece = tokenizer.token_bytes(token_id)
        if token_id in oracle.added_tokens_decoder:
            assert piece is None
        else:
            assert "a" + piece.decode(errors="replace") == oracle.decode([anchor, token_id])


@pytest.mark.parametrize("spaces", ["metaspace", "normalizer"])
def test_every_kind_of_prompt_has_exactly_one_bos(tmp_path, spaces):
    tokenizer = Tokenizer.from_folder(save_sentencepiece_style(tmp_path, spaces=spaces))
    chat = tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
    assert tokenizer.encode_prompt("<s>[INST] Hello [/INST]") == chat
    for ids in (chat, tokenizer.encode_prompt("Hello"), tokenizer.encode_prompt("")):
        assert (ids[0], ids.count(BOS_ID)) == (BOS_ID, 1)
    assert BOS_ID not in tokenizer.encode("Hello")


def test_a_repeated_first_token_is_kept_when_the_tokenizer_added_none(tiny_llama):
    assert Tokenizer.from_folder(tiny_llama).encode_prompt("<|im_start|>" * 2) == [1, 1]


def test_ids_in_the_padding_of_a_vocabulary_have_no_text(tokenizer):
    assert tokenizer.decode([*tokenizer.encode("one"), tokenizer.vocab_size]) == "one"
    assert tokenizer.token_bytes(tokenizer.vocab_size) is None


@pytest.mark.parametrize("ids", [[-1], [2**40], [1.5], ["a"], None])
def test_decode_refuses_what_are_not_ids(tiny_llama, ids):
    with pytest.raises(RequestError, match="integers from 0 to 330"):
        Tokenizer.from_folder(tiny_llama).decode(ids)


@pytest.mark.parametrize(
    ("text", "message"), [(b"a", "not bytes"), ("ab\udc80", "character 2 is the lone surrogate")]
)
def test_encode_refuses_what_is_not_text(tiny_llama, text, message):
    tokenizer = Tokenizer.from_folder(tiny_llama)
    for encode in (tokenizer.encode, tokenizer.encode_prompt):
        with pytest.raises(RequestError, match=message):
            encode(text)
