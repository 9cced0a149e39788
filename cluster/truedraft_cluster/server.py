"""Starts a whole server: the gRPC and HTTP listeners, with an engine behind them."""

import concurrent.futures
import gc
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from truedraft_cluster.api.auth import check_security
from truedraft_cluster.api.listeners import resolve_endpoints
from truedraft_cluster.config import EngineOptions, ListenOptions, ServiceOptions
from truedraft_cluster.engine import start_engine
from truedraft_cluster.frontend.process_pool import ROOT
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.utils.startup import Progress, importing, no_progress

if TYPE_CHECKING:
    from truedraft_cluster.api.front_door import FrontDoor

# A signal that the kernel hands to another thread is acted on only once the main thread wakes.
_SIGNAL_POLL_SECONDS = 0.25
_SWITCH_INTERVAL_SECONDS = 0.001
_DEFAULT_SERVICE = ServiceOptions()


@dataclass(frozen=True)
class Server:
    grpc_address: str
    http_address: str
    _ended: concurrent.futures.Future[None]
    _drain: Callable[[], concurrent.futures.Future[None]]

    def wait(self) -> None:
        """Blocks while the server serves. Raises `ReplicaLostError` if it cannot recover."""
        _wait_for(self._ended, math.inf)
        self._ended.result()

    def drain(self, seconds: float) -> bool:
        """Stops taking requests, and returns whether the open ones ended in time."""
        return _wait_for(self._drain(), seconds)


def _wait_for(future: concurrent.futures.Future[None], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not concurrent.futures.wait([future], _SIGNAL_POLL_SECONDS).done:
        if time.monotonic() >= deadline:
            return False
    return True


@contextmanager
def start_server(
    engine: EngineOptions,
    listen: ListenOptions,
    progress: Progress = no_progress,
    service: ServiceOptions = _DEFAULT_SERVICE,
) -> Iterator[Server]:
    """Serves within the block. Enter it on the main thread. Raises `SetupError`.

    The front door opens before the first long wait, so that health checks get an answer during
    it. As a rule that is the ranks' load, which then overlaps the front door's own slow imports.
    On leaving, open requests end as unavailable before the engine stops.
    """
    endpoints = resolve_endpoints(listen)
    check_security(listen, endpoints[0].ip)
    for endpoint, protocol in zip(endpoints, ("gRPC", "HTTP"), strict=True):
        endpoint.listen(protocol).close()  # A port in use is found at once.
    ROOT.start()
    with ExitStack() as stack:

        @cache
        def front_door() -> "FrontDoor":
            with importing():
                from truedraft_cluster.api.front_door import FrontDoor
            return FrontDoor(stack, *endpoints, listen, service)

        def check(target: Checkpoint) -> None:
            front_door().check(target)

        def before_waiting(target: Checkpoint | None) -> None:
            door = front_door()
            if target:
                door.load_tokenizer(target)

        if listen.tls or service.chat_template:
            front_door()  # Only it can tell whether their files are usable.
        with (
            start_engine(engine, progress, check, before_waiting) as running,
            front_door().serving(running) as ended,
            _short_gil_pauses(),
        ):
            door = front_door()
            yield Server(door.grpc_address, door.http_address, ended, door.drain)


@contextmanager
def _short_gil_pauses() -> Iterator[None]:
    """Keeps the threads that read large requests from holding up the event loop.

    The loop waits for the GIL after each system call, so the switch interval is shortened. Existing
    objects are frozen, or a full collection would walk all that torch and transformers imported.
    """
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval)
