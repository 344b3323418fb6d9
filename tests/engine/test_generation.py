"""The generation loop, over a runner that says what each test tells it to."""

import json
import threading
from dataclasses import asdict

import numpy as np
import pytest
from engine.scripted import EOS, PROMPT, checksum, complete, wait_until, wait_until_idle
from support.checkpoints import VOCAB_SIZE

from oploom.engine.options import Options
from oploom.engine.results import Usage, join_deltas
from oploom.engine.scheduler import Scheduler
from oploom.errors import GenerationError, PromptTooLongError, RequestError


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(checksum(tokens))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("eos", [2, 70])
def test_any_eos_id_ends_the_reply_unseen(engine_for, tokenizer, eos):
    hello = tokenizer.encode("Hello")
    reply = complete(engine_for([*hello, eos, 50], eos=(2, 70)))
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("Hello", hello, "stop")
    assert reply.usage == Usage(len(PROMPT), len(hello))


def test_eos_first_gives_an_empty_reply(engine_for):
    reply = complete(engine_for([EOS]), logprobs=1)
    assert (reply.text, reply.logprobs, reply.finish_reason) == ("", [], "stop")


def test_ignore_eos_goes_on(engine_for):
    reply = complete(engine_for([50, EOS, 51]), ignore_eos=True, max_tokens=3)
    assert (reply.token_ids, reply.finish_reason) == ([50, EOS, 51], "length")


def test_max_tokens_ends_the_reply_without_a_spare_step(engine_for):
    engine = engine_for(checksum)
    reply = complete(engine, max_tokens=3)
    assert (reply.token_ids, reply.finish_reason) == (continuation(PROMPT, 3), "length")
    assert engine.runner.chunks == [(0, 3, 1), (3, 1, 1), (4, 1, 1)]


@pytest.mark.parametrize("max_tokens", [None, 1000])
@pytest.mark.parametrize(("prompt_tokens", "reply_tokens"), [(3, 13), (15, 1), (16, 1)])
def test_the_context_ends_the_reply(engine_for, max_tokens, prompt_tokens, reply_tokens):
    reply = complete(engine_for(checksum, context=16), [5] * prompt_tokens, max_tokens=max_tokens)
    assert (reply.usage, reply.finish_reason) == (Usage(prompt_tokens, reply_tokens), "length")


@pytest.mark.parametrize("length", [1, 7, 8, 9, 16, 33])
def test_a_long_prompt_is_fed_in_chunks_and_asks_for_one_row(engine_for, length):
    engine, prompt = engine_for(checksum), list(range(10, 10 + length))
    assert complete(engine, prompt, max_tokens=4).token_ids == continuation(prompt, 4)
    assert sum(outputs for _, _, outputs in engine.runner.chunks) == 4


@pytest.mark.parametrize("length", [1, 3, 4, 20])
def test_logits_come_for_every_position(engine_for, length):
    tokens = list(range(10, 10 + length))
    best = [row.argmax() for row in engine_for(checksum).logits(tokens)]
    assert best == [checksum(tokens[: end + 1]) for end in range(length)]


def test_no_part_of_a_stop_string_is_sent(engine_for):
    deltas = list(engine_for("one two three").stream(PROMPT, Options(stop=("wo th",))))
    assert "".join(delta.text for delta in deltas) == "one t"
    assert deltas[-1].finish_reason == "stop"


def test_text_that_only_began_a_stop_string_is_sent_in_the_end(engine_for, tokenizer):
    assert complete(engine_for("one two"), stop=("two!",)).text == "one two"
    length = len(tokenizer.encode("one two"))
    reply = complete(engine_for("one two"), stop=("two!",), max_tokens=length)
    assert (reply.text, reply.finish_reason) == ("one two", "length")


def test_a_stop_string_in_the_last_allowed_token_is_a_stop(engine_for, tokenizer):
    length = len(tokenizer.encode("one two"))
    reply = complete(engine_for("one two"), stop=("wo",), max_tokens=length)
    assert (reply.text, reply.finish_reason) == ("one t", "stop")


