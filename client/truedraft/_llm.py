"""A client with a server of its own."""

import logging
import os
import weakref
from collections.abc import Iterable
from typing import Unpack, overload

from truedraft._batch import BatchRequests, BatchResults
from truedraft._client import Client
from truedraft._engine_options import EngineOptions, PathOrName, as_flags
from truedraft._options import Options
from truedraft._private_server import PrivateServer
from truedraft._progress import StatusLine
from truedraft._results import Completion
from truedraft._values import flag

logger = logging.getLogger("truedraft")


class LLM(Client):
    """Starts a private server, and returns once it is ready. Raises `StartError` if it fails.

    The server stops when this is closed or dropped, or when the program ends in any way.

    Args:
        model: A hub id, a folder or a GGUF file.
        progress: Whether the start and batches show their progress, on a terminal or in a notebook.
        options: `EngineOptions` has the keywords.
    """

    def __init__(
        self, model: PathOrName, *, progress: bool = True, **options: Unpack[EngineOptions]
    ) -> None:
        flags = as_flags(model, options)
        self._shows_progress = flag("progress", progress)
        log = _ServerLog(f"Starting {os.fspath(model)}", progress)
        server = None
        try:
            server = PrivateServer(flags, log)
            server.wait_until_ready()
            # Nothing restarts this server, so a stream has no reason to wait for it.
            super().__init__(server.grpc_address, api_key=server.key, resume_timeout=0)
            # Streams share the connection, and so keep the server for as long as they last.
            self._stop_server = weakref.finalize(self._connection, server.close)
        except BaseException:
            if server:
                server.close()
            raise
        finally:
            log.end_start()

    @overload
    def generate(  # type: ignore[overload-overlap]  # A string is an iterable of strings.
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: BatchRequests, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> BatchResults: ...
    def generate(
        self,
        prompt: str | BatchRequests | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Completion | BatchResults:
        """As `Client.generate`, or for a list of prompts, as `generate_batch`."""
        if isinstance(prompt, Iterable) and not isinstance(prompt, str):
            return self.generate_batch(prompt, timeout=timeout, **options)
        return super().generate(prompt, timeout=timeout, **options)

    def close(self) -> None:
        """Stops the server, and returns once its processes have ended."""
        super().close()
        self._stop_server()


class _ServerLog:
    """Passes the server's log to `logging`. During the start, its latest line is also shown."""

    def __init__(self, title: str, progress: bool) -> None:
        self._line = StatusLine(progress)
        self._line.show(title)
        self._is_starting = True

    def __call__(self, level: int, message: str) -> None:
        self._line.clear()
        logger.log(level, "%s", message)
        if self._is_starting and level <= logging.INFO:
            self._line.show(message)

    def end_start(self) -> None:
        self._is_starting = False
        self._line.clear()
