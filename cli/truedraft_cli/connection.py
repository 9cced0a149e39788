"""Starts a server or reaches a running one. Either way, commands talk to it through gRPC."""

import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from truedraft import Client
from truedraft_cli import output
from truedraft_cli.access_flags import Access, AccessFlags
from truedraft_cli.engine_flags import EngineFlags
from truedraft_cli.errors import CommandError
from truedraft_cli.progress import show_progress
from truedraft_cluster.options import EngineOptions, ListenOptions, ServiceOptions
from truedraft_cluster.runtime.signals import deferred_signals

if TYPE_CHECKING:
    from truedraft_cluster.server import Server

CONNECT_TIMEOUT_SECONDS = 10

ServerAddress = Annotated[
    str | None, typer.Option(help="Use a running server's gRPC port.", metavar="HOST:PORT")
]


@contextmanager
def running_server(
    options: EngineOptions, listen: ListenOptions, service: ServiceOptions
) -> Iterator["Server"]:
    stack = ExitStack()
    try:
        with show_progress() as progress:
            # Ray and transformers take seconds to import, which `--help` and `--server` skip.
            from truedraft_cluster.server import start_server

            server = stack.enter_context(start_server(options, listen, progress, service))
        yield server
    finally:
        with deferred_signals():
            stack.close()


def private_listener(key: str) -> ListenOptions:
    """Other users of the machine can reach loopback too."""
    return ListenOptions(grpc_port=0, http_port=0, api_keys=(key,), private=True)


@contextmanager
def private_client(options: EngineOptions) -> Iterator[Client]:
    key = secrets.token_hex()
    with (
        running_server(options, private_listener(key), ServiceOptions()) as server,
        Client(server.grpc_address, api_key=key, resume_timeout=0) as client,
    ):
        yield client


@contextmanager
def remote_client(address: str, access: Access, **settings: Any) -> Iterator[Client]:
    with Client(
        address,
        api_key=access.api_key,
        tls=access.tls,
        root_certificates=access.root_certificates,
        allow_insecure_key=access.allow_insecure_key,
        **settings,
    ) as client:
        if not client.info(timeout=CONNECT_TIMEOUT_SECONDS).exact:
            output.warning(f"{address} is inexact: its output may vary with drafter and batch")
        yield client


def connect(
    engine: EngineFlags, address: str | None, access: AccessFlags
) -> AbstractContextManager[Client]:
    """Checks the options now, and starts or reaches the server on entry."""
    if address is None:
        if engine.model is None:
            raise CommandError("give --model to start a server, or --server to use a running one")
        access.refuse()
        return private_client(engine.options())
    if engine.given:
        flags = ", ".join(engine.given)
        raise CommandError(f"{flags} cannot go with --server: a running server has its own engine")
    return remote_client(address, access.access())