def test_a_character_that_spans_tokens_arrives_whole(engine_for):
    texts = [delta.text for delta in engine_for("é猫🦙").stream(PROMPT, Options())]
    assert texts == ["", "é", "", "", "猫", "", "", "", "🦙", ""]


def test_only_the_last_delta_says_how_it_ended(engine_for):
    *earlier, last = engine_for(checksum).stream(PROMPT, Options(max_tokens=4))
    assert [(delta.finish_reason, delta.usage) for delta in earlier] == [(None, None)] * 3
    assert (last.finish_reason, last.usage) == ("length", Usage(3, 4))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1, "top_p": 0.5}, {"presence_penalty": 1, "logprobs": 2}]
)
def test_bad_logits_fail_their_own_request_only(engine_for, bad, options):
    def script(history):
        if history[0] == 99 and len(history) == 2:
            return np.where(np.arange(VOCAB_SIZE) == 7, bad, 0)
        return checksum(history)

    engine = engine_for(script)
    healthy = engine.stream(PROMPT, Options(max_tokens=4))
    first = next(healthy)
    with pytest.raises(GenerationError, match="position 2 hold NaN or infinity"):
        complete(engine, [99], **options)
    assert join_deltas([first, *healthy]).token_ids == continuation(PROMPT, 4)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.01, "top_p": 0.3}])
def test_logprobs_are_the_models_own_and_strict_json(engine_for, options):
    row = np.full(VOCAB_SIZE, -np.inf)
    row[[50, 40, 60]] = np.log([0.5, 0.3, 0.2]) + 80
    reply = complete(engine_for([row]), max_tokens=1, logprobs=5, **options)
    (entry,) = reply.logprobs
    assert (entry.token_id, len(entry.top), list(entry.top)[:3]) == (50, 5, [50, 40, 60])
    chances = np.exp([entry.logprob, *entry.top.values()])
    np.testing.assert_allclose(chances, [0.5, 0.5, 0.3, 0.2, 0, 0], atol=1e-5)
    assert json.dumps(asdict(reply), allow_nan=False)


@pytest.mark.parametrize(("count", "listed"), [(0, 0), (1, 1), (10**6, VOCAB_SIZE)])
def test_logprobs_list_as_many_alternatives_as_there_are(engine_for, count, listed):
    reply = complete(engine_for(checksum), max_tokens=2, logprobs=count)
    assert [entry.token_id for entry in reply.logprobs] == reply.token_ids
    assert [len(entry.top) for entry in reply.logprobs] == [listed, listed]


def test_interleaved_streams_keep_to_their_own_pages(engine_for):
    engine, prompts = engine_for(checksum), [[10] * 9, [11, 12]]
    streams = [engine.stream(prompt, Options(max_tokens=7)) for prompt in prompts]
    in_turns = list(zip(*streams, strict=True))
    replies = [join_deltas(deltas).token_ids for deltas in zip(*in_turns, strict=True)]
    assert replies == [continuation(prompt, 7) for prompt in prompts]


def test_closing_or_dropping_a_stream_stops_its_work(engine_for):
    engine = engine_for(checksum)
    engine.runner.permits = permits = threading.Semaphore(0)
    closed, dropped, unread = (engine.stream([i, 5], Options()) for i in (10, 11, 12))
    assert engine.stats().waiting == 0
    closed.start(), dropped.start(), permits.release(3)
    next(closed), next(dropped)
    assert engine.stats().running == 2
    closed.close()
    del dropped
    permits.release(1)
    wait_until_idle(engine)
    assert list(closed) == [] and engine.stats().steps <= 4
    assert unread.timing.queued is None


def test_a_reader_that_never_reads_holds_nobody_back(engine_for):
    engine = engine_for(checksum, context=16, pages=4)
    idle = engine.stream([9], Options())
    idle.start()
    assert complete(engine).token_ids == continuation(PROMPT, 13)
    assert idle.result().token_ids == continuation([9], 15)


