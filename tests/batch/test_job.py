"""The files of a batch, with a function in place of the model."""

import asyncio
import json
import os
import random
import tracemalloc

import pytest
from support.batch_files import read_results, request_line, write_lines

from oploom.batch import open_job
from oploom.errors import GenerationError, OploomError
from oploom.protocols.limits import BODY_BYTES

GOOD = [request_line(name, prompt=f"é {name}") for name in "abc"]

BAD = [
    ('{"custom_id": "x", ', None, "invalid_json_line"),
    ('{"custom_id": "x", ', None, "invalid_json_line"),
    ('["x"]', None, "invalid_json_line"),
    ("[" * 2000, None, "invalid_json_line"),
    ('{"custom_id": "\\ud800"}', None, "invalid_json_line"),
    (request_line("nan", temperature=float("nan")), None, "invalid_json_line"),
    ('{"custom_id": "caf\udce9"}', None, "invalid_encoding"),
    ('{"url": "/v1/completions", "body": {}}', None, "invalid_custom_id"),
    (request_line(7), None, "invalid_custom_id"),
    (request_line(""), None, "invalid_custom_id"),
    (GOOD[0], None, "duplicate_custom_id"),
    (request_line("a", prompt="other"), None, "duplicate_custom_id"),
    (request_line("get").replace("POST", "GET"), "get", "invalid_method"),
    (request_line("url", "/v1/images/edits"), "url", "invalid_url"),
    (request_line("urls", ["/v1/completions"]), "urls", "invalid_url"),
    ('{"custom_id": "body", "url": "/v1/completions"}', "body", "invalid_body"),
    (request_line("stream", stream=True), "stream", "invalid_body"),
]


async def echo(url, body):
    return 200, {"model": "m", "echo": body["prompt"]}


@pytest.fixture
def source(tmp_path):
    return write_lines(tmp_path / "in.jsonl", GOOD)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(source, target):
    def run(answer=echo, model="m", **options):
        with open_job(source, target, model) as job:
            asyncio.run(job.run(answer, lambda result: None, **options))
        return job.tally

    return run


def outcomes(target):
    """What each result says, in an order that does not depend on when it was written."""
    return sorted(
        (result["id"], result["custom_id"], result["error"] or result["response"]["body"])
        for result in read_results(target)
    )


def test_a_result_has_the_fields_of_openais(run, target):
    run()
    first = read_results(target)[0]
    assert first.pop("id").startswith("batch_req_")
    assert first["response"].pop("request_id").startswith("req_")
    response = {"status_code": 200, "body": {"model": "m", "echo": "é a"}}
    assert first == {"custom_id": "a", "response": response, "error": None}


def test_a_bad_line_fails_alone_and_only_once(run, source, target):
    bad = [*BAD, (request_line("long", prompt="x" * BODY_BYTES), None, "line_too_long")]
    write_lines(source, [GOOD[0], "", *(line for line, *_ in bad), *GOOD[1:]])
    tally = run()
    first, *errors, second, third = read_results(target)
    assert [result["custom_id"] for result in (first, second, third)] == ["a", "b", "c"]
    for number, (result, (_, custom_id, code)) in enumerate(zip(errors, bad, strict=True), 3):
        assert (result["custom_id"], result["response"]) == (custom_id, None)
        assert result["error"]["code"] == code
        assert result["error"]["message"].startswith(f"Line {number}: ")
    assert (tally.done, tally.failed) == (len(bad) + 3, len(bad))
    written = target.read_bytes()
    assert run() == tally and target.read_bytes() == written


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_batch(run, source, target, encoding):
    run()
    expected = outcomes(target)
    target.unlink()
    text = f"{GOOD[0]}\n\n \n\ufeff{GOOD[1]} \n{GOOD[2]}"
    source.write_text(text, encoding=encoding, newline="\r\n")
    run()
    assert outcomes(target) == expected


def test_only_a_newline_ends_a_line(run, source, target):
    prompt = "a\u2028b\x85c"
    write_lines(source, [json.dumps(json.loads(request_line("a", prompt=prompt)), ensure_ascii=0)])
    run()
    assert [body["echo"] for *_, body in outcomes(target)] == [prompt]


def test_an_output_cut_at_any_byte_resumes(run, source, target, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    write_lines(source, [GOOD[0], "bad", "bad", GOOD[0]])
    run()
    whole, expected = target.read_bytes(), outcomes(target)
    for size in range(len(whole)):
        target.write_bytes(whole[:size])
        run()
        assert outcomes(target) == expected
        assert target.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size + 1) + 1])


def test_zeros_left_by_a_power_cut_are_dropped(run, target):
    run()
    expected = outcomes(target)
    target.write_bytes(target.read_bytes().splitlines(keepends=True)[0] + bytes(10_000))
    run()
    assert outcomes(target) == expected


