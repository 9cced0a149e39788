"""What a benchmark needs of a server."""

from collections.abc import Callable
from typing import Any, Protocol

from truedraft_cli.bench.results import Counters, Sample
from truedraft_cli.prompts import Messages
from truedraft_cli.settings import Settings

Clock = Callable[[], float]


class Endpoint(Protocol):
    def info(self) -> dict[str, Any]:
        """What the server says about itself."""

    def ask(self, content: str | Messages, settings: Settings, elapsed: Clock) -> Sample:
        """Streams an answer, reading `elapsed` as each chunk arrives. Threads may share this."""

    def counters(self) -> Counters | None:
        """The totals so far, if the server has them."""
