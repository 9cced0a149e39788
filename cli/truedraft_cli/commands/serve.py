"""`truedraft serve`"""

from typing import Annotated

import typer

from truedraft_cli import output
from truedraft_cli.connection import running_server
from truedraft_cli.engine_flags import EngineFlags, with_engine_flags
from truedraft_cli.errors import CommandError
from truedraft_cluster.options import ListenOptions

Port = Annotated[int, typer.Option(help="0 takes a free port.", min=0, max=65535, metavar="PORT")]


@with_engine_flags
def serve(
    engine: EngineFlags,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = ListenOptions.host,
    grpc_port: Port = ListenOptions.grpc_port,
    http_port: Port = ListenOptions.http_port,
    replicas: Annotated[int, typer.Option(help="Only 1 is supported.", min=1, metavar="N")] = 1,
) -> None:
    """Serve a model over gRPC, with /health and /metrics over HTTP."""
    if replicas > 1:
        raise CommandError(f"--replicas {replicas} is not supported: this version runs one replica")
    options = engine.options()
    with running_server(options, ListenOptions(host, grpc_port, http_port)) as server:
        output.note(
            f"Serving {options.model}: gRPC on {server.grpc_address}, HTTP on {server.http_address}"
        )
        server.wait()
