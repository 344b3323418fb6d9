"""On a device that queues its work, a step starts before the last tokens are handed out."""

from random import Random

import pytest
from engine.scripted import EOS, PROMPT, ROOMY, ScriptedRunner, checksum, complete, wait_until

from oploom.engine.options import Options
from oploom.engine.reply import Reply
from oploom.engine.scheduler import Chunk
from oploom.errors import GenerationError


@pytest.fixture
def queueing_engine_for(engine_for, monkeypatch):
    def make(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(ScriptedRunner, "queues_steps", True)
            return engine_for(*arguments, **options)

    return make


def sometimes_ends(history):
    return EOS if hash(tuple(history)) % 17 == 0 else 3 + checksum(history) % 4


def test_each_step_starts_before_the_last_token_is_handed_out(queueing_engine_for, monkeypatch):
    engine, steps_by_then, accept = queueing_engine_for(checksum), [], Reply.accept

    def noting(reply, *arguments):
        steps_by_then.append(len(engine.runner.chunks))
        return accept(reply, *arguments)

    monkeypatch.setattr(Reply, "accept", noting)
    complete(engine, max_tokens=6, speculate=False)
    assert steps_by_then == [1, 3, 4, 5, 6, 6]


@pytest.mark.parametrize("seed", range(8))
def test_replies_are_the_same_with_and_without(engine_for, queueing_engine_for, seed):
    random, sizes = Random(seed), {"limits": ROOMY, "context": 40, "pages": [14, 200][seed % 2]}
    requests = [
        (
            random.choices([3, 4], k=random.choice([1, 2, 9])),
            Options(
                max_tokens=random.choice([1, 2, 15, None]),
                temperature=random.choice([0, 1.5]),
                seed=seed,
                logprobs=random.choice([None] * 6 + [1]),
                prompt_logprobs=random.choice([None] * 6 + [1]),
                speculate=random.random() < 0.3,
                repetition_penalty=random.choice([1, 1.3]),
            ),
        )
        for _ in range(12)
    ]

    def replies(engine):
        streams = [engine.stream(*request) for request in requests]
        for stream in streams[:6]:
            stream.start()
        results = [stream.result() for stream in reversed(streams)]
        return [(each.token_ids, each.logprobs, each.prompt_logprobs) for each in results]

    expected = replies(engine_for(sometimes_ends, **sizes))
    assert replies(queueing_engine_for(sometimes_ends, **sizes)) == expected


def test_others_go_on_past_a_cancelled_reply_and_a_step_of_somebody_else(
    engine_for, queueing_engine_for
):
    engine, options = queueing_engine_for(checksum), Options(max_tokens=30, speculate=False)
    cancelled, kept = engine.stream([9], options), engine.stream(PROMPT, options)
    cancelled.start(), kept.start()
    wait_until(lambda: len(engine.runner.chunks) > 8)
    cancelled.close()
    engine.between_steps(lambda state: engine.runner.step([Chunk([5], 0, [63], 1)]))
    assert kept.result().token_ids == complete(engine_for(checksum), max_tokens=30).token_ids


def test_a_step_ahead_that_fails_takes_only_its_own_reply(queueing_engine_for):
    def script(history):
        assert history[0] != 9 or len(history) < 5
        return checksum(history)

    engine, options = queueing_engine_for(script), Options(max_tokens=20, speculate=False)
    failing, sound = engine.stream([9], options), engine.stream(PROMPT, options)
    failing.start(), sound.start()
    with pytest.raises(GenerationError):
        failing.result()
    assert sound.result().token_ids == complete(engine, max_tokens=20, logprobs=0).token_ids
