"""Real servers on loopback, and the ways in which tests talk to them."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from oploom.server import addresses
from oploom.server.serving import Server
from oploom.server.settings import Settings

PATIENCE = 120


class Site:
    """A running server, as its clients see it."""

    def __init__(self, url):
        self.url = url
        self.address = (urlsplit(url).hostname, urlsplit(url).port)
        self.http = httpx2.Client(base_url=url, timeout=PATIENCE, trust_env=False)

    @cached_property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", **self._client_options())

    @cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, **self._client_options())

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def answer(self, path, **body):
        """The JSON of a request that must succeed."""
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def events(self, path, **body):
        """The data of each event of a stream that must begin."""
        response = self.post(path, **body, stream=True)
        assert response.status_code == 200, response.text
        return parse_events(response.text)

    def begin(self, path, **body):
        """A socket that has sent a request and read nothing. Closing it is hanging up."""
        content = json.dumps(body).encode()
        return self.send_head(path, f"Content-Length: {len(content)}", content)

    def send_head(self, path, header, content=b""):
        connection = socket.create_connection(self.address, timeout=PATIENCE)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n"
        connection.sendall(head.encode() + content)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (name, labels))

    def _client_options(self):
        # Strict validation holds every response and event to the client's own types.
        return {
            "api_key": "unused",
            "max_retries": 0,
            "http_client": httpx2.Client(timeout=PATIENCE, trust_env=False),
            "_strict_response_validation": True,
        }


class ServerProcess(Site):
    def __init__(self, process, log_file):
        self.process, self._log_file = process, log_file

        def announced():
            assert process.poll() is None, self.log()
            return re.search(r"Serving .* at (http://\S+)\n", self.log())

        super().__init__(eventually(announced)[1])
        self.http.get("/health").raise_for_status()

    def log(self):
        return self._log_file.read_text()


@contextmanager
def serving(model, *flags, **variables):
    """`oploom serve` on a free port, with these environment variables."""
    command = [sys.executable, "-m", "oploom", "serve", *map(str, [model, "--port", 0, *flags])]
    inherited = {name: value for name, value in os.environ.items() if name != "OPLOOM_API_KEY"}
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as log:
        with subprocess.Popen(command, stderr=log, env=inherited | variables) as process:
            try:
                server = ServerProcess(process, Path(log.name))
                yield server
                assert "Traceback" not in server.log(), server.log()
            finally:
                process.kill()


@contextmanager
def hosting(model, **settings):
    """The same server in a thread, for a test that holds the model."""
    server = Server(model, Settings(**{"drain_seconds": 0} | settings))
    with addresses.listen("127.0.0.1", 0) as listener:
        site = Site(addresses.url(listener))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield site
        finally:
            server.should_exit = True
            thread.join()


def read_response(connection):
    """The status and the text that a socket receives."""
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read().decode()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


def strict_json(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


def parse_events(text):
    data = (line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: "))
    return [each if each == "[DONE]" else strict_json(each) for each in data]
