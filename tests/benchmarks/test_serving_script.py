import sys
from contextlib import closing

import pytest
from questions import shuffled_questions
from servers import Server
from traffic import drive_server

from oploom import OploomError

PAUSE = 0.2
# Like real servers, it sends the role at once and the first text later.
FAKE_SERVER = f"""
import json, sys, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if request["model"] != "fake":
            return self.send_error(404, "no such model")
        self.do_GET()
        self.event(choices=[dict(delta=dict(role="assistant", content=""))], usage=None)
        time.sleep({PAUSE})
        self.event(choices=[dict(delta=dict(content="Hi"))], usage=None)
        self.event(choices=[], usage=dict(completion_tokens=5))

    def event(self, **fields):
        self.wfile.write(b"data: " + json.dumps(fields).encode() + b"\\n\\n")

ThreadingHTTPServer((sys.argv[2], int(sys.argv[4])), Handler).serve_forever()
"""


@pytest.fixture
def server():
    with closing(Server([sys.executable, "-c", FAKE_SERVER])) as started:
        yield started


def test_the_first_token_is_the_first_text_and_not_the_role(server):
    outcome = drive_server(server, "fake", [["a", "b"], ["c", "d"]], 5)
    assert len(outcome.first_token_seconds) == 4
    assert min(outcome.first_token_seconds) >= PAUSE
    assert outcome.tokens_per_s <= 4 * 5 / (2 * PAUSE)


def test_refused_and_short_replies_end_the_run(server):
    with pytest.raises(OploomError, match=r"(?s)answered 404.*no such model"):
        drive_server(server, "other", [["a"]], 5)
    with pytest.raises(OploomError, match="has 5 tokens, not 6"):
        drive_server(server, "fake", [["a"]], 6)


def test_a_server_that_cannot_start_is_reported_in_its_own_words():
    with pytest.raises(OploomError, match="did not start:\nno weights"):
        Server([sys.executable, "-c", "raise SystemExit('no weights')"])


def test_questions_are_distinct():
    questions = shuffled_questions()
    assert len(set(questions)) == len(questions)


def test_oploom_serve_is_timed_beside_the_api(benchmark_command, table_rows, tiny_llama):
    done = benchmark_command(
        "serving.py", tiny_llama, "--threads", 1, "--rounds", 1, "--streams", 3, "--tokens", 8
    )
    assert done.returncode == 0, done.stderr
    rows = table_rows(done.stdout)
    assert list(rows) == ["3 stream(s)", "---", "Python API", "oploom serve"]
    assert rows["oploom serve"][1] == "1.00x"
