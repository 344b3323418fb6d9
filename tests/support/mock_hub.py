"""As much of the Hugging Face Hub as a download needs, on a loopback port."""

import hashlib
import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

TOKEN = "hf_mock"

_API = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(/(?P<kind>revision|tree)/(?P<revision>.+))?")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


@dataclass
class Repo:
    gated: bool = False
    revisions: dict[str, str] = field(default_factory=dict)
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    failing: dict[str, int] = field(default_factory=dict)
    """The HTTP status that each of these files answers with."""


class MockHub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos: dict[str, Repo] = {}
        self.requests: list[str] = []
        self.downloads: list[str] = []

    def publish(self, name: str, folder: Path, revision="main") -> Repo:
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = _digest(b"".join(files.values()))
        repo = self.repos.setdefault(name, Repo())
        repo.commits[commit] = files
        repo.revisions |= {revision: commit, commit: commit}
        return repo


@contextmanager
def running_hub() -> Iterator[MockHub]:
    with MockHub() as hub:
        thread = threading.Thread(target=hub.serve_forever, args=[0.01])
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(path)
        route = _API.fullmatch(path) or _FILE.fullmatch(path)
        if route is None:
            return self._send(404)
        if (repo := self.server.repos.get(route["repo"])) is None:
            # The Hub does not tell a stranger whether a repo is missing or private.
            return self._send(401, {"X-Error-Code": "RepoNotFound"})
        if (commit := repo.revisions.get(unquote(route["revision"] or "main"))) is None:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        if route.re is _FILE:
            return self._send_file(repo, commit, unquote(route["file"]))
        files = repo.commits[commit]
        if route["kind"] == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(content), "oid": _digest(content)}
                for name, content in files.items()
            ]
        else:
            siblings = [{"rfilename": name} for name in files]
            listing = {"id": route["repo"], "sha": commit, "siblings": siblings}
        self._send(200, body=json.dumps(listing).encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        """Keep the tests' output clean."""

    def _send_file(self, repo, commit, name):
        if repo.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._send(401, {"X-Error-Code": "GatedRepo"})
        if name in repo.failing:
            return self._send(repo.failing[name])
        if (content := repo.commits[commit].get(name)) is None:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.downloads.append(name)
        self._send(200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(content)}"'}, content)

    def _send(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _digest(content: bytes) -> str:
    return hashlib.sha1(content).hexdigest()
