"""The backends that a `bench` command line names: engines to start, servers and URLs.

All are checked before any is opened. An engine runs as a child process, because a process can hold
only one.
"""

import json
import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import typer

from truedraft import Client
from truedraft._channel import check_key_without_tls
from truedraft._private_server import PrivateServer
from truedraft_cli import output
from truedraft_cli.bench.endpoints import (
    Endpoint,
    GrpcEndpoint,
    OpenAiEndpoint,
    check_url,
    get,
    parse_counters,
    read_counters,
)
from truedraft_cli.connection import (
    AccessFlags,
    check_chat_template,
    remote_client,
)
from truedraft_cli.flags.engine import EngineFlags
from truedraft_cli.flags.groups import field_name, with_flag_groups
from truedraft_cli.flags.sampling import Settings
from truedraft_cli.output import CommandError
from truedraft_cluster.runtime.waiting import deferred_signals

# A retry would hide a refusal, and count its wait as the server's time.
_NO_RETRIES = {"max_retries": 0, "resume_timeout": 0}


@dataclass(frozen=True)
class Child:
    grpc_address: str
    http_address: str
    key: str = field(repr=False)

    def client(self, **settings: Any) -> Client:
        return Client(self.grpc_address, api_key=self.key, **settings)

    def metrics(self) -> str:
        return get(f"http://{self.http_address}/metrics", self.key)


@contextmanager
def child_server(name: str, flags: list[str]) -> Iterator[Child]:
    """Yields a server that is ready. `flags` are those of `serve`, less where it listens."""

    def log(level: int, message: str) -> None:
        if level > logging.INFO:
            logging.getLogger(__name__).log(level, "%s: %s", name, message)
        else:
            output.note(f"{name}: {message}")

    server = PrivateServer(flags, log)
    try:
        server.wait_until_ready()
        yield Child(server.grpc_address, server.http_address, server.key)
    finally:
        with deferred_signals():
            server.close()


@dataclass(frozen=True)
class Engine:
    name: str
    flags: list[str]

    @property
    def source(self) -> str:
        return shlex.join(self.flags)

    @contextmanager
    def open(self, settings: Settings) -> Iterator[Endpoint]:
        with child_server(self.name, self.flags) as child, child.client(**_NO_RETRIES) as client:
            check_chat_template(client, settings)
            yield GrpcEndpoint(client, lambda: parse_counters(child.metrics()))


@dataclass(frozen=True)
class Server:
    name: str
    source: str
    metrics_url: str | None
    access: AccessFlags

    @contextmanager
    def open(self, settings: Settings) -> Iterator[Endpoint]:
        with remote_client(self.source, self.access, **_NO_RETRIES) as client:
            check_chat_template(client, settings)
            url, roots = self.metrics_url, self.access.tls_ca
            endpoint = GrpcEndpoint(client, (lambda: read_counters(url, roots)) if url else None)
            endpoint.counters()  # A wrong URL fails now, and not after the other servers load.
            yield endpoint


@dataclass(frozen=True)
class Url:
    name: str
    source: str
    model: str | None
    extra_body: dict[str, Any]
    api_key: str | None = field(repr=False)

    @contextmanager
    def open(self, settings: Settings) -> Iterator[Endpoint]:
        yield OpenAiEndpoint(self.source, self.model, self.extra_body, self.api_key)


Backend = Engine | Server | Url


def engines(engine: EngineFlags, variants: list[str]) -> list[Engine]:
    """Plain decoding, the drafter if there is one, and each variant of the ENGINE flags."""
    if not (engine.given or variants):
        return []
    engine.options()  # This refuses bad flags before any server starts.
    planned = [("plain", _override(engine, _parse("--draft none")))]
    if engine.draft != "none":
        planned.append(("speculative", engine))
    elif not variants and (unused := [flag for flag in engine.given if _tunes_drafter(flag)]):
        raise CommandError(f"{unused[0]} needs a drafter: give --draft")
    for text in variants:
        name, flags = _split_name(text)
        if name is None:
            raise CommandError(f"--variant must be like w8='--width 8', not {text!r}")
        try:
            variant = _override(engine, _parse(flags))
            variant.options()
        except (CommandError, ValueError) as error:
            raise CommandError(f"--variant {name}: {error}") from error
        except typer.TyperException as error:
            raise CommandError(f"--variant {name}: {error.format_message()}") from error
        planned.append((name, variant))
    return [Engine(name, _arguments(each)) for name, each in planned]


