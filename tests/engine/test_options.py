"""What options may be, and where their defaults come from."""

import math

import numpy as np
import pytest

from oploom.engine.options import OptionDefaults, check_options
from oploom.errors import CheckpointError, RequestError

SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({}, {}, {"temperature": 0, "top_k": 0, "top_p": 1, "max_tokens": None}),
        ({"temperature": 0.6, "max_new_tokens": 5}, {}, {"temperature": 0, "max_tokens": None}),
        ({}, {"temperature": 0.5}, {"temperature": 0.5, "top_k": 0}),
        ({}, {"top_p": 0.5}, {"temperature": 1, "top_p": 0.5}),
        ({}, {"top_p": None, "seed": 1}, {"temperature": 0}),
        ({"do_sample": True}, {}, {"temperature": 1, "top_k": 50}),
        (SAMPLING, {}, {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}),
        (SAMPLING, {"temperature": None, "stop": None, "tools": None}, {"temperature": 0.6}),
        (SAMPLING, {"temperature": 0, "top_k": 0}, {"temperature": 0, "top_k": 0, "top_p": 0.9}),
    ],
)
def test_the_generation_config_fills_in_what_a_request_leaves_out(config, given, expected):
    options = OptionDefaults(config).fill(given)
    assert {name: getattr(options, name) for name in expected} == expected


def test_a_bad_default_is_the_checkpoints_fault():
    with pytest.raises(CheckpointError, match=r"generation config.*top_p"):
        OptionDefaults({"top_p": 7})


@pytest.mark.parametrize(
    ("name", "value", "plain"),
    [
        ("stop", "end", ("end",)),
        ("stop", [], ()),
        ("max_tokens", np.int64(3), 3),
        ("temperature", np.float32(0.5), 0.5),
        ("logprobs", True, 0),
        ("logprobs", False, None),
        ("logit_bias", {"12": 1, 13: -math.inf}, {12: 1.0, 13: -1e6}),
    ],
)
def test_values_are_reduced_to_plain_types(name, value, plain):
    checked = check_options({name: value})[name]
    assert (checked, type(checked)) == (plain, type(plain))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_tokens", [0, -1, 2.5, "3", True]),
        ("temperature", [-0.1, math.nan, math.inf, "1", 10**400]),
        ("top_k", [-1, 0.5]),
        ("top_p", [-0.1, 1.1]),
        ("min_p", [2]),
        ("repetition_penalty", [0, -1]),
        ("presence_penalty", [math.nan]),
        ("frequency_penalty", [math.inf]),
        ("logit_bias", [[1], {"a": 1}, {1: math.nan}, {1.5: 1}, {1: "2"}]),
        ("seed", [1.5, "1"]),
        ("stop", ["", [""], [1], 5]),
        ("logprobs", [-1, 1.5]),
        ("ignore_eos", ["no"]),
        ("chat_template_kwargs", [[], {1: 2}]),
    ],
)
def test_a_bad_value_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(RequestError, match=f"^{name} must be"):
            check_options({name: value})


def test_an_unknown_option_gets_a_hint():
    with pytest.raises(RequestError, match="Did you mean 'max_tokens'"):
        check_options({"max_new_tokens": 5})
    with pytest.raises(RequestError, match=r"no option 'beams'.*temperature"):
        check_options({"beams": 5})
