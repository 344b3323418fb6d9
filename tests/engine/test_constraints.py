"""Replies that are held to a schema, a pattern or a grammar."""

import itertools
import json
import re

import numpy as np
import pytest
from engine.scripted import ROOMY, checksum, complete
from support.checkpoints import VOCAB_SIZE

from oploom.engine import constraints
from oploom.engine.constraints import Constraint
from oploom.engine.options import check_options
from oploom.errors import GenerationError, RequestError

SCHEMA = {
    "type": "object",
    "properties": {
        "a rather long name": {"enum": ["crimson", "é猫"]},
        "counts": {"type": "array", "items": {"enum": [1, 22]}, "minItems": 1, "maxItems": 3},
        "note": {"type": "string", "maxLength": 4},
    },
    "required": ["a rather long name", "counts", "note"],
    "additionalProperties": False,
}


def noise(history):
    return np.random.default_rng(checksum(history)).normal(0, 2, VOCAB_SIZE)


@pytest.fixture
def held(engine_for):
    def ask(engine=None, **options):
        engine = engine or engine_for(noise, limits=ROOMY, context=250)
        return complete(engine, **check_options({"temperature": 1, "seed": 0} | options))

    return ask


@pytest.mark.parametrize("seed", range(6))
def test_noise_is_held_to_a_schema(held, seed):
    reply = held(json_schema=SCHEMA, seed=seed, speculate=bool(seed % 2))
    value = json.loads(reply.text)
    assert list(value) == SCHEMA["required"] and reply.finish_reason == "stop"
    assert value["a rather long name"] in ("crimson", "é猫") and len(value["note"]) <= 4
    assert 1 <= len(value["counts"]) <= 3 and set(value["counts"]) <= {1, 22}


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "(yes|no): [0-9]{2,4}"},
        {"grammar": 'start: ("yes" | "no") ": " /[0-9]{2,4}/'},
        {"grammar": 'root ::= ("yes" | "no") ": " digit digit digit? digit?\r\ndigit ::= [0-9]'},
    ],
)
@pytest.mark.parametrize("ignore_eos", [False, True])
def test_patterns_lark_and_gbnf_are_obeyed(held, constraint, ignore_eos):
    texts = {held(seed=seed, ignore_eos=ignore_eos, **constraint).text for seed in range(5)}
    assert len(texts) > 1 and all(re.fullmatch("(yes|no): [0-9]{2,4}", text) for text in texts)


def test_forced_tokens_go_in_one_pass_and_change_nothing(engine_for, held):
    options = {"json_schema": SCHEMA, "logprobs": 2}
    roomy = engine_for(noise, limits=ROOMY, context=250)
    narrow = engine_for(noise, limits=type(ROOMY)(8, 1, 4), context=250)
    reply = held(roomy, **options)
    assert reply == held(narrow, **options)
    assert narrow.stats().steps == len(reply.token_ids) > 2 * roomy.stats().steps

    single = engine_for(noise, limits=ROOMY)
    assert held(single, regex="The lazy dog").text == "The lazy dog"
    assert single.stats().steps == 1


def test_guesses_under_a_constraint_change_nothing(engine_for, held):
    engine = engine_for(lambda history: 40 + len(history) % 3, limits=ROOMY, context=250)
    options = {"regex": "[A-Z]{30}[a-z][A-Z]{30}", "logprobs": 0}
    guessed = held(engine, speculate=True, **options)
    assert engine.stats().accepted_tokens > 0
    assert guessed.logprobs == held(engine, **options).logprobs


def test_a_constraint_that_breaks_fails_only_its_request(held, engine_for, monkeypatch):
    engine = engine_for(noise, limits=ROOMY, context=250)
    with monkeypatch.context() as patch:
        patch.setattr(Constraint, "forced", lambda self: 1 / 0)
        with pytest.raises(GenerationError, match="ZeroDivisionError"):
            held(engine, regex="ab")
    assert held(engine, regex="ab").text == "ab"


def test_a_slow_grammar_is_not_followed_ahead(held, engine_for, monkeypatch):
    engine = engine_for(noise, limits=ROOMY, context=250)
    monkeypatch.setattr(constraints, "thread_time", itertools.count().__next__)
    assert held(engine, regex="(ab c){9}").text == "ab c" * 9
    assert engine.stats().drafted_tokens == 0


@pytest.mark.parametrize("max_tokens", [1, 2, 5])
def test_max_tokens_cuts_forced_tokens_short(held, max_tokens):
    reply = held(json_schema=SCHEMA, max_tokens=max_tokens)
    assert (len(reply.token_ids), reply.finish_reason) == (max_tokens, "length")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": "{"}, "json_schema is not valid"),
        ({"json_schema": {"type": "colour"}}, "json_schema cannot be used.*colour"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema cannot be used"),
        ({"json_schema": {"const": object()}}, "json_schema must be a JSON schema"),
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"regex": "a" * (2**20 + 1)}, "at most 1,048,576"),
        ({"grammar": "start: missing"}, "missing"),
        ({"regex": "a", "grammar": "b"}, "cannot be combined"),
    ],
)
def test_a_bad_constraint_is_refused_by_name(held, options, message):
    with pytest.raises(RequestError, match=f"(?s){message}"):
        held(**options)
