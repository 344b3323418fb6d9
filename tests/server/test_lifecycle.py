"""Every way in which a request or the server can end."""

import json
import signal
import socket

import httpx2
import pytest
from server.samples import CHAT, PATHS, endless, request_to
from support.serving import eventually, hosting, parse_events, read_response, serving

from oploom import load

HI = request_to(CHAT, "Hi", max_tokens=1)
# Over ten megabytes, which is more than a socket's buffers hold.
FLOOD = endless(stream=True, n=16, max_tokens=500, logprobs=True, top_logprobs=20)


def is_idle(model):
    stats = model.stats()
    return stats.running == stats.waiting == stats.used_cache_tokens == 0


@pytest.fixture(scope="module", params=[True, False], ids=["metrics", "no metrics"])
def narrow(request, model):
    """A queue of one, which a place that leaks would close."""
    with hosting(model, metrics=request.param, max_queue=1) as site:
        yield site


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", PATHS)
def test_a_hang_up_frees_the_work(narrow, model, path, stream):
    before = model.stats().completion_tokens
    with narrow.begin(path, **endless(path, stream=stream)):
        eventually(lambda: model.stats().completion_tokens > before + 3)
    eventually(lambda: is_idle(model))
    assert model.stats().completion_tokens - before < model.context / 10
    narrow.answer(CHAT, **HI)


def test_a_hang_up_before_the_reply_begins_leaves_nothing(narrow, model):
    for _ in range(20):
        narrow.begin(CHAT, **endless()).close()
        narrow.send_head(CHAT, "Content-Length: 9", b"{").close()
    eventually(lambda: narrow.post(CHAT, **HI).status_code == 200)
    eventually(lambda: is_idle(model))


def flood(site, model):
    """A connection that has read nothing of a reply that the engine has finished."""
    total = model.stats().completion_tokens + 8000
    connection = site.begin(CHAT, **FLOOD)
    eventually(lambda: model.stats().completion_tokens >= total and is_idle(model))
    return connection


def test_a_slow_reader_holds_nobody_back_and_misses_nothing(site, model):
    connection = flood(site, model)
    site.answer(CHAT, **HI)
    _, text = read_response(connection)
    assert len(text) > 10**7 and text.endswith("data: [DONE]\n\n")
    assert text.count('"top_logprobs"') == 8000


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="Only Linux has the option.")
def test_a_reader_that_has_stopped_loses_its_places(model, monkeypatch):
    monkeypatch.setattr("oploom.server.addresses._STALL_SECONDS", 1)
    with hosting(model, max_queue=16) as site, site.begin(CHAT, **FLOOD | {"max_tokens": 10**9}):
        eventually(lambda: model.stats().running == 16)
        eventually(lambda: site.metric("oploom_http_requests_total", route=CHAT, status="499"))
        site.answer(CHAT, **HI, n=16)


def test_when_the_engine_dies_requests_fail_and_health_says_so(roomy_llama, monkeypatch):
    def burn(copies):
        raise RuntimeError("on fire")

    with load(roomy_llama, threads=1) as model, hosting(model) as site:
        assert site.http.get("/health").json() == {"status": "ok"}
        whole, streamed = (site.begin(CHAT, **endless(stream=each)) for each in (False, True))
        eventually(lambda: model.stats().running == 2)
        monkeypatch.setattr(model.runner, "copy_pages", burn)
        status, text = read_response(whole)
        assert status == 500 and "on fire" in text
        assert "on fire" in parse_events(read_response(streamed)[1])[-1]["error"]["message"]
        for response in (site.http.get("/health"), site.post(CHAT, **HI, stream=True)):
            assert response.status_code == 503 and "on fire" in response.text
        assert "\noploom_engine_up 0.0\n" in site.http.get("/metrics").text


def is_listening(server):
    try:
        return httpx2.get(f"{server.url}/health", trust_env=False).is_success
    except httpx2.TransportError:
        return False


def test_sigterm_lets_requests_finish_and_exits(roomy_llama):
    with serving(roomy_llama, "--threads", 1, "--drain-seconds", 100) as server:
        body = json.dumps(HI).encode()
        # It cannot end before the signal, as its last byte comes after.
        late = server.send_head(CHAT, f"Content-Length: {len(body)}", body[:-1])
        streamed = server.begin(CHAT, **endless(max_tokens=1500, stream=True))
        eventually(lambda: server.metric("oploom_completion_tokens_total"))
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: not is_listening(server))
        late.sendall(body[-1:])
        assert read_response(late)[0] == 200
        *_, last, done = parse_events(read_response(streamed)[1])
        assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(("sign", "exit_status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_requests_that_outlast_the_drain_get_an_error(roomy_llama, sign, exit_status):
    with serving(roomy_llama, "--threads", 1, "--drain-seconds", 0) as server:
        whole, streamed = (server.begin(CHAT, **endless(stream=each)) for each in (False, True))
        with server.send_head(CHAT, "Content-Length: 9", b"{"):
            eventually(lambda: server.metric("oploom_requests_running") == 2)
            server.process.send_signal(sign)
            assert read_response(whole)[0] == 503
            assert "shut down" in parse_events(read_response(streamed)[1])[-1]["error"]["message"]
            assert server.process.wait(60) == exit_status
