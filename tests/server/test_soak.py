"""Long runs against a real process."""

import random
import shutil
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
from server.samples import (
    CHAT,
    CITY,
    COMPLETIONS,
    MESSAGES,
    MODEL,
    PATHS,
    RESPONSES,
    endless,
    request_to,
    user,
)
from support.serving import eventually, serving

from oploom import load

pytestmark = pytest.mark.slow

TOKENS = 6
TOPICS = ["rain", "Rome", "prime numbers", "🦩", "the sea. " * 20]
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "json_schema": CITY},
    {"temperature": 0, "stop": [" of"]},
    *({"temperature": 1, "seed": seed} for seed in range(3)),
]
MISTAKES = [{"temperature": -1}, {"n": 999}, {"regex": "("}, {"stop": 5}, {"min_tokens": 1}]

WHOLE_TEXT = {
    CHAT: lambda body: body["choices"][0]["message"]["content"],
    COMPLETIONS: lambda body: body["choices"][0]["text"],
    RESPONSES: lambda body: body["output"][0]["content"][0]["text"],
    MESSAGES: lambda body: body["content"][0]["text"],
}
EVENT_TEXT = {
    CHAT: lambda event: event["choices"][0]["delta"].get("content", ""),
    COMPLETIONS: lambda event: event["choices"][0]["text"],
    RESPONSES: lambda event: event.get("delta", ""),
    MESSAGES: lambda event: event.get("delta", {}).get("text", ""),
}


def python_replies():
    """Each text and its options, with the chat and the continuation that they give alone."""
    with load(MODEL) as model:
        return [
            (
                text,
                options,
                model.chat(user(text), max_tokens=TOKENS, **options).text,
                model.generate(text, max_tokens=TOKENS, **options).text,
            )
            for text in (f"Tell me about {topic}" for topic in TOPICS)
            for options in OPTIONS
        ]


def visit(server, replies, number):
    chance = random.Random(number)
    path, stream = chance.choice(PATHS), chance.random() < 0.5
    text, options, chat, continuation = chance.choice(replies)
    body = request_to(path, text, TOKENS) | options
    (kind,) = chance.choices(["good", "bad", "hang-up"], [7, 1.5, 1.5])
    if kind == "bad":
        response = server.post(path, **body | chance.choice(MISTAKES), stream=stream)
        assert response.status_code == 400, response.text
    elif kind == "hang-up":
        # No two are alike, so that they fill every cache.
        body = endless(path, stream=stream, regex=f"{number}a*") | request_to(path, f"{number} hi")
        with server.begin(path, **body) as connection:
            if stream:
                connection.recv(1)
            server.answer("/tokenize", content=text)
    else:
        if stream:
            events = (event for event in server.events(path, **body) if event != "[DONE]")
            reply = "".join(map(EVENT_TEXT[path], events))
        else:
            reply = WHOLE_TEXT[path](server.answer(path, **body))
        assert reply == (continuation if path == COMPLETIONS else chat)
    return kind


def test_two_thousand_mixed_requests_get_their_replies_in_flat_memory():
    replies, kinds, footprints = python_replies(), Counter(), []
    with serving(MODEL, "--cache-tokens", 2048) as server, ThreadPoolExecutor(16) as pool:
        process = psutil.Process(server.process.pid)
        for start in range(0, 2000, 500):
            kinds.update(pool.map(partial(visit, server, replies), range(start, start + 500)))
            eventually(lambda: not server.metric("oploom_kv_cache_used_tokens"))
            footprints.append((process.memory_info().rss >> 20, process.num_fds()))
        print(kinds, "(MiB, open files):", footprints)
        assert " 500 " not in server.log()
    assert kinds.total() == 2000 and min(kinds.values()) > 200
    (warm_memory, warm_files), *_, (memory, files) = footprints
    assert memory <= warm_memory + 20 and files <= warm_files + 16


def test_schemathesis_finds_no_server_error(tiny_llama, tmp_path):
    program = shutil.which("schemathesis")
    if program is None:
        pytest.skip("Install the fuzz extra.")
    with serving(tiny_llama, "--context", 512, "--threads", 1) as server:
        command = [program, "run", f"{server.url}/openapi.json", "--checks", "not_a_server_error"]
        command += ["--max-examples", "50", "--request-timeout", "120"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(done.stdout)
        assert done.returncode == 0, done.stderr
        assert " 500 " not in server.log()
        # Most of its bodies are refused early. test_mutations reaches the code beyond.
        assert server.metric("oploom_completion_tokens_total")
