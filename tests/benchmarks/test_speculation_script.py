import pytest
from answers import Answer
from speculation import PROMPTS, run_trial
from speculation_report import PLAIN, SPECULATED, Trial, report

from oploom import OploomError


def answer(tokens, decode_seconds, ended=True, **counts):
    return Answer(list(range(tokens)), ended, decode_seconds, decode_seconds + 1, **counts)


def trial(name, plain, speculated, **peers):
    answers = {PLAIN: plain, SPECULATED: speculated, **peers}
    return Trial("chat", name, "", 0, {label: [each] for label, each in answers.items()})


def test_a_category_is_its_tokens_over_its_time_without_flawed_replies(table_rows):
    trials = [
        trial("long", answer(91, 9), answer(91, 3, drafted=80, accepted=60), peer=answer(51, 10)),
        trial("short", answer(11, 1), answer(11, 2, drafted=20), peer=answer(99, 1, ended=False)),
        trial("endless", answer(999, 99, False), answer(999, 1, False), peer=answer(99, 1)),
    ]
    text = report(trials, {"bench": [1, 8, 9]})
    rows = table_rows(text.partition("Peer's")[0])
    assert rows["chat"][:5] == ["2", "102", "10.0", "20.0", "2.00x"]
    assert rows["chat"][5:] == ["1.71x", "60%", "1.75x", "0.50x (short)"]
    assert table_rows(text)["peer"] == ["5.0 (6.00x)"]
    assert table_rows(text)["bench"] == ["8.0 (2.50x)"]
    assert "Left out for all: endless (hit the cap)." in text
    assert "Left out for peer: short (hit the cap)." in text


def test_a_loop_is_a_flaw_even_if_it_ends_but_a_repeated_phrase_is_not():
    phrase = list(range(20))
    assert Answer(phrase * 4, True, 1, 1).flaw == "loops"
    assert Answer([*phrase, *range(100, 160), *phrase], True, 1, 1).flaw is None
    assert answer(1, 0).flaw == "has no decode step"


def test_a_reply_that_speculation_changes_ends_the_run():
    contenders = {PLAIN: lambda *_: answer(5, 1), SPECULATED: lambda *_: answer(6, 1)}
    with pytest.raises(OploomError, match="changed the reply to 'a name'"):
        run_trial(Trial("chat", "a name", "", 0), [1], {}, contenders)


def test_no_prompt_repeats_a_paragraph_of_another():
    entries = [entry for category in PROMPTS.values() for entry in category]
    paragraphs = [part for entry in entries for part in entry["text"].split("\n\n")]
    assert len(set(paragraphs)) == len(paragraphs)
    assert len({entry["name"] for entry in entries}) == len(entries)


def test_a_real_model_answers_both_ways(benchmark_command, table_rows):
    done = benchmark_command(
        "speculation.py",
        *["HuggingFaceTB/SmolLM2-135M-Instruct", "--threads", 1, "--only", "hostile", "--first", 1],
    )
    assert done.returncode == 0, done.stderr
    row = table_rows(done.stdout)["hostile"]
    assert row[0] == "1" and row[-1].endswith("x (a short fact)")
