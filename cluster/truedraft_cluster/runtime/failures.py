"""Ray's errors, as one line."""

from ray.exceptions import RayActorError, RayTaskError


def describe_failure(actor_name: str, error: BaseException) -> str:
    if isinstance(error, RayTaskError):
        return f"{actor_name} failed: {_first_line(error.cause)}"
    if isinstance(error, RayActorError):
        return f"{actor_name} died: its process was killed, crashed or ran out of memory"
    return f"{actor_name} cannot be reached: {_first_line(error)}"


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
