"""`oploom batch`, with a model."""

import os
import pty
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from support.batch_files import read_results, request_line, write_lines

from oploom.engine.batcher import Batcher

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
LINES, KINDS = 2000, 20


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(oploom, tiny_llama, tmp_path, target):
    def run(lines, *flags):
        source = write_lines(tmp_path / "in.jsonl", lines)
        outcome = oploom("batch", tiny_llama, source, "-o", target, "--threads", 1, *flags)
        return outcome, {result["custom_id"]: result for result in read_results(target)}

    return run


def body(result):
    return result["response"]["body"]


def test_each_endpoint_answers_as_the_python_interface_does(batch, model):
    common = {"model": "gpt-4o-mini", "temperature": 0.8, "seed": 3}
    outcome, results = batch(
        [
            request_line("chat", CHAT, messages=HELLO, max_tokens=20, **common),
            request_line("text", prompt="Once", max_tokens=20, **common),
            request_line("response", "/v1/responses", input=HELLO, max_output_tokens=20, **common),
        ]
    )
    assert (outcome.status, outcome.out) == (0, "")
    assert "Finished with 3 of 3 results (0 failed)" in outcome.err
    options = {"max_tokens": 20, "temperature": 0.8, "seed": 3}
    said, continued = model.chat(HELLO, **options).text, model.generate("Once", **options).text
    assert ChatCompletion.model_validate(body(results["chat"])).choices[0].message.content == said
    assert Completion.model_validate(body(results["text"])).choices[0].text == continued
    assert Response.model_validate(body(results["response"])).output_text == said


def test_a_refused_request_fails_alone(batch):
    outcome, results = batch(
        [
            request_line("long", prompt="x " * 2000),
            request_line("cold", prompt="Once", temperature=-1),
            request_line("good", prompt="Once"),
        ]
    )
    assert outcome.status == 0 and "3 of 3 results (2 failed)" in outcome.err
    assert "Line 2: temperature" in outcome.err
    statuses = {name: result["response"]["status_code"] for name, result in results.items()}
    assert statuses == {"long": 400, "cold": 400, "good": 200}
    long = results["long"]
    assert long["error"]["code"] == body(long)["error"]["code"] == "context_length_exceeded"


def test_a_batch_with_no_success_is_a_failure(batch):
    outcome, _ = batch([request_line("cold", prompt="Once", temperature=-1)])
    assert outcome.status == 1 and "Every request failed" in outcome.err


def test_an_empty_batch_has_an_empty_output(batch):
    outcome, results = batch([""])
    assert (outcome.status, results) == (0, {}) and "no requests" in outcome.err


def test_sampling_flags_are_defaults(batch):
    _, results = batch(
        [
            request_line("text", prompt="Once"),
            request_line("own", prompt="Once", max_tokens=2),
            request_line("chat", CHAT, messages=HELLO, max_tokens=None),
            request_line("newer", CHAT, messages=HELLO, max_completion_tokens=3),
            request_line("response", "/v1/responses", input="Hello"),
        ],
        *("--max-tokens", 30, "--ignore-eos", "--chat-template-kwargs", "{}"),
    )
    usages = {name: body(result)["usage"] for name, result in results.items()}
    assert usages.pop("response")["output_tokens"] == 30
    lengths = {name: usage["completion_tokens"] for name, usage in usages.items()}
    assert lengths == {"text": 30, "own": 2, "chat": 30, "newer": 3}


def test_a_constraint_in_a_flag_yields_to_a_lines_own(batch):
    lines = [request_line("flag", prompt="Once"), request_line("own", prompt="Once", regex="no")]
    outcome, results = batch(lines, "--regex", "(")
    assert outcome.error() and not results
    _, results = batch(lines, "--json-schema", '{"const": 12}')
    texts = {name: body(result)["choices"][0]["text"] for name, result in results.items()}
    assert texts == {"flag": "12", "own": "no"}


def test_only_a_format_replaces_a_flags_constraint(batch):
    own = {"format": {"type": "json_schema", "schema": {"const": 34}}}
    lines = [
        request_line("own", "/v1/messages", messages=HELLO, output_config=own),
        request_line("flag", "/v1/responses", input="Hello", text={"verbosity": "medium"}),
    ]
    _, results = batch(lines, "--json-schema", '{"const": 12}', "--max-tokens", 4)
    assert body(results["own"])["content"][0]["text"] == "34"
    assert body(results["flag"])["output"][0]["content"][0]["text"] == "12"


