"""The commands that run until they are stopped: `truedraft serve`, `head` and `worker`."""

import signal
from dataclasses import replace
from typing import Annotated

import typer

from truedraft_cli import output
from truedraft_cli.connection import running_server
from truedraft_cli.flags.engine import EngineFlags
from truedraft_cli.flags.groups import with_flag_groups, with_model_argument
from truedraft_cli.flags.serve import LogFormat, ServeFlags
from truedraft_cli.flags.sglang import IgnoredFlags, SglangAliases
from truedraft_cli.flags.vllm import VllmAliases
from truedraft_cli.interrupts import Interrupted
from truedraft_cluster.runtime.environment import (
    own_address,
    own_ip,
    parse_address,
    ray_environment,
    read_token,
)
from truedraft_cluster.runtime.waiting import deferred_signals


@with_model_argument
@with_flag_groups
def serve(
    serving: ServeFlags,
    engine: EngineFlags,
    vllm: VllmAliases,
    aliases: SglangAliases,
    ignored: IgnoredFlags,
) -> None:
    """Serve a model over HTTP, with OpenAI's and Anthropic's APIs, and over gRPC."""
    output.set_format(serving.log_format)
    output.show_server_log()
    options, serving = aliases.resolve(engine, serving, vllm.meanings())
    options = replace(options, replicas=serving.replicas)
    listen, service = serving.listen_options(), serving.service_options()
    for name, reason in (aliases.without_effect(ignored) | vllm.without_effect()).items():
        output.warning(f"{name} has no effect here: {reason}")
    with running_server(options, listen, service) as server:
        name = f" as {service.model_name}" if service.model_name else ""
        url = _base_url(server.http_address, tls=listen.tls is not None)
        output.note(f"Serving {options.model}{name} at {url} and by gRPC at {server.grpc_address}")
        try:
            server.wait()
        except Interrupted as interrupt:
            if interrupt.number != signal.SIGTERM:
                raise
        # Draining inside the `except` block would ignore a second signal.
        if not server.drain(serving.drain_timeout):
            output.warning(
                f"requests were still open after --drain-timeout {serving.drain_timeout:g}"
            )


def _base_url(address: str, tls: bool) -> str:
    """What OpenAI's clients take. A client cannot connect to the address that means all."""
    host, _, port = address.rpartition(":")
    host = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
    return f"{'https' if tls else 'http'}://{host}:{port}/v1"


def head(
    address: Annotated[
        str, typer.Option(help="Where other hosts reach this one.", metavar="HOST[:PORT]")
    ],
    log_format: LogFormat = "text",
) -> None:
    """Start a Ray cluster for workers to join. Needs RAY_AUTH_TOKEN."""
    output.set_format(log_format)
    output.show_server_log()
    own = own_address("--address", address)
    with ray_environment(read_token()):
        with deferred_signals():
            from truedraft_cluster.runtime.cluster import run_head
        run_head(own)


def worker(
    ray_address: Annotated[str, typer.Option(help="The head.", metavar="HOST:PORT")],
    address: Annotated[
        str | None,
        typer.Option(
            help="Where other hosts reach this one. Default: by the route to the head.",
            metavar="HOST",
        ),
    ] = None,
    log_format: LogFormat = "text",
) -> None:
    """Join this host to a Ray cluster, and again whenever it is lost. Needs RAY_AUTH_TOKEN."""
    output.set_format(log_format)
    output.show_server_log()
    head = parse_address("--ray-address", ray_address)
    ip = None if address is None else own_ip("--address", address)
    with ray_environment(read_token()):
        with deferred_signals():
            from truedraft_cluster.runtime.cluster import run_worker
        run_worker(head, ip)
