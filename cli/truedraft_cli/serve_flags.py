"""The options that only `serve` has: where it listens, and how it reads requests."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from truedraft_cli.access_flags import KEY_VARIABLE
from truedraft_cli.errors import CommandError
from truedraft_cli.flag_groups import FlagGroup
from truedraft_cluster.options import ListenOptions, ServiceOptions, Tls

_MAX_SECONDS = 86_400


def _flag(help_text: str, metavar: str | None = None, **settings: Any) -> Any:
    return typer.Option(help=help_text, metavar=metavar, **settings)


Port = Annotated[int, _flag("0 takes a free port.", "PORT", min=0, max=65535)]
LogFormat = Annotated[Literal["text", "json"], _flag("Of the lines on standard error.")]


@dataclass(frozen=True)
class ServeFlags(FlagGroup):
    host: Annotated[str, _flag("The address to listen on.")] = ListenOptions.host
    grpc_port: Port = ListenOptions.grpc_port
    http_port: Port = ListenOptions.http_port
    replicas: Annotated[int, _flag("Copies of the model that share the load.", "N", min=1)] = 1
    api_key: Annotated[
        str | None, _flag(f"What clients must send. Default: ${KEY_VARIABLE}.", "KEY")
    ] = None
    tls_cert: Annotated[Path | None, _flag("A PEM certificate chain, for both ports.", "FILE")] = (
        None
    )
    tls_key: Annotated[Path | None, _flag("Its PEM private key.", "FILE")] = None
    grpc_keepalive: Annotated[float, _flag("Ping a connection after this silence.", "SECONDS")] = (
        ListenOptions.keepalive_seconds
    )
    served_model_name: Annotated[
        str | None, _flag("What clients call the model. Default: --model.", "NAME")
    ] = None
    chat_template: Annotated[
        Path | None, _flag("A Jinja template in place of the checkpoint's.", "FILE")
    ] = None
    tool_format: Annotated[
        Literal["auto", "llama3", "qwen", "qwen-xml", "deepseek-v4", "dots", "muse", "none"],
        _flag("How the model writes tool calls."),
    ] = ServiceOptions.tool_format
    reasoning_format: Annotated[
        Literal["auto", "think", "muse", "none"], _flag("How the model marks its reasoning.")
    ] = ServiceOptions.reasoning_format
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
            api_keys=(key,) if (key := self._api_key()) else (),
            tls=self._tls(),
            keepalive_seconds=self.grpc_keepalive,
        )

    def service_options(self) -> ServiceOptions:
        name = self.served_model_name
        if name is not None and not (name.strip() and name.isprintable()):
            raise CommandError(f"--served-model-name must be one line of text, not {name!r}")
        _check_seconds("--log-interval", self.log_interval, least=0)
        _check_seconds("--recovery-timeout", self.recovery_timeout, least=0)
        _check_seconds("--drain-timeout", self.drain_timeout, least=0)
        return ServiceOptions(
            model_name=name,
            chat_template=self.chat_template,
            tool_format=self.tool_format,
            reasoning_format=self.reasoning_format,
            log_seconds=self.log_interval,
            recovery_seconds=self.recovery_timeout,
            log_requests=self.log_requests,
        )

    def _api_key(self) -> str | None:
        typed = self.api_key is not None
        key = self.api_key if typed else os.environ.get(KEY_VARIABLE)
        # Most often a secret that failed to load, and the server must not open to all for that.
        if key is not None and not key.strip():
            source = "--api-key" if typed else KEY_VARIABLE
            raise CommandError(f"{source} is empty: give a key, or remove it to serve without one")
        return key

    def _tls(self) -> Tls | None:
        if self.tls_cert and self.tls_key:
            return Tls(self.tls_cert, self.tls_key)
        if self.tls_cert or self.tls_key:
            raise CommandError("--tls-cert and --tls-key go together: give both or neither")
        return None


def _check_seconds(flag: str, seconds: float, least: int) -> None:
    if not least <= seconds <= _MAX_SECONDS:
        raise CommandError(
            f"{flag} must be from {least} to {_MAX_SECONDS} seconds, not {seconds:g}"
        )
