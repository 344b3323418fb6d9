"""HTTP servers on loopback, each in a process of its own that runs only while it is being timed."""

import json
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from contenders import llama_command, llama_context

from oploom.errors import OploomError

HOST = "127.0.0.1"
POLL_SECONDS = 0.1
PATIENCE_SECONDS = 600


class Server:
    """Runs `command` with a host and a free port, and waits until `/health` answers."""

    def __init__(self, command: list[str]) -> None:
        with socket.create_server((HOST, 0)) as probe:
            self.port: int = probe.getsockname()[1]
        command = [*command, "--host", HOST, "--port", str(self.port)]
        with TemporaryFile("w+", errors="replace") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            try:
                if not self._becomes_healthy():
                    log.seek(0)
                    raise OploomError(f"{shlex.join(command)} did not start:\n{log.read()[-2000:]}")
            except BaseException:
                self.close()
                raise
        self._process.send_signal(signal.SIGSTOP)

    @contextmanager
    def awake(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGCONT)
        yield
        self._process.send_signal(signal.SIGSTOP)

    def ask(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        with closing(HTTPConnection(HOST, self.port, timeout=PATIENCE_SECONDS)) as connection:
            if body is None:
                connection.request("GET", path)
            else:
                headers = {"Content-Type": "application/json"}
                connection.request("POST", path, json.dumps(body), headers)
            return checked_body(connection.getresponse())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _becomes_healthy(self) -> bool:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionError, OploomError):
                self.ask("/health")
                return True
            time.sleep(POLL_SECONDS)
        return False


def start_llama_server(command: str, gguf: Path, threads: int, slots: int, tokens: int) -> Server:
    """With room for `tokens` tokens in each slot."""
    sizes = ["-np", str(slots), "-c", str(llama_context(slots, tokens))]
    return Server([*llama_command(command, gguf, threads), *sizes])


def checked_body(response: HTTPResponse) -> bytes:
    body = response.read()
    if response.status != 200:
        raise OploomError(f"A server answered {response.status}: {body.decode(errors='replace')}")
    return body
