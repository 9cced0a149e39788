"""Posts a batch's requests to a server, and tells its faults from theirs."""

import hashlib
import json
import socket
import ssl
import threading
import time
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from truedraft_cli import output
from truedraft_cli.batch.requests import COMPLETIONS, DIGEST_BYTES, Request
from truedraft_cli.output import CommandError

PATIENCE_SECONDS = 120.0
"""For a server that is away, as in the SDK."""
PAUSE_SECONDS = 1.0

_CONNECT_SECONDS = 10
_BUSY = HTTPStatus.TOO_MANY_REQUESTS
_AWAY = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)
_ABOUT_THE_REQUEST = (
    HTTPStatus.OK,
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.INTERNAL_SERVER_ERROR,
)
# An answer may take hours, so only TCP can tell that the other host has gone.
_KEEP_ALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10),
]
_PROBE = b'{"prompt": [0], "max_tokens": 1}'


@dataclass(frozen=True)
class Reply:
    status: int
    body: dict[str, Any]

    @property
    def message(self) -> str:
        return str(self.body["error"]["message"])


@dataclass(frozen=True)
class Identity:
    model: str
    fingerprint: str
    context_length: int
    digest: str
    """Covers all else that the server puts into a result."""


class _Away(CommandError):
    """The server may come back."""


class NoAnswer(_Away):
    """Nothing there speaks HTTP."""


class Server:
    def __init__(self, url: str, key: str | None, roots: Path | None = None) -> None:
        self._url = url
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"
        self._tls = ssl.create_default_context(cafile=roots)
        self._closed = threading.Event()
        self.identity = self._identify()

    def close(self) -> None:
        """Ends the retries."""
        self._closed.set()

    def answer(self, request: Request) -> Reply:
        """Waits for a server that is away. What it returns is about the request alone."""
        deadline = None
        while True:
            try:
                if deadline is not None:
                    self._expect(self._identify() == self.identity)
                reply = self._call(request.route, request.content)
            except _Away as error:
                deadline = deadline or time.monotonic() + PATIENCE_SECONDS
                if time.monotonic() >= deadline or self._closed.wait(PAUSE_SECONDS):
                    raise
                output.warn_once([f"waiting for the server: {error}"])
                continue
            fingerprint = self.identity.fingerprint
            self._expect(reply.body.get("system_fingerprint", fingerprint) == fingerprint)
            return reply

    def _expect(self, is_same: bool) -> None:
        if not is_same:
            raise CommandError(f"{self._url} now has another model, or other options for it")

    def _identify(self) -> Identity:
        try:
            [model] = self._fact("/v1/models")["data"]
            probe = self._fact(COMPLETIONS, _PROBE)
            name, fingerprint = model["id"], probe["system_fingerprint"]
            context_length = int(model["max_model_len"])
            facts = [name, fingerprint, self._fact("/tokenizer_info")]
            if not probe["exact"]:
                output.warn_once(["the server is inexact: its output may vary between runs"])
        except (LookupError, TypeError, ValueError) as error:
            raise CommandError(f"{self._url} is not a truedraft server") from error
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()
        return Identity(name, fingerprint, context_length, digest[:DIGEST_BYTES].hex())

    def _fact(self, route: str, content: bytes | None = None) -> dict[str, Any]:
        reply = self._call(route, content)
        if reply.status != HTTPStatus.OK:
            raise CommandError(f"{self._url}{route} answered {reply.status}: {reply.message}")
        return reply.body

    def _call(self, route: str, content: bytes | None) -> Reply:
        status, data = self._send(route, content)
        while status == _BUSY and not self._closed.wait(PAUSE_SECONDS):
            status, data = self._send(route, content)
        try:
            reply = Reply(status, dict(json.loads(data)))
            cause = "" if status == HTTPStatus.OK else reply.message
        except (LookupError, TypeError, ValueError):
            cause = "the answer is not truedraft's"
        else:
            # A 404 names the field if what is missing is a model or an earlier response.
            is_about_a_field = status == HTTPStatus.NOT_FOUND and reply.body["error"].get("param")
            if status in _ABOUT_THE_REQUEST or is_about_a_field:
                return reply
        kind = _Away if status in _AWAY else CommandError
        raise kind(f"{self._url} answered {status}: {cause}")

    def _send(self, route: str, content: bytes | None) -> tuple[int, bytes]:
        """There are no proxies or redirects, which would be shown the key."""
        import httpx2  # Other commands start faster without it.

        transport = httpx2.HTTPTransport(verify=self._tls, socket_options=_KEEP_ALIVE)
        timeout = httpx2.Timeout(None if content else _CONNECT_SECONDS, connect=_CONNECT_SECONDS)
        try:
            with httpx2.Client(transport=transport, trust_env=False, timeout=timeout) as client:
                response = client.request(
                    "POST" if content else "GET",
                    self._url + route,
                    content=content,
                    headers=self._headers,
                )
        except (httpx2.HTTPError, OSError) as error:
            raise NoAnswer(f"no answer from {self._url}: {str(error).rstrip('.')}") from error
        return response.status_code, response.content
