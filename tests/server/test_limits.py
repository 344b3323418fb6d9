"""What is malformed or too large gets a refusal that names the cause."""

import json
import socket

import pytest
from server.samples import CHAT, COMPLETIONS, MESSAGES, PATHS, endless, request_to, user
from support.serving import eventually, hosting, read_response

from oploom.protocols import limits

HI = request_to(CHAT, "Hi", max_tokens=1)
HUGE_SCHEMA = {"type": "object", "description": "x" * limits.SCHEMA_BYTES}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    assert len(response.text) < 1000
    return response.json()["error"]["message"]


def function(name="f", **more):
    return {"type": "function", "function": {"name": name, **more}}


@pytest.mark.parametrize("path", [*PATHS, "/tokenize", "/detokenize", f"{MESSAGES}/count_tokens"])
@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b'{"a": "\\ud800"}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"a":' * 100_000, "nested deeper than the limit of 200"),
    ],
    ids=["empty", "latin-1", "surrogate", "nan", "list", "deep"],
)
def test_a_malformed_body_is_refused(site, path, raw, cause):
    assert cause in refusal(site.http.post(path, content=raw))


REFUSED = {
    "n": ({"n": limits.N + 1}, "n is not valid"),
    "top_logprobs": ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    "messages": ({"messages": user("") * limits.OBJECTS}, "32768 messages and parts"),
    "n times size": ({"n": 128, "user": "a" * (128 << 10)}, "times the body's size"),
    "n times biases": ({"n": 128, "logit_bias": dict.fromkeys(range(2049), 1)}, "all choices"),
    "huge name": ({"messages": [HI["messages"][0] | {"name": "a b" * 10**6}]}, "characters"),
    "huge text": ({"messages": user("word " * 500_000)}, "context holds"),
    "stops": ({"stop": ["a"] * 65}, "at most 64"),
    "long stop": ({"stop": "a" * 1025}, "at most 1024"),
    "tools": ({"tools": [function(f"f{i}") for i in range(513)]}, "at most 512"),
    "tool schema": ({"tools": [function(parameters=HUGE_SCHEMA)]}, "256 KiB"),
    "schema": ({"response_format": {"type": "json_schema", "schema": HUGE_SCHEMA}}, "256 KiB"),
    "regex": ({"regex": "a" * (limits.SCHEMA_BYTES + 1)}, "256 KiB"),
    "fields": (dict.fromkeys(map(str, range(1025)), 1), "1024 fields"),
    "bad schema": ({"json_schema": {"type": "wizard"}}, "wizard"),
    "untyped schema": ({"response_format": {"schema": {"const": 1}}}, "must be json_schema"),
    "bad regex": ({"regex": "("}, "regex"),
    "no tool": ({"tool_choice": "required"}, "no tools"),
    "wrong tool": ({"tools": [function()], "tool_choice": function("g")}, "not in tools"),
    "bias": ({"logit_bias": {"99999": 1}}, "out of range"),
    "long bias": ({"logit_bias": {"9" * 5000: 1}}, "logit_bias"),
    "typo": ({"temprature": 0}, "Did you mean temperature"),
    "unsupported": ({"min_tokens": 5}, "min_tokens is not supported"),
    "long unknown": ({"messages": user([{"type": "x" * 9999}])}, "messages[0].content[0].type"),
    "string number": ({"max_tokens": "3"}, "max_tokens"),
}


@pytest.mark.parametrize(("fields", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_field_past_its_limit_is_refused(site, fields, cause):
    assert cause in refusal(site.post(CHAT, **HI | fields, stream=True))


def test_a_tool_that_is_named_without_the_type_is_not_dropped(site):
    tools = [{"name": "f", "input_schema": {"type": "object"}}]
    assert "must be tool" in refusal(site.post(MESSAGES, **HI, tools=tools, tool_choice=tools[0]))


def test_a_grammar_with_a_dead_end_is_the_requests_fault(site):
    # Clients would retry a 500.
    body = request_to(CHAT, "Hi", max_tokens=4) | {"grammar": 'start: "a" x\nx: x "b"'}
    assert refusal(site.post(CHAT, **body)).endswith("it allows no token")
    assert site.events(CHAT, **body)[-1]["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("field", ["seed", "top_k", "max_tokens"])
def test_a_huge_integer_is_only_a_large_one(site, field):
    body = HI | {"temperature": 1, "regex": "a", field: 10**400}
    assert site.answer(CHAT, **body)["choices"][0]["message"]["content"] == "a"


def test_the_deepest_body_that_parses_breaks_nothing(site):
    deep = json.loads('{"a":' * 190 + "1" + "}" * 190)
    site.answer(CHAT, **HI, chat_template_kwargs=deep, tools=[function(parameters=deep)])
    assert site.answer("/v1/responses", input="Hi", max_output_tokens=1, metadata=deep)["metadata"]


def test_prompts_times_n_is_limited(site):
    assert "limit is 512" in refusal(site.post(COMPLETIONS, prompt=["a"] * 5, n=128))


def test_a_body_that_says_it_is_too_large_is_refused_unread(site):
    status, text = read_response(site.send_head(CHAT, f"Content-Length: {limits.BODY_BYTES + 1}"))
    assert status == 413 and "16 MiB" in text


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_client_that_sends_too_much_reads_its_refusal(site, is_chunked):
    pieces = [b" " * (1 << 20)] * 17
    response = site.http.post(MESSAGES, content=iter(pieces) if is_chunked else b"".join(pieces))
    assert "16 MiB" in refusal(response, 413)
    assert response.json()["error"]["type"] == "request_too_large"
    assert "2 MiB" in refusal(site.post("/tokenize", content="a" * (2 << 20)), 413)


def test_a_header_cannot_grow_without_end(site):
    with socket.create_connection(site.address) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nPadding: ")
        for _ in range(32):
            connection.sendall(b"a" * (1 << 20))


def test_an_offer_to_upgrade_does_not_lose_the_body(site):
    # Java's own client offers HTTP/2 in this way with every request.
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    assert site.http.post(CHAT, json=HI, headers=offer).status_code == 200


def test_an_upload_that_stalls_is_given_up(site, monkeypatch):
    monkeypatch.setattr("oploom.server.bodies._UPLOAD_SECONDS", 0.05)
    assert read_response(site.send_head(CHAT, "Content-Length: 9", b"{"))[0] == 408


def test_a_full_queue_refuses_until_there_is_room(model):
    with hosting(model, max_queue=3) as site:
        assert "cannot fit" in refusal(site.post(CHAT, **HI, n=4))
        with site.begin(CHAT, **endless(n=2)):
            eventually(lambda: model.stats().running == 2)
            assert "limit of 3" in refusal(site.post(CHAT, **HI, n=2), 429)
            site.answer(CHAT, **HI)
            with site.begin(CHAT, **endless(stream=True)):
                eventually(lambda: model.stats().running == 3)
                response = site.post(CHAT, **HI, stream=True)
                assert (response.status_code, response.headers["retry-after"]) == (429, "1")
                assert site.http.get("/health").status_code == 200
        eventually(lambda: site.post(CHAT, **HI, n=3).status_code == 200)


def test_unknown_paths_and_methods_get_the_protocols_error(site):
    assert "/v1/embeddings" in refusal(site.post("/v1/embeddings"), 404)
    response = site.http.get(MESSAGES)
    assert "Not Allowed" in refusal(response, 405)
    assert (response.json()["type"], response.headers["allow"]) == ("error", "POST")
