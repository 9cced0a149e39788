"""`truedraft batch`: its flags. The work is done in `truedraft_cli.batch`."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from truedraft._channel import KEY_VARIABLE, check_key_without_tls
from truedraft_cli import output
from truedraft_cli.batch.requests import Requests
from truedraft_cli.batch.results import open_results, writing
from truedraft_cli.batch.runner import Batch
from truedraft_cli.batch.server import NoAnswer, Server
from truedraft_cli.bench.endpoints import check_url
from truedraft_cli.connection import AccessFlags, check_one_server, private_listener, running_server
from truedraft_cli.flags.engine import EngineFlags
from truedraft_cli.flags.groups import flag_name, was_typed, with_flag_groups
from truedraft_cli.flags.sampling import (
    IgnoreEos,
    MaxTokens,
    Raw,
    SamplingFlags,
    Settings,
    Temperature,
)
from truedraft_cli.flags.serve import ServiceFlags
from truedraft_cli.output import CommandError
from truedraft_cli.prompts import STDIN, open_input, refuse_table, same_file
from truedraft_cluster.config import EngineOptions, ServiceOptions
from truedraft_cluster.protocol.limits import MAX_QUEUED_REQUESTS

_PROMPT_OPTIONS = ("raw", "max_tokens", "temperature", "ignore_eos")


@with_flag_groups
def batch(
    context: typer.Context,
    sampling: SamplingFlags,
    access: AccessFlags,
    serving: ServiceFlags,
    engine: EngineFlags,
    source: Annotated[
        Path,
        typer.Argument(
            help="OpenAI's batch format, or prompts. - is standard input.", metavar="IN"
        ),
    ],
    target: Annotated[
        Path, typer.Option("--output", "-o", help="A new file, or one to continue.", metavar="OUT")
    ],
    server: Annotated[
        str | None, typer.Option(help="Use a running server's HTTP port.", metavar="URL")
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            help="Requests in flight. Default: a full batch.",
            min=1,
            max=MAX_QUEUED_REQUESTS,
            metavar="N",
        ),
    ] = None,
    raw: Raw = False,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.0,
    seed: Annotated[
        int | None, typer.Option(help="For lines without one. Default: by the line.", metavar="N")
    ] = None,
    ignore_eos: IgnoreEos = False,
) -> None:
    """Answer a file of requests into a file of results. Run it again to continue."""
    check_one_server(engine, server, access, serving)
    service = serving.service_options()
    options = replace(engine.options(), replicas=serving.replicas) if server is None else None
    settings = Settings(max_tokens, temperature, seed, raw, ignore_eos, options=sampling.keywords())
    flags = [flag_name(name) for name in _PROMPT_OPTIONS if was_typed(context, name)]
    refuse_table(source)
    if target == STDIN:
        raise CommandError("--output must be a file, which a later run can continue")
    if same_file(source, target):
        raise CommandError(f"--output would overwrite the input in {target}")
    # Temporary files go beside the output, because /tmp may be memory.
    with open_results(target) as results, tempfile.TemporaryFile(dir=target.parent) as copy:
        with open_input(source) as file, writing(target):
            shutil.copyfileobj(file, copy)
            copy.flush()
        work = Batch(Requests(copy, source, settings, [*flags, *sampling.given]), results)
        if options is None:
            connection = _remote(server or "", access)
        else:
            work.check_model(service.model_name or options.model)
            # The default length follows the free memory, which differs from run to run.
            length = options.context_length or results.context_length
            connection = _private(replace(options, context_length=length), service)
        with connection as connected:
            work.run(connected, concurrency or engine.max_running_requests * serving.replicas)
    errors = f", {work.errors} of them errors" if work.errors else ""
    output.note(f"{target} has all {work.total} results{errors}")
    if work.errors:
        raise typer.Exit(1)


@contextmanager
def _private(options: EngineOptions, service: ServiceOptions) -> Iterator[Server]:
    key = secrets.token_hex()
    with running_server(options, private_listener(key), service) as running:
        yield Server(f"http://{running.http_address}", key)


@contextmanager
def _remote(address: str, access: AccessFlags) -> Iterator[Server]:
    wants_tls = access.tls or access.tls_ca is not None
    url = address if "://" in address else f"{'https' if wants_tls else 'http'}://{address}"
    check_url("--server", url)
    parts, key = urlsplit(url), access.api_key or os.environ.get(KEY_VARIABLE)
    if key and not (key.isascii() and key.isprintable() and " " not in key):
        raise CommandError("the API key must be printable ASCII, without spaces")
    if parts.scheme == "http" and wants_tls:
        raise CommandError(f"{url} has no TLS: write https://")
    if parts.scheme == "http" and key:
        check_key_without_tls(parts.hostname or "", access.allow_insecure_key or None, "the key")
    try:
        connected = Server(url.rstrip("/").removesuffix("/v1"), key, access.tls_ca)
    except OSError as error:
        raise CommandError(f"cannot read certificates from {access.tls_ca}: {error}") from error
    except NoAnswer as error:
        raise CommandError(f"{error}. batch takes a server's HTTP port, not gRPC's") from error
    yield connected
