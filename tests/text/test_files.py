import json
import re

import pytest
import tokenizers
from support.checkpoints import VOCAB_SIZE
from support.files import cut_off, resave, update_json
from support.sentencepiece_style import save_sentencepiece_style
from transformers import AutoTokenizer

from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.text import Tokenizer

CONFIG = "tokenizer_config.json"


def assert_agrees_with_transformers(folder, *texts):
    tokenizer, oracle = Tokenizer.from_folder(folder), AutoTokenizer.from_pretrained(folder)
    assert tokenizer.vocab_size == len(oracle)
    for text in texts:
        ids = tokenizer.encode_prompt(text)
        assert ids == oracle.encode(text)
        plain = oracle.decode(ids, skip_special_tokens=True)
        assert tokenizer.decode(ids, skip_special=True) == plain


@pytest.mark.parametrize("spaces", ["metaspace", "normalizer"])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"legacy": True},
        {"legacy": False, "add_prefix_space": None},
        {"add_prefix_space": False},
        {"tokenizer_class": "LlamaTokenizerFast"},
        {"tokenizer_class": "PreTrainedTokenizerFast"},
    ],
    ids=str,
)
def test_the_config_decides_where_sentencepiece_adds_a_space(tmp_path, spaces, config):
    save_sentencepiece_style(tmp_path, spaces=spaces, **config)
    assert_agrees_with_transformers(tmp_path, "one", " one", "  one", "one</s>two<s> three")


def test_a_byte_level_tokenizer_stays_so_though_it_names_the_llama_class(folder):
    expected = Tokenizer.from_folder(folder).encode("one two é")
    update_json(folder / CONFIG, tokenizer_class="LlamaTokenizerFast")
    assert Tokenizer.from_folder(folder).encode("one two é") == expected


@pytest.mark.parametrize(
    "config",
    [
        {"eos_token": "<end>"},
        {"eos_token": {"__type": "AddedToken", "content": "<end>"}},
        {"extra_special_tokens": ["<end>"]},
        {"extra_special_tokens": {"turn_token": "<end>"}},
        {"additional_special_tokens": ["<end>"]},
        {"added_tokens_decoder": {VOCAB_SIZE: {"content": "<end>", "special": False}}},
        {"added_tokens_decoder": {VOCAB_SIZE: {"content": "<end>", "special": True}}},
        {"added_tokens_decoder": {2: {"content": "<|im_end|>", "special": True, "rstrip": True}}},
        {"pad_token": None},
    ],
    ids=str,
)
def test_tokens_that_the_config_declares_apply(folder, config):
    update_json(folder / CONFIG, **config)
    assert_agrees_with_transformers(folder, "one <end> two<|im_end|> three")


def test_older_checkpoints_declare_tokens_in_a_separate_map(folder):
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<end>"}}))
    assert Tokenizer.from_folder(folder).encode("<end>") == [VOCAB_SIZE]
    assert_agrees_with_transformers(folder, "one<end>two")


def test_truncation_and_padding_left_from_training_are_off(folder):
    long_text = "one two three " * 20
    expected = Tokenizer.from_folder(folder).encode_prompt(long_text)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(8)
    backend.enable_padding(length=512)
    backend.save(str(folder / "tokenizer.json"))
    assert Tokenizer.from_folder(folder).encode_prompt(long_text) == expected


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_saved_on_windows_give_the_same_prompt(folder, encoding, newline):
    template = "{% for message in messages %}\n{{ message.content }}\né\n{% endfor %}\n"
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    for path in folder.iterdir():
        resave(path, encoding, newline)
    tokenizer = Tokenizer.from_folder(folder)
    assert tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "a"}])) == "a\né\n"


@pytest.mark.parametrize("name", ["tokenizer.json", CONFIG, "chat_template.jinja"])
def test_a_file_in_another_encoding_says_which_to_use(folder, name):
    resave(folder / name, "utf-16", "\r\n")
    with pytest.raises(CheckpointError, match=f"{name} .* UTF-8"):
        Tokenizer.from_folder(folder)


@pytest.mark.parametrize("name", ["tokenizer.json", CONFIG])
def test_a_cut_off_file_is_named_as_incomplete(folder, name):
    cut_off(folder / name, 100)
    with pytest.raises(CheckpointError, match=re.escape(f"{folder / name} is incomplete")):
        Tokenizer.from_folder(folder)


@pytest.mark.parametrize(
    "config",
    [{"added_tokens_decoder": {"5": {}}}, {"added_tokens_decoder": [1]}, {"chat_template": [{}]}],
)
def test_a_malformed_config_is_named(folder, config):
    (folder / "chat_template.jinja").unlink()
    update_json(folder / CONFIG, **config)
    with pytest.raises(CheckpointError, match=f"{CONFIG} has a malformed entry"):
        Tokenizer.from_folder(folder)


def test_only_tokenizer_json_is_required(folder):
    expected = Tokenizer.from_folder(folder).encode("one two")
    (folder / CONFIG).unlink()
    assert Tokenizer.from_folder(folder).encode("one two") == expected
    (folder / "tokenizer.json").unlink()
    with pytest.raises(UnsupportedModelError, match=r"no tokenizer\.json.*save_pretrained"):
        Tokenizer.from_folder(folder)
