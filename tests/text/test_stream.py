import random

import pytest
from support.texts import TEXTS

from oploom.text import TextStream, Tokenizer

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


@pytest.fixture(scope="module")
def byte_level(tiny_llama):
    return Tokenizer.from_folder(tiny_llama)


def streamed(tokenizer, ids, *, prompt=(), stop=()):
    """The deltas, and whether a stop string ended them."""
    stream = TextStream(tokenizer, prompt, stop)
    return [*map(stream.push, ids), stream.finish()], stream.stopped


def test_deltas_join_into_the_text_that_transformers_decodes(tokenizer, oracle):
    for text in TEXTS:
        ids = oracle.encode(f"{text}{oracle.eos_token}{text}")
        deltas, stopped = streamed(tokenizer, ids)
        assert "".join(deltas) == oracle.decode(ids, skip_special_tokens=True)
        assert not stopped


def test_a_reply_continues_its_prompt_wherever_that_ends(tokenizer):
    text = "one two  日 🦙 three"
    ids = tokenizer.encode_prompt(text)
    for cut in range(len(ids) + 1):
        shown = tokenizer.decode(ids[:cut], skip_special=True).rstrip(REPLACEMENT)
        reply = "".join(streamed(tokenizer, ids[cut:], prompt=ids[:cut])[0])
        assert shown + reply == text


@pytest.mark.parametrize("character", ["🦙", "鬱"])
def test_a_character_of_several_tokens_arrives_whole(tokenizer, character):
    prompt = tokenizer.encode("a")
    ids = tokenizer.encode("a" + character)[len(prompt) :]
    assert len(ids) > 1
    deltas, _ = streamed(tokenizer, ids, prompt=prompt)
    assert deltas == [""] * (len(ids) - 1) + [character, ""]


def test_a_character_cut_short_becomes_a_replacement_character(byte_level):
    deltas, _ = streamed(byte_level, byte_level.encode("a🦙")[:-1])
    assert "".join(deltas) == "a" + REPLACEMENT


def test_random_tokens_stream_as_they_decode(byte_level):
    generator = random.Random(0)
    for _ in range(200):
        ids = generator.choices(range(byte_level.vocab_size + 5), k=20)
        assert "".join(streamed(byte_level, ids)[0]) == byte_level.decode(ids, skip_special=True)


@pytest.mark.parametrize(
    ("text", "stop", "expected", "stops"),
    [
        ("one two three", ["wo th"], "one t", True),
        ("one two three", ["one"], "", True),
        ("one two three", ["three", "two"], "one ", True),
        ("one two three", ["one two three", "tw"], "one ", True),
        ("one two three", ["three!", ""], "one two three", False),
        ("one aaab", ["aab"], "one a", True),
        ("one 日本語", ["本"], "one 日", True),
    ],
)
def test_no_part_of_a_stop_string_is_sent(tokenizer, text, stop, expected, stops):
    deltas, stopped = streamed(tokenizer, tokenizer.encode(text), stop=stop)
    assert ("".join(deltas), stopped) == (expected, stops)


def test_text_is_held_only_while_it_may_begin_a_stop_string(byte_level):
    ids = [byte_level.encode(character)[0] for character in "xabxa"]
    assert streamed(byte_level, ids, stop=["abc"]) == (["x", "", "", "abx", "", "a"], False)


def test_the_prompt_is_no_part_of_a_stop_string(byte_level):
    prompt, ids = byte_level.encode("one"), byte_level.encode(" two")
    deltas, stopped = streamed(byte_level, ids, prompt=prompt, stop=["one two"])
    assert ("".join(deltas), stopped) == (" two", False)


def test_a_special_token_can_be_a_stop_string(tokenizer, oracle):
    ids = tokenizer.encode(f"one <{oracle.bos_token} two")
    deltas, stopped = streamed(tokenizer, ids, stop=[oracle.bos_token])
    assert ("".join(deltas), stopped) == ("one <", True)


def test_any_stop_strings_cut_where_a_plain_search_does(byte_level):
    generator = random.Random(0)

    def letters(most):
        return "".join(generator.choices("abé", k=generator.randint(1, most)))

    for _ in range(1000):
        text, stops = letters(30), [letters(7) for _ in range(generator.randint(1, 5))]
        matches = [(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0]
        _, cut, stop_string = min(matches, default=(0, len(text), None))
        stream = TextStream(byte_level, (), stops)
        shown = "".join(map(stream.push, byte_level.encode(text))) + stream.finish()
        assert (shown, stream.stop_string) == (text[:cut], stop_string)


def test_stop_strings_may_be_long_and_many(byte_level):
    stops = ["a" * 20_000 + "b", *map(str, range(10**5, 2 * 10**5))]
    ids = byte_level.encode("a") * 40_000 + byte_level.encode("b")
    deltas, stopped = streamed(byte_level, ids, stop=stops)
    assert ("".join(deltas), stopped) == ("a" * 20_000, True)
