"""Starts a whole server: the gRPC and HTTP listeners, with an engine behind them."""

import concurrent.futures
import gc
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from truedraft_cluster.api.auth import check_security
from truedraft_cluster.api.grpc.server import serve_grpc
from truedraft_cluster.api.http.server import serve_http
from truedraft_cluster.api.listeners import LoopThread, resolve_endpoints
from truedraft_cluster.config import EngineOptions, ListenOptions, ServiceOptions
from truedraft_cluster.engine import Engine, start_engine
from truedraft_cluster.frontend.chat_check import check_chat
from truedraft_cluster.frontend.chat_template import load_chat_tokenizer, read_chat_template
from truedraft_cluster.frontend.service import Service
from truedraft_cluster.frontend.state import ServerState
from truedraft_workers.utils.startup import Progress, no_progress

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

    The listeners start first, so that a port in use is found at once and health checks get an
    answer during the load. On leaving, open requests end as unavailable before the engine stops.
    """
    grpc_endpoint, http_endpoint = resolve_endpoints(listen)
    check_security(listen, grpc_endpoint.ip)
    chat_template = read_chat_template(service.chat_template) if service.chat_template else None
    check = partial(check_chat, template=chat_template, needs_chat=service.needs_chat)
    state = ServerState()
    with (
        LoopThread() as loop,
        loop.within(serve_grpc(state, grpc_endpoint, listen)) as grpc_bound,
        loop.within(serve_http(state, http_endpoint, listen)) as http_bound,
        start_engine(engine, progress, check) as running,
        loop.within(state.serving(_service(running, service, chat_template))) as ended,
        _short_gil_pauses(),
    ):
        yield Server(str(grpc_bound), str(http_bound), ended, lambda: loop.start(state.drain()))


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


def _service(engine: Engine, options: ServiceOptions, chat_template: str | None) -> Service:
    return Service(engine, load_chat_tokenizer(engine.target, chat_template), options)
