"""Sampling, against transformers' logits processors and the odds that they define."""

import numpy as np
import pytest
import torch
import transformers

from oploom.engine.distribution import candidates, draw
from oploom.engine.options import Options
from oploom.engine.sampling import Sampler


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


def choices(logits, options, count):
    sampler, tokens = Sampler(options, [0], len(logits)), []
    for _ in range(count):
        tokens.append(sampler.choose(logits))
        sampler.record(tokens[-1])
    return tokens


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
    sampler = Sampler(options, prompt, size)
    for token in reply:
        sampler.record(token)
    tokens, weights = candidates(sampler.adjust(logits), options)
    expected = transformers_odds(logits, prompt + reply, options)
    np.testing.assert_array_equal(tokens, np.flatnonzero(expected))
    np.testing.assert_allclose(weights / weights.sum(), expected[tokens], rtol=1e-4)


def test_presence_and_frequency_count_the_reply_but_not_the_prompt():
    sampler = Sampler(Options(presence_penalty=0.5, frequency_penalty=0.25), [0, 0, 1], 4)
    for token in [1, 2, 2, 2]:
        sampler.record(token)
    logits = np.ones(4, np.float32)
    assert sampler.adjust(logits).tolist() == [1, 0.25, -0.25, 1]
    assert logits.tolist() == [1, 1, 1, 1]


def test_tokens_are_drawn_as_often_as_their_odds_say():
    logits, count = random_logits(1500), 5000
    options = Options(temperature=1.2, top_p=0.6, seed=1)
    expected = count * transformers_odds(logits, [0], options)
    drawn = np.bincount(choices(logits, options, count), minlength=len(logits))
    assert (np.abs(drawn - expected) <= 4 * np.sqrt(expected)).all()


@pytest.mark.parametrize("size", [1, 511, 512, 513, 5000])
def test_a_draw_inverts_the_running_sum(size):
    weights = np.random.default_rng(size).uniform(0.1, 1, size).astype(np.float32)
    middles = (weights.cumsum(dtype=np.float64) - weights / 2) / weights.sum(dtype=np.float64)
    assert [draw(weights, middle) for middle in middles] == list(range(size))


@pytest.mark.parametrize("seed", range(10))
def test_the_extreme_draws_never_land_on_an_impossible_token(seed):
    weights = np.zeros(4000, np.float32)
    weights[700:2100] = np.random.default_rng(seed).uniform(0.1, 1, 1400)
    assert (draw(weights, 0.0), draw(weights, 1 - 2**-53)) == (700, 2099)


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