def test_random_stops_lose_and_double_nothing(run, source, target):
    chance = random.Random(0)
    lines = [request_line(f"r{i}", prompt=i) for i in range(200)] + [line for line, *_ in BAD]
    write_lines(source, chance.sample(lines, len(lines)))
    run()
    expected = outcomes(target)
    target.unlink()

    async def unreliable(url, body):
        for _ in range(chance.randrange(20)):
            await asyncio.sleep(0)
        if chance.random() < 0.1:
            raise GenerationError("The engine died.")
        return await echo(url, body)

    for _ in range(10):
        with pytest.raises(GenerationError, match="died"):
            run(unreliable, window=8)
    assert 0 < len(read_results(target)) < len(expected)
    run()
    assert outcomes(target) == expected


def test_added_lines_and_deleted_results_are_answered(run, source, target):
    run()
    _, *kept = target.read_text().splitlines()
    target.write_text("\n\n".join(kept), encoding="utf-8-sig", newline="\r\n")
    write_lines(source, [request_line("new", prompt="new"), *reversed(GOOD)])
    asked = []
    run(lambda url, body: asked.append(body["prompt"]) or echo(url, body))
    assert asked == ["new", "é a"]


@pytest.mark.parametrize(
    "content",
    [
        b"my notes",
        b"my notes\n",
        b'{"name": "no newline"}',
        b'{"name": "torn',
        b"{\n}\n",
        b"null",
        bytes(100),
        GOOD[0].encode() + b"\n",
        b'{"id":"batch_req_xyz","custom_id":"a","response":null,"error":{}}',
        b'{"id":"batch_req_xyz","custom_id":"a","resp',
        b'{"id":"\\ud800","response":null}\n',
    ],
)
def test_a_foreign_output_is_left_untouched(run, target, content):
    target.write_bytes(content)
    with pytest.raises(OploomError, match=r"Cannot resume .* line 1"):
        run()
    assert target.read_bytes() == content


@pytest.mark.parametrize(
    ("lines", "model", "extra", "message"),
    [
        ([*GOOD[:2], request_line("c", prompt="edited")], "m", b"", "line 3 .* edited"),
        ([request_line("b", prompt="now first"), *GOOD], "m", b"", "line 2 .* edited"),
        (GOOD, "other", b"", "answered by m, not by other"),
        (GOOD, "m", b'{"id":"batch_\n', "line 4 is not the result"),
        (GOOD, "m", None, "line 4 repeats"),
    ],
)
def test_the_output_of_another_batch_is_left_untouched(
    run, source, target, lines, model, extra, message
):
    run()
    whole = target.read_bytes()
    content = whole + (whole if extra is None else extra) + b'{"id":"batch_'
    target.write_bytes(content)
    write_lines(source, lines)
    with pytest.raises(OploomError, match=message):
        run(model=model)
    assert target.read_bytes() == content


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_input_cannot_be_the_output(run, source, target, link):
    before = source.read_bytes()
    link(source, target)
    with pytest.raises(OploomError, match="is the input"):
        run()
    assert source.read_bytes() == before


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_the_output_must_be_a_file(run, target, make):
    make(target)
    with pytest.raises(OploomError, match="not a regular file"):
        run()


@pytest.mark.parametrize("meddle", [os.unlink, lambda path: path.write_text("mine")])
def test_a_batch_stops_when_another_program_changes_its_output(run, target, meddle):
    with pytest.raises(OploomError, match="another program"):
        run(lambda url, body: (meddle(target), echo(url, body))[1], window=1)
    assert not target.exists() or target.read_text() == "mine"


def test_a_file_of_another_kind_is_refused_whole(run, source, target):
    source.write_text("id,prompt\n1,Hello\n")
    with pytest.raises(OploomError, match=r"No line .* Line 1: .* not valid JSON"):
        run()
    assert not target.exists()


@pytest.mark.parametrize(("n", "lines_in_flight"), [(1, 8), (4, 2), (100, 1)])
def test_the_window_stays_full_and_no_fuller(run, source, n, lines_in_flight):
    write_lines(source, [request_line(f"r{i}", prompt=i, n=n) for i in range(50)])
    flying, seen = set(), []

    async def watch(url, body):
        flying.add(body["prompt"])
        seen.append(len(flying))
        for _ in range(500 if body["prompt"] == 0 else 10):
            await asyncio.sleep(0)
        flying.remove(body["prompt"])
        return await echo(url, body)

    run(watch, window=8)
    assert max(seen) == lines_in_flight
    assert lines_in_flight in seen[-lines_in_flight - 1 :]


def test_memory_does_not_grow_with_the_file(run, source, target):
    def peak(count):
        write_lines(source, [request_line(f"r{i}", prompt="x" * 100) for i in range(count)])
        tracemalloc.start()
        try:
            assert run(window=8).done == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(500) + 50_000 > peak(4000)
