"""Ray's errors, as one line. An exception in an actor is a bug, so its traceback is kept too."""

import logging
import re

from ray.exceptions import RayActorError, RayTaskError

from truedraft_cluster.messages import ReplicaLostError

_COLOUR = re.compile(r"\x1b\[\d+m")

logger = logging.getLogger(__name__)


def loss_of(actor_name: str, error: BaseException) -> ReplicaLostError:
    """A traceback travels as a note, which reaches the server's log and never a client."""
    if isinstance(error, RayTaskError):
        loss = ReplicaLostError(f"{actor_name} failed: {_first_line(error.cause)}")
        loss.add_note(_COLOUR.sub("", str(error)))
        return loss
    if isinstance(error, RayActorError):
        return ReplicaLostError(
            f"{actor_name} died: its process was killed, crashed or ran out of memory"
        )
    return ReplicaLostError(f"{actor_name} cannot be reached: {_first_line(error)}")


def log_traceback(loss: ReplicaLostError) -> None:
    """A record for each line, because the server's log keeps every record to one."""
    for note in getattr(loss, "__notes__", ()):
        for line in note.splitlines():
            # Ray hides its own frames, but not the marks under them.
            if line.strip(" ^~"):
                logger.error("| %s", line)


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
