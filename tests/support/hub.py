"""A model hub on loopback, with the headers and error codes of the real one."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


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
        """Each request's method and file name. A request for some bytes has the method RANGE."""
        self.range_bytes = 0
        self.can_list = self.has_ranges = True
        self.ranges_from: str | None = None
        """The URL to which a request for some bytes is redirected."""
        self.authorized = False
        """Whether any request had a token."""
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
        if self.path.startswith("/api/models/"):
            return self._list(*self.path.removeprefix("/api/models/").split("/revision/"))
        repo_id, _, rest = self.path[1:].partition("/resolve/")
        revision, filename = map(unquote, rest.partition("/")[::2])
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        request = ("RANGE" if wanted else self.command, filename)
        self.server.requests.append(request)
        self.server.authorized |= "Authorization" in self.headers
        if status := self.server.failures.get(request):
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
        if wanted and self.server.ranges_from:
            return self._answer(302, {"Location": self.server.ranges_from + self.path})
        body = path.read_bytes()
        if wanted and self.server.has_ranges:
            body = body[int(wanted[1]) : int(wanted[2]) + 1]
            self.server.range_bytes += len(body)
            return self._answer(206, {}, body)
        etag = hashlib.sha256(body).hexdigest()
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, body)

    do_HEAD = do_GET

    def log_message(self, *_):
        """Keeps the test's own output clean."""

    def _list(self, repo_id, revision="main"):
        """As on the real hub, anyone may list a gated repository."""
        if status := self.server.failures.get(("LIST", repo_id)):
            return self._answer(status, {})
        if not self.server.can_list:
            return self._answer(404, {})
        repository = self.server.repositories.get(repo_id)
        if repository is None:
            return self._refuse(404, "RepoNotFound")
        commit = repository.branches.get(unquote(revision), revision)
        if (folder := repository.commits.get(commit)) is None:
            return self._refuse(404, "RevisionNotFound")
        files = [
            {"rfilename": str(f.relative_to(folder))} for f in folder.rglob("*") if f.is_file()
        ]
        info = {"id": repo_id, "sha": commit, "siblings": files}
        return self._answer(200, {}, json.dumps(info).encode())

    def _refuse(self, status, code):
        self._answer(status, {"X-Error-Code": code} if self.server.error_codes else {})

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client may want only the start of a file.
                self.wfile.write(body)
