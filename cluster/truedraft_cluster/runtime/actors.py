"""What all our Ray actors need: starting one, a rendezvous store, and readable errors."""

import functools
import logging
import re
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, ClassVar

import ray
from ray.exceptions import ActorUnavailableError, RayActorError, RayTaskError

from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_workers.utils.startup import SetupError
from truedraft_workers.worker.actor import PeerLostError

logger = logging.getLogger(__name__)

_spawn_lock = threading.Lock()

NODE_LABEL = "ray.io/node-id"

_POLL_SECONDS = 0.02
_COLOUR = re.compile(r"\x1b\[\d+m")


def spawn(actor_class: type, *arguments: object, **options: Any) -> Any:
    """Starts an actor without waiting, with the concurrency groups in its class's `THREADS`."""
    with _spawn_lock:
        return _remote_class(actor_class).options(**options).remote(*arguments)


@functools.cache
def _remote_class(actor_class: type) -> Any:
    """This is cached because the Ray head keeps every class that it is sent."""
    remote: Any = ray.remote
    return remote(concurrency_groups=getattr(actor_class, "THREADS", {}))(actor_class)


def loss_of(actor_name: str, error: BaseException) -> ReplicaLostError:
    """Turns Ray's error into one line. A traceback goes in a note, which only the log shows."""
    if isinstance(error, RayTaskError) and isinstance(error.cause, PeerLostError):
        return ReplicaLostError(f"{actor_name} lost its group: {error.cause}".splitlines()[0])
    if isinstance(error, RayTaskError):
        loss = ReplicaLostError(f"{actor_name} failed: {_first_line(error.cause)}")
        loss.add_note(_COLOUR.sub("", str(error)))
        return loss
    if isinstance(error, ActorUnavailableError):
        return ReplicaLostError(f"{actor_name} died or was cut off: its connection broke")
    if isinstance(error, RayActorError) and error.actor_init_failed:
        cause = _COLOUR.sub("", str(error)).strip().splitlines()[-1]
        return ReplicaLostError(f"{actor_name} could not start: {cause}")
    if isinstance(error, RayActorError):
        return ReplicaLostError(
            f"{actor_name} died: its process was killed, crashed or ran out of memory"
        )
    return ReplicaLostError(f"{actor_name} cannot be reached: {_first_line(error)}")


def result_of(actor_name: str, call: Future[Any], prefix: str = "") -> Any:
    """The result of a finished call. Raises `SetupError`, with `prefix` if the actor raised one."""
    if not (error := call.exception()):
        return call.result()
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, SetupError):
        raise type(cause)(f"{prefix}{cause}") from error
    loss = loss_of(actor_name, error)
    log_traceback(loss)
    raise SetupError(str(loss)) from error


def log_traceback(loss: ReplicaLostError) -> None:
    """Logs a record for each line, because the server's log keeps every record to one line."""
    for note in getattr(loss, "__notes__", ()):
        for line in note.splitlines():
            # Ray hides its own frames, but not the carets under them.
            if line.strip(" ^~"):
                logger.error("| %s", line)


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


class StoreActor:
    """A key-value store, in which workers on several hosts exchange their addresses."""

    THREADS: ClassVar[dict[str, int]] = {"store": 1}

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    @ray.method(concurrency_group="store")
    def put(self, key: str, value: bytes) -> None:
        self._values[key] = value

    @ray.method(concurrency_group="store")
    def get(self, key: str) -> bytes | None:
        return self._values.get(key)


@dataclass(frozen=True)
class RayStore:
    """The rendezvous store that a worker is given, backed by a `StoreActor`."""

    actor: Any

    def post(self, key: str, value: bytes) -> None:
        ray.get(self.actor.put.remote(key, value))

    def read(self, key: str) -> bytes:
        while (value := ray.get(self.actor.get.remote(key))) is None:
            time.sleep(_POLL_SECONDS)
        return bytes(value)
