"""Fetches the pictures that a request gives by URL, from the hosts that the operator allows."""

import asyncio
import re
import reprlib
from collections.abc import Collection, Sequence
from contextlib import aclosing

import httpx2

from truedraft_cluster.frontend.memory import Account
from truedraft_cluster.frontend.pictures import Source, refusal, too_many_bytes
from truedraft_cluster.protocol import limits

_WEB_URL = re.compile(r"\s{0,16}https?://", re.IGNORECASE)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_MAX_REDIRECTS = 5
# A compressed body could be far larger than its bytes show.
_HEADERS = {"user-agent": "truedraft", "accept": "image/*", "accept-encoding": "identity"}


class Fetcher:
    """It uses a bare transport, because httpx's client would keep cookies and log each URL."""

    def __init__(self, allowed_hosts: Collection[str]) -> None:
        """A host without a port is allowed on every port."""
        self._allowed = frozenset(allowed_hosts)
        self._tls = httpx2.create_ssl_context() if allowed_hosts else True

    async def fetch(self, sources: Sequence[Source], account: Account) -> list[Source]:
        """Replaces each http URL with its file."""
        urls = {
            index: self._checked(where, source)
            for index, (where, source) in enumerate(sources)
            if isinstance(source, str) and _WEB_URL.match(source)
        }
        fetched, total = list(sources), 0
        deadline = asyncio.get_running_loop().time() + limits.FETCH_SECONDS
        for index, url in urls.items():
            where = sources[index][0]
            try:
                async with asyncio.timeout_at(deadline):
                    data = await self._download(where, url, account)
            except TimeoutError:
                raise refusal(where, f"was not fetched in {limits.FETCH_SECONDS:g} s") from None
            except (httpx2.HTTPError, OSError) as error:
                # Other errors may quote what the host sent.
                cause = f" ({error})" if isinstance(error, httpx2.ConnectError) else ""
                cause = f": {type(error).__name__}{cause}"
                raise refusal(where, "could not be fetched", cause) from None
            if (total := total + len(data)) > limits.MAX_BODY_BYTES:
                most = limits.MAX_BODY_BYTES >> 20
                raise refusal(where, f"takes the fetched pictures over {most} MiB in all")
            fetched[index] = where, data
        return fetched

    def _checked(self, where: str, text: str, base: httpx2.URL | None = None) -> httpx2.URL:
        """A redirect has the URL that it came from as its `base`."""
        try:
            url = base.join(text) if base else httpx2.URL(text.strip())
        except (httpx2.InvalidURL, ValueError):
            url = httpx2.URL()
        port = url.port or _DEFAULT_PORTS.get(url.scheme, 0)
        verb = "is redirected to" if base else "has"
        if url.scheme not in _DEFAULT_PORTS or not 0 < port < 2**16:
            raise refusal(where, f"{verb} a URL that is not valid")
        host = url.raw_host.decode().lower()
        host = f"[{host}]" if ":" in host else host
        if self._allowed.isdisjoint((host, f"{host}:{port}")):
            raise refusal(
                where,
                f"{verb} a URL whose host is not in the server's --allowed-media-domains",
                f": {reprlib.repr(host)}. Send the picture itself, as a data URL or bytes",
            )
        return url

    async def _download(self, where: str, url: httpx2.URL, account: Account) -> bytes:
        async with httpx2.AsyncHTTPTransport(verify=self._tls) as transport:
            for _ in range(_MAX_REDIRECTS + 1):
                request = httpx2.Request("GET", url, headers=_HEADERS)
                async with aclosing(await transport.handle_async_request(request)) as response:
                    if not response.has_redirect_location:
                        return await _body(where, response, account)
                    url = self._checked(where, response.headers["location"], url)
        raise refusal(where, f"is redirected over {_MAX_REDIRECTS} times")


async def _body(where: str, response: httpx2.Response, account: Account) -> bytes:
    if response.status_code != httpx2.codes.OK:
        raise refusal(where, "could not be fetched", f": the status is {response.status_code}")
    chunks, size = [], 0
    async for chunk in response.aiter_raw():
        if (size := size + len(chunk)) > limits.MAX_PICTURE_BYTES:
            raise too_many_bytes(where)
        account.take(account.memory.requests, len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)