def test_a_flag_yields_to_another_name_for_its_field(batch):
    lines = [
        request_line("repeat", prompt="Once", repeat_penalty=1),
        request_line("repetition", prompt="Once", repetition_penalty=1),
        request_line("stops", "/v1/messages", messages=HELLO, regex="abc", stop_sequences=["c"]),
    ]
    _, results = batch(lines, "--repetition-penalty", 0.001, "--stop", "b", "--temperature", 0)
    assert body(results["repeat"])["choices"] == body(results["repetition"])["choices"]
    assert body(results["stops"])["content"][0]["text"] == "ab"


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "Cannot read"), (["--top-p", 2], "top_p must be"), (["--logprobs", 0], "in the lines")],
)
def test_mistakes_are_found_before_the_load(oploom, tmp_path, target, flags, message):
    outcome = oploom("batch", "./no-model", tmp_path / "missing", "-o", target, *flags)
    assert message in outcome.error() and not target.exists()


def test_what_a_dead_engine_dropped_is_not_done(batch, monkeypatch):
    lines = [request_line(f"r{i}", prompt="Once", max_tokens=500) for i in range(5)]

    def die(self):
        raise RuntimeError("A fault in the engine")

    with monkeypatch.context() as patch:
        patch.setattr(Batcher, "step", die)
        outcome, results = batch(lines)
    assert (outcome.status, results) == (1, {})
    assert "A fault in the engine" in outcome.err and "same command resumes" in outcome.err
    _, results = batch(lines)
    assert [result["error"] for result in results.values()] == [None] * 5


def request(index):
    kind = index % KINDS
    return {"prompt": f"Once {kind}", "max_tokens": 1 + kind, "temperature": 1.0, "seed": kind}


@pytest.fixture
def command(tiny_llama, tmp_path, target):
    lines = [request_line(str(i), **request(i)) for i in range(LINES)]
    source = write_lines(tmp_path / "in.jsonl", ["not JSON", *lines])
    return ["batch", tiny_llama, source, "-o", target, "--threads", "1"]


@contextmanager
def started(command, stderr=subprocess.PIPE, **options):
    program = [sys.executable, "-m", "oploom", *command]
    with subprocess.Popen(program, stderr=stderr, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def heed_ctrl_c():
    # A job in a shell's background inherits an order to ignore it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def wait_for_lines(process, path, count):
    while count_lines(path) < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def test_a_batch_outlives_every_way_of_stopping(command, oploom, target, model):
    for stop, status in [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, -15)]:
        with started(command, preexec_fn=heed_ctrl_c) as process:
            wait_for_lines(process, target, count_lines(target) + 10)
            process.send_signal(signal.SIGSTOP)
            assert "Another process is writing" in oploom(*command).error()
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
            assert "Traceback" not in process.stderr.read()
            assert process.wait() == status

    # To the writer, a limit on the size of files is a disk that fills in the middle of a line.
    room = target.stat().st_size + 100
    with started(
        command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    ) as process:
        assert f"error: Cannot write to {target}" in process.stderr.read()
        assert (process.wait(), target.stat().st_size) == (1, room)

    assert count_lines(target) < LINES
    assert oploom(*command).status == 0
    check_each_line_is_answered_once(target, model)


@pytest.mark.slow
def test_a_batch_that_is_killed_again_and_again_comes_to_its_end(command, target, model):
    rng, kills = random.Random(0), 0
    while count_lines(target) < LINES - 300:
        with started(command) as process:
            if kills % 3:
                wait_for_lines(process, target, count_lines(target) + rng.randrange(1, 150))
            else:  # While it starts, reads the files or loads the model.
                time.sleep(rng.uniform(0, 1.5))
        kills += 1
    with started(command) as process:
        assert process.wait() == 0 and kills > 1
    check_each_line_is_answered_once(target, model)


def check_each_line_is_answered_once(target, model):
    bad, *results = read_results(target)
    assert bad["error"]["code"] == "invalid_json_line"
    texts = sorted((int(each["custom_id"]), body(each)["choices"][0]["text"]) for each in results)
    alone = [model.generate(**request(kind)).text for kind in range(KINDS)]
    assert texts == [(index, alone[index % KINDS]) for index in range(LINES)]


def test_a_terminal_gets_a_bar(command, tmp_path):
    write_lines(tmp_path / "in.jsonl", ["not JSON", request_line("a", prompt="Once")])
    screen, terminal = pty.openpty()
    shown = b""
    with started(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        with os.fdopen(screen, "rb", buffering=0) as reader, suppress(OSError):
            while piece := reader.read(4096):
                shown += piece
        assert process.wait() == 0
    assert "━" in shown.decode() and b"Finished with 2 of 2 results (1 failed)" in shown
