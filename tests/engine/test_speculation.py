"""Guesses are made where they pay, and never change a reply."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from engine.scripted import EOS, ROOMY, ScriptedRunner, checksum, complete
from support.checkpoints import VOCAB_SIZE

from oploom.engine.options import Options
from oploom.engine.speculation.costs import StepCosts
from oploom.engine.speculation.lookup import Lookup

PASSAGE = list(range(100, 160))


@pytest.fixture
def price(monkeypatch):
    """Sets what a step of so many tokens costs, in place of the clock."""

    def set_price(cost):
        def observe(self, replies, tokens, seconds):
            if len(self.relative) == ROOMY.outputs + 1:
                self.unit = 1.0
                self.relative = [cost(count) for count in range(len(self.relative))]

        monkeypatch.setattr(StepCosts, "observe", observe)

    set_price(lambda tokens: 1 + tokens / 50)
    return set_price


def copier(text):
    """Answers a prompt that is PASSAGE with `text`."""
    return lambda history: [*text, *[EOS] * 30][len(history) - len(PASSAGE)]


def small(script):
    runner = ScriptedRunner(script, context=256, pages=128)
    runner.weight_bytes, runner.limits = 50, replace(ROOMY, outputs=16)
    return runner


def test_a_copy_takes_few_steps(engine_for, price):
    edited = [*PASSAGE[:30], 7, *PASSAGE[31:]]
    engine = engine_for(copier(edited), limits=ROOMY, context=256)
    assert complete(engine, PASSAGE, speculate=True).token_ids == edited
    stats = engine.stats()
    assert stats.steps < 20 and stats.drafted_tokens >= stats.accepted_tokens > 40


@pytest.mark.parametrize("ending", [{}, {"max_tokens": 27}, {"stop": ("x",)}])
def test_a_reply_that_ends_inside_an_accepted_draft_ends_as_a_plain_one(
    engine_for, tokenizer, price, ending
):
    prompt = [*PASSAGE[:28], *tokenizer.encode("x"), 50, EOS, *PASSAGE[31:]]
    engines = [engine_for(copier(prompt), limits=ROOMY, context=256) for _ in range(2)]
    plain = complete(engines[0], prompt, logprobs=1, **ending)
    assert complete(engines[1], prompt, logprobs=1, speculate=True, **ending) == plain
    assert 27 <= len(plain.token_ids) <= 30 and engines[1].stats().steps < 15


def test_guesses_never_come_from_another_request(engine_for, price):
    engine = engine_for(lambda history: history[-1] + 1, limits=ROOMY, context=256)
    for _ in range(2):
        assert complete(engine, [99], max_tokens=60, speculate=True).token_ids == PASSAGE
    assert engine.stats().drafted_tokens == 0


def test_nothing_is_guessed_when_each_token_has_its_full_price(engine_for, price):
    price(lambda tokens: tokens)
    engine = engine_for(copier(PASSAGE), draft=small(copier(PASSAGE)), limits=ROOMY, context=256)
    assert complete(engine, PASSAGE, speculate=True).token_ids == PASSAGE
    assert engine.stats().drafted_tokens <= 2 and not engine._draft.chunks


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_draft_model_that_agrees_spares_most_steps(engine_for, price, temperature):
    engine = engine_for(checksum, draft=small(checksum), limits=ROOMY, context=256)
    options = {"temperature": temperature, "seed": 1, "presence_penalty": 0.5, "ignore_eos": True}
    guessed = complete(engine, max_tokens=200, speculate=True, **options)
    assert engine.stats().steps < 50
    assert guessed.token_ids == complete(engine, max_tokens=200, **options).token_ids


def test_a_slow_first_step_does_not_retire_the_draft_model(engine_for, monkeypatch):
    observe, draft_seconds = StepCosts.observe, iter([1000.0])

    def timed(self, replies, tokens, seconds):
        is_target = len(self.relative) == ROOMY.outputs + 1
        observe(self, replies, tokens, 1 + tokens / 50 if is_target else next(draft_seconds, 0.05))

    monkeypatch.setattr(StepCosts, "observe", timed)
    engine = engine_for(checksum, draft=small(checksum), limits=ROOMY, context=256)
    complete(engine, max_tokens=200, speculate=True, ignore_eos=True)
    assert engine.stats().steps < 50


def test_a_draft_model_that_is_always_wrong_is_seldom_asked(engine_for, price):
    price(lambda tokens: 0.85 + 0.15 * tokens)
    engine = engine_for(checksum, draft=small(lambda history: 1), limits=ROOMY, context=256)
    complete(engine, max_tokens=250, speculate=True)
    assert 0 < sum(outputs for _, _, outputs in engine._draft.chunks) < 60


@pytest.mark.parametrize("fault", [lambda history: np.full(VOCAB_SIZE, np.nan), lambda _: [][0]])
def test_a_broken_draft_model_breaks_no_reply(engine_for, price, fault):
    engine = engine_for(checksum, draft=small(fault), limits=ROOMY)
    guessed = complete(engine, speculate=True)
    assert engine._draft.chunks and guessed.token_ids == complete(engine).token_ids


@pytest.mark.parametrize("seed", range(8))
def test_crowded_replies_with_fallible_guesses_equal_plain_ones(engine_for, price, seed):
    def script(history):
        return 3 + sum(history[-2:]) % 4 if checksum(history) % 5 else 9

    random, draft = Random(seed), small(lambda history: 3 + sum(history[-2:]) % 4)
    draft._pages = random.choice([3, 128])
    engine = engine_for(script, draft=draft, limits=ROOMY, pages=20)
    prompts = [random.choices(range(3, 7), k=random.randint(1, 30)) for _ in range(10)]
    options = Options(temperature=seed % 2, seed=seed, logprobs=1, ignore_eos=True)
    streams = [engine.stream(prompt, replace(options, speculate=True)) for prompt in prompts]
    for stream in streams:
        stream.start()
    guessed = [stream.result().logprobs for stream in streams]
    assert engine.stats().accepted_tokens > 0
    assert guessed == [engine.stream(prompt, options).result().logprobs for prompt in prompts]


def test_a_lookup_resumes_after_an_edit_and_continues_a_cycle():
    tokens = [1, 2, 3, 4, 5, 6, 3, 7, 0]
    lookup = Lookup(tokens, len(tokens))
    tokens += [1, 9, 3]
    assert lookup.guess(3, 0)[0] == [4, 5, 6]
    tokens += [20, 21, 20, 21]
    guesses, chances = lookup.guess(5, 0)
    assert guesses == [20, 21, 20, 21, 20] and chances == sorted(chances, reverse=True)


@pytest.mark.parametrize("cost", [lambda n: 1, lambda n: n, lambda n: max(1, n / 3)])
def test_costs_are_learned_through_noise_stalls_and_drift(cost):
    random, costs, ratios = Random(0), StepCosts(16), []
    for step in range(1500):
        tokens, stall = random.choice([1, 1, 2, 4, 8]), 9 if random.random() < 0.02 else 1
        costs.observe(1, tokens, cost(tokens) * (1 + step / 500) * random.gauss(1, 0.05) * stall)
        ratios += [costs.seconds(8) / costs.seconds(1)] * (step > 300)
    assert np.median(ratios) == pytest.approx(cost(8), rel=0.15)
