"""A server's options beyond its engine: how it reads requests, and where it listens."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from truedraft._channel import KEY_VARIABLE
from truedraft_cli.flags.groups import FlagGroup, check_range
from truedraft_cli.output import CommandError
from truedraft_cli.prompts import STDIN, read_text
from truedraft_cluster.config import ListenOptions, ReasoningFormat, ServiceOptions, Tls, ToolFormat

_MAX_SECONDS = 86_400
_NAME = r"(?:[a-z0-9_.-]+|\[[0-9a-f:.]+\])"
_HOST = (_NAME, "llm.example.com, without a port")
_MEDIA_HOST = (rf"{_NAME}(?::\d+)?", "images.example.com or images.example.com:8443")
_ORIGIN = (rf"null|[a-z][a-z0-9+.-]*://{_NAME}(?::\d+)?", "https://app.example.com:8443")


def _flag(help_text: str, metavar: str | None = None, **settings: Any) -> Any:
    return typer.Option(help=help_text, metavar=metavar, **settings)


Port = Annotated[int, _flag("0 takes a free port.", "PORT", min=0, max=65535)]
LogFormat = Annotated[Literal["text", "json"], _flag("Of the lines on standard error.")]


@dataclass(frozen=True)
class ServiceFlags(FlagGroup):
    """Those that the private server of `batch` takes too."""

    replicas: Annotated[int, _flag("Copies of the model that share the load.", "N", min=1)] = 1
    served_model_name: Annotated[
        str | None, _flag("What clients call the model. Default: --model.", "NAME")
    ] = None
    chat_template: Annotated[
        Path | None, _flag("A Jinja template in place of the checkpoint's.", "FILE")
    ] = None
    tool_format: Annotated[
        Literal["auto", ToolFormat],
        _flag("How the model writes tool calls."),
    ] = ServiceOptions.tool_format
    reasoning_format: Annotated[
        Literal["auto", ReasoningFormat], _flag("How the model marks its reasoning.")
    ] = ServiceOptions.reasoning_format
    allowed_media_domains: Annotated[
        list[str] | None, _flag("Hosts from which to fetch a picture's URL.", "NAME,...")
    ] = None

    def service_options(self) -> ServiceOptions:
        name = self.served_model_name
        if name is not None and not (name.strip() and name.isprintable()):
            raise CommandError(f"--served-model-name must be one line of text, not {name!r}")
        return ServiceOptions(
            model_name=name,
            chat_template=Path("/dev/stdin") if self.chat_template == STDIN else self.chat_template,
            tool_format=self.tool_format,
            reasoning_format=self.reasoning_format,
            allowed_media_domains=_allowed(
                "--allowed-media-domains", self.allowed_media_domains, _MEDIA_HOST, or_all=False
            ),
        )


@dataclass(frozen=True)
class ServeFlags(ServiceFlags):
    host: Annotated[str, _flag("The address to listen on.", "ADDRESS")] = ListenOptions.host
    grpc_port: Port = ListenOptions.grpc_port
    http_port: Port = ListenOptions.http_port
    api_key: Annotated[
        list[str] | None,
        _flag(
            f"What clients must send. Repeat it for each tenant. Default: ${KEY_VARIABLE}.", "KEY"
        ),
    ] = None
    api_keys_file: Annotated[Path | None, _flag("More keys, one a line.", "FILE")] = None
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Serve beyond loopback without a key.")
    ] = False
    allowed_origins: Annotated[
        list[str] | None, _flag("Web pages that may call the server (CORS).", "ORIGIN,...")
    ] = None
    allowed_hosts: Annotated[
        list[str] | None, _flag("Host names of a proxy before a server without a key.", "NAME,...")
    ] = None
    tls_cert: Annotated[Path | None, _flag("A PEM certificate chain, for both ports.", "FILE")] = (
        None
    )
    tls_key: Annotated[Path | None, _flag("Its PEM private key.", "FILE")] = None
    grpc_keepalive: Annotated[float, _flag("Ping a connection after this silence.", "SECONDS")] = (
        ListenOptions.keepalive_seconds
    )
    log_interval: Annotated[
        float, _flag("Between lines with speed and acceptance. 0 logs none.", "SECONDS")
    ] = 10.0
    log_format: LogFormat = "text"
    log_requests: Annotated[
        bool, typer.Option("--log-requests", help="Log how each request ends, without its text.")
    ] = False
    recovery_timeout: Annotated[
        float, _flag("How long a request waits while no replica is up.", "SECONDS")
    ] = ServiceOptions.recovery_seconds
    drain_timeout: Annotated[
        float, _flag("How long open requests may go on after SIGTERM.", "SECONDS")
    ] = 30.0

    def listen_options(self) -> ListenOptions:
        _check_seconds("--grpc-keepalive", self.grpc_keepalive, least=1)
        return ListenOptions(
            host=self.host,
            grpc_port=self.grpc_port,
            http_port=self.http_port,
            api_keys=self._api_keys(),
            tls=self._tls(),
            keepalive_seconds=self.grpc_keepalive,
            allow_unauthenticated=self.allow_unauthenticated,
            allowed_origins=_allowed("--allowed-origins", self.allowed_origins, _ORIGIN),
            allowed_hosts=_allowed("--allowed-hosts", self.allowed_hosts, _HOST),
        )

    def service_options(self) -> ServiceOptions:
        _check_seconds("--log-interval", self.log_interval, least=0)
        _check_seconds("--recovery-timeout", self.recovery_timeout, least=0)
        _check_seconds("--drain-timeout", self.drain_timeout, least=0)
        return replace(
            super().service_options(),
            log_seconds=self.log_interval,
            recovery_seconds=self.recovery_timeout,
            log_requests=self.log_requests,
        )

    def _api_keys(self) -> tuple[str, ...]:
        variable = [os.environ[KEY_VARIABLE]] if KEY_VARIABLE in os.environ else []
        keys = self.api_key or variable
        # Most often a secret that failed to load, and the server must not open to all for that.
        if not all(map(str.strip, keys)):
            source = "--api-key" if self.api_key else KEY_VARIABLE
            raise CommandError(f"{source} is empty: give a key, or remove it to serve without one")
        if self.api_keys_file:
            lines = [line.strip() for line in read_text(self.api_keys_file).split("\n")]
            # A comment, or a key that was revoked by making it one, must let nobody in.
            if not (listed := [line for line in lines if line and not line.startswith("#")]):
                raise CommandError(f"{self.api_keys_file} has no key: write one on each line")
            keys = [*keys, *listed]
        return tuple(dict.fromkeys(keys))

    def _tls(self) -> Tls | None:
        if self.tls_cert and self.tls_key:
            return Tls(self.tls_cert, self.tls_key)
        if self.tls_cert or self.tls_key:
            raise CommandError("--tls-cert and --tls-key go together: give both or neither")
        return None


def _allowed(
    flag: str, given: list[str] | None, form: tuple[str, str], or_all: bool = True
) -> tuple[str, ...]:
    """Spells the names as browsers do. They come with commas, or in a JSON list as in vLLM."""
    pattern, example = form
    names = []
    for text in given or ():
        for item in re.sub(r'^\s*\[\s*"|"\s*\]\s*$|"', "", text).split(","):
            name = item.strip().lower().removesuffix("/")
            if not (or_all and name == "*") and not re.fullmatch(pattern, name):
                star = "* or " if or_all else ""
                raise CommandError(f"{flag} takes {star}the likes of {example}, not {item!r}")
            names.append(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", name))
    return tuple(names)


def _check_seconds(flag: str, seconds: float, least: int) -> None:
    check_range(flag, seconds, least, _MAX_SECONDS, " seconds")
