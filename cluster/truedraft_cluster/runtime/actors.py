"""Starts Ray actors.

Where ranks on several hosts leave their addresses for each other.

Ray's errors, as one line. An exception in an actor is a bug, so its traceback is kept too.
"""

import functools
import logging
import re
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayActorError, RayTaskError

from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_workers.utils.startup import SetupError
from truedraft_workers.worker.actor import PeerLostError

NODE_LABEL = "ray.io/node-id"

_exporting = threading.Lock()


def spawn(actor_class: type, *arguments: object, **options: Any) -> Any:
    """Returns at once. An actor has the concurrency groups in its class's `THREADS`."""
    with _exporting:
        return _remote_class(actor_class).options(**options).remote(*arguments)


@functools.cache
def _remote_class(actor_class: type) -> Any:
    """Once, because the head keeps every class that it is sent."""
    remote: Any = ray.remote
    return remote(concurrency_groups=getattr(actor_class, "THREADS", {}))(actor_class)


_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class RayBoard:
    """A `Board` on the replica's coordinator, so that its notes end with the group."""

    coordinator: Any

    def post(self, key: str, value: bytes) -> None:
        ray.get(self.coordinator.post.remote(key, value))

    def read(self, key: str) -> bytes:
        while True:
            note: bytes | None = ray.get(self.coordinator.read.remote(key))
            if note is not None:
                return note
            time.sleep(_POLL_SECONDS)


_COLOUR = re.compile(r"\x1b\[\d+m")

logger = logging.getLogger(__name__)


def loss_of(actor_name: str, error: BaseException) -> ReplicaLostError:
    """A traceback travels as a note, which reaches the server's log and never a client."""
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


def answer_of(actor_name: str, call: Future[Any], prefix: str = "") -> Any:
    """Of a call that is done. Raises `SetupError` if it failed, with `prefix` before a refusal."""
    if not (error := call.exception()):
        return call.result()
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, SetupError):
        raise type(cause)(f"{prefix}{cause}") from error
    loss = loss_of(actor_name, error)
    log_traceback(loss)
    raise SetupError(str(loss)) from error


def log_traceback(loss: ReplicaLostError) -> None:
    """A record for each line, because the server's log keeps every record to one."""
    for note in getattr(loss, "__notes__", ()):
        for line in note.splitlines():
            # Ray hides its own frames, but not the marks under them.
            if line.strip(" ^~"):
                logger.error("| %s", line)


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
