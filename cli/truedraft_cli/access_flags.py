"""The options that say how to get into a running server."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from truedraft_cli.errors import CommandError
from truedraft_cli.flag_groups import FlagGroup

KEY_VARIABLE = "TRUEDRAFT_API_KEY"


def _flag(help_text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel="With --server", **settings)


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    """None leaves it to the SDK, which reads `KEY_VARIABLE`."""
    tls: bool = False
    root_certificates: Path | None = None
    allow_insecure_key: bool | None = None
    """None leaves it to the SDK, which reads the environment."""


@dataclass(frozen=True)
class AccessFlags(FlagGroup):
    api_key: Annotated[
        str | None, _flag(f"The server's key. Default: ${KEY_VARIABLE}.", metavar="KEY")
    ] = None
    tls: Annotated[bool, _flag("Connect with TLS.", "--tls")] = False
    tls_ca: Annotated[
        Path | None, _flag("Trust these PEM certificates. Implies --tls.", metavar="FILE")
    ] = None
    allow_insecure_key: Annotated[
        bool, _flag("Send a key without TLS beyond loopback.", "--allow-insecure-key")
    ] = False

    def access(self) -> Access:
        if self.api_key is not None and not self.api_key.strip():
            raise CommandError("--api-key is empty: give the server's key, or remove it")
        tls = self.tls or self.tls_ca is not None
        return Access(self.api_key, tls, self.tls_ca, self.allow_insecure_key or None)

    def refuse(self, *, but: str | None = None) -> None:
        """For a command line that names no running server."""
        if unused := [flag for flag in self.given if flag != but]:
            raise CommandError(f"{unused[0]} is for a running server: give --server")


def hide_key(arguments: list[str]) -> list[str]:
    """A command line as it may be shown or saved."""
    shown = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if previous == "--api-key":
            shown.append("KEY")
        else:
            shown.append("--api-key=KEY" if argument.startswith("--api-key=") else argument)
    return shown
