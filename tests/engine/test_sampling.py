"""Sampling, against transformers' logits processors and the odds that they define."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import oploom
from oploom import ops
from oploom.engine.options import Options
from oploom.engine.sampling import Choices, Sampler
from oploom.ops.sampling import FAILED, Choice, adjust, odds


def random_logits(size, spread=3.0, seed=0):
    return np.random.default_rng(seed).normal(0, spread, size).astype(np.float32)


def transformers_odds(logits, seen, options):
    """The processors that `generate` would apply, in its order."""
    processors = transformers.LogitsProcessorList()
    if options.logit_bias:
        biases = [[[token], bias] for token, bias in options.logit_bias.items()]
        processors.append(transformers.SequenceBiasLogitsProcessor(biases))
    processors.append(transformers.RepetitionPenaltyLogitsProcessor(options.repetition_penalty))
    processors.append(transformers.TemperatureLogitsWarper(options.temperature))
    if options.top_k:
        processors.append(transformers.TopKLogitsWarper(options.top_k))
    if options.top_p < 1:
        processors.append(transformers.TopPLogitsWarper(options.top_p))
    processors.append(transformers.MinPLogitsWarper(options.min_p))
    scores = processors(torch.tensor([seen]), torch.tensor(logits[None], dtype=torch.float64))
    return scores.softmax(-1)[0].numpy()


def inputs(sampler, count=1, masks=()):
    """The choices at so many positions in a row, all from row 0."""
    made = Choices()
    sampler.add_choices(made, 0, [0] * (count - 1), masks)
    table, words = np.reshape(made.table, (-1, Choice.WIDTH)), np.array(made.words, np.int32)
    table[:, Choice.ROW] = 0
    return table, words


def choices(logits, options, count, device="cpu"):
    arguments = inputs(Sampler(options, [0]), count)
    return oploom.run(ops.Sample(), logits[None], *arguments, device=device).numpy().tolist()


@pytest.mark.parametrize(("size", "spread"), [(7, 1), (331, 0.5), (1025, 3), (49152, 4)])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7},
        {"top_k": 1},
        {"top_k": 40, "temperature": 1.5},
        {"top_k": 10**6},
        {"top_p": 0.0},
        {"top_p": 0.3},
        {"top_p": 0.9, "temperature": 0.8},
        {"min_p": 0.05},
        {"min_p": 1.0},
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.6, "logit_bias": {1: 4.0, 5: -3.0}},
        {"temperature": 1.3, "top_k": 200, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_the_odds_are_those_of_transformers(size, spread, settings):
    logits, options = random_logits(size, spread), Options(**{"temperature": 1.0} | settings)
    prompt, reply = [1, 2, 2], [int(logits.argmax()), 4]
    sampler = Sampler(options, prompt)
    for token in reply:
        sampler.record(token)
    (choice,), words = inputs(sampler)
    weights = odds(adjust(logits, choice, words), choice)
    expected = transformers_odds(logits, prompt + reply, options)
    np.testing.assert_array_equal(np.flatnonzero(weights), np.flatnonzero(expected))
    np.testing.assert_allclose(weights / weights.sum(), expected, rtol=1e-4)
    options = replace(options, seed=size)
    assert choices(logits, options, 12) == choices(logits, options, 12, "reference")


def test_presence_and_frequency_count_the_reply_but_not_the_prompt():
    sampler = Sampler(Options(presence_penalty=0.5, frequency_penalty=0.25), [0, 0, 1])
    for token in [1, 2, 2, 2]:
        sampler.record(token)
    logits = np.ones(4, np.float32)
    (choice,), words = inputs(sampler)
    assert adjust(logits, choice, words).tolist() == [1, 0.25, -0.25, 1]
    assert logits.tolist() == [1, 1, 1, 1]


def test_tokens_are_drawn_as_often_as_their_odds_say():
    logits, count = random_logits(1500), 5000
    options = Options(temperature=1.2, top_p=0.6, seed=1)
    expected = count * transformers_odds(logits, [0], options)
    drawn = np.bincount(choices(logits, options, count), minlength=len(logits))
    assert (np.abs(drawn - expected) <= 4 * np.sqrt(expected)).all()


@pytest.mark.parametrize("size", [2, 33, 49152])
def test_even_odds_give_even_and_independent_draws(size):
    tokens = np.array(choices(np.zeros(size, np.float32), Options(temperature=1, seed=3), 4001))
    for pattern in (tokens % 2, tokens * 2 // (size + size % 2)):
        pairs = np.bincount(pattern[:-1] * 2 + pattern[1:], minlength=4)
        assert (np.abs(pairs - 1000) < 170).all()


def test_close_odds_nearly_always_draw_the_same_token():
    logits, options = random_logits(5000), Options(temperature=1, seed=5)
    near = logits + random_logits(5000, spread=0.1, seed=1)
    assert np.equal(choices(logits, options, 500), choices(near, options, 500)).mean() > 0.85


@pytest.mark.parametrize("temperature", [0, 1])
def test_only_allowed_tokens_are_drawn(temperature):
    logits, sampler = random_logits(100), Sampler(Options(temperature=temperature, seed=0), [0])
    logits[[33, 99]] = -20

    def drawn(allowed):
        mask = sum(1 << token for token in allowed).to_bytes(16, "little")
        arguments = inputs(sampler, 40, [mask] * 40)
        return set(oploom.run(ops.Sample(), logits[None], *arguments).numpy().tolist())

    assert drawn([33, 99, 120]) == ({33, 99} if temperature else {33})
    assert drawn([120]) == {FAILED}


def test_a_seed_decides_the_reply():
    def reply(seed):
        return tuple(choices(np.zeros(300, np.float32), Options(temperature=1, seed=seed), 20))

    assert reply(7) == reply(7)
    assert len({reply(seed) for seed in (0, 7, -7, 2**80, None, None)}) == 6


def test_greedy_takes_the_lowest_id_of_a_tie():
    assert choices(np.array([0, 3, 3], np.float32), Options(top_p=0.5), 2) == [1, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [1e-4, 1e-40, 5e-324])
def test_a_tiny_temperature_is_greedy(temperature):
    logits = random_logits(1000)
    logits[::7] = -np.inf
    assert set(choices(logits, Options(temperature=temperature, top_p=0.9), 5)) == {logits.argmax()}
