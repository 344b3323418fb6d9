"""Hosts, origins and keys. No test listens beyond loopback."""

import socket

import anthropic
import openai
import pytest
from server.samples import CHAT, MESSAGES, user
from support.serving import hosting, serving

from oploom.cli import main
from oploom.server import addresses
from oploom.server.serving import Server

KEY = "open-sesame"
FRONT_END = "http://localhost:3000"
BODY = {"messages": user("Hi"), "max_tokens": 1}


def status(site, **headers):
    return site.http.post(CHAT, json=BODY, headers=headers).status_code


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1:8000", "[::1]:8000"])
def test_loopback_names_are_accepted(site, host):
    assert status(site, host=host) == 200


@pytest.mark.parametrize(
    "host", ["example.test", "localhost.example.test", "127.0.0.1.test", "localhost@a.test", ""]
)
def test_a_foreign_host_is_refused_everywhere(site, host):
    assert status(site, host=host) == 403
    for path in ("/", "/health", "/metrics", "/v1/models"):
        assert "--allow-host" in site.http.get(path, headers={"host": host}).text


@pytest.mark.parametrize("origin", ["https://example.test", FRONT_END, "null", "", "file://"])
def test_a_foreign_origin_is_refused(site, origin):
    response = site.http.post(CHAT, json=BODY, headers={"origin": origin})
    assert response.status_code == 403 and "--allow-origin" in response.text
    assert "access-control-allow-origin" not in response.headers


def test_the_servers_own_page_may_call_it(site):
    assert status(site, origin=site.url) == 200


@pytest.fixture(scope="module")
def guarded(tiny_llama):
    flags = ["--allow-host", "LLM.example.test:443", "--allow-origin", f"{FRONT_END}/"]
    with serving(tiny_llama, *flags, OPLOOM_API_KEY=KEY) as server:
        yield server


def test_a_proxy_and_a_front_end_can_be_admitted(guarded):
    key = {"x-api-key": KEY}
    assert status(guarded, **key, host="llm.example.test", origin="https://llm.example.test") == 200
    assert status(guarded, **key, host="other.example.test") == 403
    assert status(guarded, **key, origin="http://localhost:3001") == 403
    asked = {"access-control-request-method": "POST", "origin": FRONT_END}
    preflight = guarded.http.options(
        CHAT, headers=asked | {"access-control-request-headers": "authorization"}
    )
    assert "authorization" in preflight.headers["access-control-allow-headers"]
    # The front end must be able to read a refusal too.
    unkeyed = guarded.http.post(CHAT, json=BODY, headers={"origin": FRONT_END})
    for response, expected in ((preflight, 200), (unkeyed, 401)):
        assert response.status_code == expected
        assert response.headers["access-control-allow-origin"] == FRONT_END


def test_both_clients_need_the_key(guarded):
    with pytest.raises(openai.AuthenticationError, match="API key"):
        guarded.openai.chat.completions.create(model="", **BODY)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        guarded.anthropic.messages.create(model="", **BODY)
    assert guarded.openai.with_options(api_key=KEY).chat.completions.create(model="", **BODY).id
    assert guarded.anthropic.with_options(api_key=KEY).messages.create(model="", **BODY).id
    assert KEY not in guarded.log()


@pytest.mark.parametrize("value", [KEY, "Bearer", f"Basic {KEY}", f"Bearer {KEY}x", "Bearer é"])
def test_a_malformed_key_is_refused(guarded, value):
    assert status(guarded, authorization=value.encode()) == 401


def test_only_the_page_and_health_are_open(guarded):
    for path in ("/", "/page/chat.js", "/health"):
        assert guarded.http.get(path).status_code == 200
    for path in ("/metrics", "/v1/models", "/openapi.json", "/tokenize", MESSAGES, "/health/"):
        assert guarded.http.get(path).status_code == 401
    assert guarded.http.get("/page/%2e%2e/metrics").status_code == 404


@pytest.fixture
def serve(monkeypatch, capsys, tiny_llama):
    """Runs the command up to its server, on loopback whatever --host says. Gives its settings."""
    made, listen = [], addresses.listen
    monkeypatch.delenv("OPLOOM_API_KEY", raising=False)
    monkeypatch.setattr(addresses, "listen", lambda _, port: listen("127.0.0.1", port))
    monkeypatch.setattr(Server, "__init__", lambda _, model, settings: made.append(settings))
    monkeypatch.setattr(Server, "run", lambda *_: None)
    monkeypatch.setattr("oploom.cli.serve._prepare_process", lambda: None)

    def run(*flags):
        failed = main(["serve", str(tiny_llama), "--port", "0", "--device", "reference", *flags])
        return capsys.readouterr().err if failed else made.pop()

    return run


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "0"])
def test_beyond_loopback_a_key_is_needed(serve, host):
    assert "needs a key" in serve("--host", host)


def test_a_key_comes_from_the_flag_or_the_environment_or_is_waived(serve, monkeypatch):
    assert serve().api_key is None
    monkeypatch.setenv("OPLOOM_API_KEY", "from-environment")
    assert serve("--host", "0.0.0.0").api_key == "from-environment"
    assert serve("--host", "0.0.0.0", "--api-key", KEY).api_key == KEY
    assert serve("--host", "0.0.0.0", "--no-api-key").api_key is None


def test_an_empty_key_does_not_open_the_server(serve, monkeypatch):
    assert "not empty" in serve("--api-key", "")
    monkeypatch.setenv("OPLOOM_API_KEY", "")
    assert "not empty" in serve()


def test_beyond_loopback_any_host_passes_unless_some_are_named(serve, model, monkeypatch):
    public = ["--host", "0.0.0.0", "--api-key", KEY]
    by_status = {200: serve(*public), 403: serve(*public, "--allow-host", "llm.example.test")}
    monkeypatch.undo()
    for expected, settings in by_status.items():
        with hosting(model, hosts=settings.hosts) as site:
            assert status(site, host="gpu-box.test") == expected


def test_a_taken_port_is_reported_before_the_load(serve):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        error = serve("--port", str(taken.getsockname()[1]))
    assert "already in use" in error and "Loading" not in error
