"""A model hub on loopback, with the headers and error codes of the real one."""

import hashlib
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


@dataclass
class Repository:
    commits: dict[str, Path] = field(default_factory=dict)
    branches: dict[str, str] = field(default_factory=dict)
    token: str | None = None
    """Set for a gated repository."""


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories: dict[str, Repository] = {}
        self.requests: list[tuple[str, str]] = []
        """Each request's method and file name."""
        self.error_codes = True
        """False for a mirror, which answers with a bare status."""
        self.failures: dict[tuple[str, str], int] = {}
        """A status to answer with, by method and file name."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repo_id, folder, branch="main") -> str:
        repository = self.repositories.setdefault(repo_id, Repository())
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        repository.commits[commit] = folder
        repository.branches[branch] = commit
        return commit

    def downloads(self):
        return [filename for method, filename in self.requests if method == "GET"]

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        repo_id, _, rest = self.path[1:].partition("/resolve/")
        revision, _, filename = rest.partition("/")
        self.server.requests.append((self.command, filename))
        if status := self.server.failures.get((self.command, filename)):
            return self._answer(status, {})
        repository = self.server.repositories.get(repo_id)
        if repository is None:
            return self._refuse(404, "RepoNotFound")
        if repository.token and self.headers["Authorization"] != f"Bearer {repository.token}":
            return self._refuse(401, "GatedRepo")
        commit = repository.branches.get(revision, revision)
        if commit not in repository.commits:
            return self._refuse(404, "RevisionNotFound")
        path = repository.commits[commit] / filename
        if not path.is_file():
            return self._refuse(404, "EntryNotFound")
        body = path.read_bytes()
        etag = hashlib.sha256(body).hexdigest()
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, body)

    do_HEAD = do_GET

    def log_message(self, *_):
        """Keeps the test's own output clean."""

    def _refuse(self, status, code):
        self._answer(status, {"X-Error-Code": code} if self.server.error_codes else {})

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