def servers(addresses: list[str], metrics: list[str], flags: AccessFlags) -> list[Server]:
    if not addresses:
        flags.refuse(but="--allow-insecure-key")
    named = [(name or address, address) for name, address in map(_split_name, addresses)]
    if len(named) > 1 and any(_split_name(text)[0] is None for text in metrics):
        raise CommandError("--metrics needs NAME= when there is more than one --server")
    urls = _assign("--metrics", metrics, "--server", named)
    for name, url in urls.items():
        check_url("--metrics", url)
        urls[name] = url if urlsplit(url).path.strip("/") else f"{url.rstrip('/')}/metrics"
    return [Server(name, address, urls.get(name), flags) for name, address in named]


def urls(
    texts: list[str], models: list[str], bodies: list[str], keys: list[str], flags: AccessFlags
) -> list[Url]:
    named = []
    for name, url in map(_split_name, texts):
        check_url("--url", url)
        named.append((name or urlsplit(url).netloc, url))
    model = _assign("--url-model", models, "--url", named)
    body = _assign("--url-body", bodies, "--url", named)
    key = _assign("--api-key-env", keys, "--url", named)
    for name, url in named:
        if name in key and (parts := urlsplit(url)).scheme == "http":
            allowed = flags.allow_insecure_key or None
            check_key_without_tls(parts.hostname or "", allowed, f"the key of --url {name}")
    return [
        Url(name, url, model.get(name), _parse_body(body.get(name, "{}")), _api_key(key.get(name)))
        for name, url in named
    ]


def check_names(names: list[str], baseline: str | None) -> None:
    if not names:
        raise CommandError("give --model, --server or --url to measure, or --from to report")
    for name in names:
        if names.count(name) > 1:
            raise CommandError(f"two configurations are named {name}: give each its own NAME=")
    if baseline is not None and baseline not in names:
        raise CommandError(f"--baseline {baseline} is not one of {', '.join(names)}")


def _tunes_drafter(flag: str) -> bool:
    return flag == "--width" or flag.startswith("--draft-")


def _override(base: EngineFlags, extra: EngineFlags) -> EngineFlags:
    """Adds `extra` to `base`. Another drafter does not inherit the flags that tuned the first."""
    inherited = list(base.given)
    if "--draft" in extra.given:
        kept = () if extra.draft == "none" else ("--width",)
        inherited = [flag for flag in inherited if flag in kept or not _tunes_drafter(flag)]
    sources = {**dict.fromkeys(inherited, base), **dict.fromkeys(extra.given, extra)}
    values = {
        field_name(flag): getattr(source, field_name(flag)) for flag, source in sources.items()
    }
    return replace(extra, given=tuple(sources), **values)


def _parse(text: str) -> EngineFlags:
    parsed = []

    def keep(engine: EngineFlags) -> None:
        parsed.append(engine)

    app = typer.Typer(add_completion=False)
    app.command(add_help_option=False)(with_flag_groups(keep))
    command = typer.main.get_command(app)
    with command.make_context("variant", shlex.split(text)) as context:
        command.invoke(context)
    return parsed[0]


def _arguments(engine: EngineFlags) -> list[str]:
    arguments = []
    for flag in engine.given:
        value = getattr(engine, field_name(flag))
        arguments += [flag] if value is True else [flag, str(value)]
    return arguments


def _split_name(text: str) -> tuple[str | None, str]:
    name, equals, value = text.partition("=")
    if not equals or "://" in name or name.lstrip().startswith(("{", "-")):
        return None, text
    return name.strip() or None, value


def _assign(
    flag: str, texts: list[str], owner_flag: str, owners: list[tuple[str, str]]
) -> dict[str, str]:
    """Gives each owner the value with its name, or else the one without a name."""
    names = [name for name, _ in owners]
    values: dict[str | None, str] = {}
    for name, value in map(_split_name, texts):
        if not names or (name is not None and name not in names):
            raise CommandError(f"{flag} needs a {owner_flag}{f' named {name}' if name else ''}")
        if name in values:
            raise CommandError(f"{flag} is given twice{f' for {name}' if name else ''}")
        values[name] = value
    chosen = {name: values.get(name, values.get(None)) for name in names}
    return {name: value for name, value in chosen.items() if value is not None}


def _parse_body(text: str) -> dict[str, Any]:
    try:
        body = json.loads(text)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise CommandError(f'--url-body must be a JSON object such as {{"top_k": 0}}, not {text!r}')
    return body


def _api_key(variable: str | None) -> str | None:
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    # Neither is quoted, since the key itself may have been given in place of the name.
    if not key:
        raise CommandError("--api-key-env must name an environment variable that is set")
    if not (key.isascii() and key.isprintable()):
        raise CommandError("the key behind --api-key-env must be one line of ASCII")
    return key
