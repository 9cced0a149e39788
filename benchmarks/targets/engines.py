"""Starts the servers of a race, keeps those that the next needs too, and has them take turns."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import httpx2

from benchmarks.peers import servers
from benchmarks.peers.common import note
from benchmarks.peers.settings import HOST, Setup, parse_peer
from benchmarks.targets.client import Endpoint, connect
from benchmarks.targets.results import Race
from truedraft_cli.bench.servers import child_server
from truedraft_cli.output import CommandError
from truedraft_workers.utils.startup import SetupError

FAILURES = (SetupError, CommandError, httpx2.HTTPError, OSError, ValueError)
_START_SECONDS = 300
_KV_TOKENS = 8192


@dataclass(frozen=True)
class Ours:
    model: str

    @contextmanager
    def open(self) -> Iterator[Endpoint]:
        flags = f"--draft none --no-prefix-cache --kv-cache-tokens {_KV_TOKENS}".split()
        with (
            child_server("truedraft", ["--model", self.model, *flags]) as child,
            connect(f"http://{child.http_address}", child.key) as http,
        ):
            # The checkpoint's own defaults would apply otherwise. With ids, every token is a chunk.
            yield Endpoint(http, {"repetition_penalty": 1, "return_token_ids": True})


@dataclass(frozen=True)
class Peer:
    setting: str
    """As `benchmarks.peers.run` takes it."""
    setup: Setup

    @contextmanager
    def open(self) -> Iterator[Endpoint]:
        peer, key = parse_peer(self.setting), secrets.token_hex()
        log = self.setup.folder.log(peer.name)
        with servers.started(peer.name, peer.command(self.setup), log, key) as server:
            server.wait_until_ready(_START_SECONDS)
            with connect(f"http://{HOST}:{server.port}", key) as http:
                yield Endpoint(http, peer.engine.body)


class Pool:
    """The servers that are running."""

    def __init__(self) -> None:
        self._running: dict[Ours | Peer, tuple[ExitStack, Endpoint]] = {}

    def keep_only(self, *wanted: Ours | Peer) -> None:
        for server in [each for each in self._running if each not in wanted]:
            self._running.pop(server)[0].close()

    def close(self) -> None:
        self.keep_only()

    def endpoint(self, server: Ours | Peer, warm_up: list[int]) -> Endpoint:
        if server not in self._running:
            with ExitStack() as stack:
                endpoint = stack.enter_context(server.open())
                list(endpoint.chunks(warm_up, 2))
                self._running[server] = stack.pop_all(), endpoint
        return self._running[server][1]


def take_turns(race: Race, turns: Mapping[str, Callable[[int], float]], rounds: int) -> Race:
    """Each turn gets the round's number and gives a speed. An engine that fails is left out."""
    names = list(turns)
    for index in range(rounds):
        first = index % len(names) if names else 0
        for name in names[first:] + names[:first]:
            if name not in race.failures:
                with recording_failure(race, name):
                    race.speeds.setdefault(name, []).append(turns[name](index))
    return race


@contextmanager
def recording_failure(race: Race, engine: str) -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        race.speeds.pop(engine, None)
        race.failures[engine] = str(error) or type(error).__name__
        note(f"warning: {engine} failed at {race.work}: {race.failures[engine]}")