def test_a_step_that_raises_fails_only_the_request_that_caused_it(engine_for):
    engine = engine_for(lambda history: checksum(history) + 0 // (history[0] - 99))
    engine.runner.permits = permits = threading.Semaphore(0)
    streams = [engine.stream([first], Options(max_tokens=9)) for first in (10, 99, 11)]
    for stream in streams:
        stream.start()
    permits.release(100)
    with pytest.raises(GenerationError, match="ZeroDivisionError"):
        streams[1].result()
    assert [s.result().token_ids for s in streams[::2]] == [continuation([i], 9) for i in (10, 11)]
    assert engine.stats().failure is None


def test_when_the_engine_dies_every_request_fails_and_none_hangs(engine_for, monkeypatch):
    engine = engine_for(checksum)
    monkeypatch.setattr(Scheduler, "schedule", lambda self: [][0])
    for _ in range(2):
        with pytest.raises(GenerationError, match="engine stopped with IndexError"):
            complete(engine)
    assert "IndexError" in engine.stats().failure


def test_a_prefix_is_reused_to_the_token_and_reported(engine_for):
    engine, prompt = engine_for(checksum), list(range(10, 20))
    replies = [complete(engine, prompt, max_tokens=4) for _ in range(3)]
    assert [reply.token_ids for reply in replies] == [continuation(prompt, 4)] * 3
    assert [reply.usage.cached_tokens for reply in replies] == [0, 9, 9]
    # The next turn finds the reply too, but for its last token, which the model never read.
    assert complete(engine, [*prompt, *replies[0].token_ids, 7]).usage.cached_tokens == 13
    assert complete(engine, [*prompt[:6], 7, 8]).usage.cached_tokens == 6
    assert complete(engine, prompt[1:]).usage.cached_tokens == 0
    assert engine.stats().cached_tokens == 9 + 9 + 13 + 6


@pytest.mark.parametrize("length", [1, 2, 4, 20])
def test_prompt_logprobs_cover_all_but_the_first_token_even_if_cached(engine_for, length):
    engine = engine_for(checksum)
    prompt = [9, *continuation([9], length)][:length]
    complete(engine, prompt, max_tokens=1)
    first, second = engine.stream(prompt, Options(max_tokens=2, prompt_logprobs=1))
    likeliest = pytest.approx(10 - np.log(np.exp(10) + VOCAB_SIZE - 1), abs=1e-5)
    entries = [(each.token_id, each.logprob, each.top) for each in first.prompt_logprobs]
    assert entries == [(token, likeliest, {token: likeliest}) for token in prompt[1:]]
    assert (second.prompt_logprobs, second.usage.cached_tokens) == (None, 0)


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        ([], RequestError, "empty"),
        ([5] * 65, PromptTooLongError, "65 tokens.*holds 64"),
        ([5, VOCAB_SIZE], RequestError, f"{VOCAB_SIZE} is out of range.*0 to {VOCAB_SIZE - 1}"),
        ([-1], RequestError, "-1 is out of range"),
        ([2**70], RequestError, "out of range"),
        ([1.0], RequestError, "must be an integer"),
        ([True], RequestError, "must be an integer"),
        (np.ones((1, 2), int), RequestError, "must be an integer"),
        (b"hello", RequestError, "list of token ids"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_stream_starts(engine_for, prompt, error, message):
    engine = engine_for(checksum)
    with pytest.raises(error, match=message):
        engine.stream(prompt, Options())
    with pytest.raises(error, match=message):
        engine.logits(prompt)


def test_a_biased_token_must_exist(engine_for):
    with pytest.raises(RequestError, match="out of range"):
        engine_for(checksum).stream(PROMPT, Options(logit_bias={VOCAB_SIZE: 1.0}))


def test_a_closed_engine_never_steps(engine_for):
    engine = engine_for(checksum)
    engine.runner.permits = permits = threading.Semaphore(1)
    stream, unstarted = (engine.stream(PROMPT, Options()) for _ in range(2))
    next(stream)
    wait_until(lambda: engine.stats().steps == 2)
    closer = threading.Thread(target=engine.close)
    closer.start()
    wait_until(engine._refusal)
    permits.release(10)
    closer.join()
    engine.close()
    for refused in stream.result, unstarted.result, lambda: engine.stream(PROMPT, Options()):
        with pytest.raises(RequestError, match="closed"):
            refused()
    assert (engine.runner.closes, len(engine.runner.chunks)) == (1, 2)
