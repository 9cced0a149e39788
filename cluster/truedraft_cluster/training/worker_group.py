"""The workers, as one."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from truedraft_cluster.runtime.environment import ray_environment, read_token
from truedraft_cluster.runtime.waiting import deferred_signals
from truedraft_cluster.training.options import TrainingOptions
from truedraft_workers.training.job import Job, Seat
from truedraft_workers.training.worker import Worker

P = ParamSpec("P")
T = TypeVar("T")


class Team(Protocol):
    size: int

    def __call__(
        self, method: Callable[Concatenate[Worker, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Calls a method of every worker at once. Raises `SetupError`."""


class _Alone:
    size = 1

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __call__(self, method: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        return [method(self._worker, *args, **kwargs)]


@contextmanager
def start_team(options: TrainingOptions, job: Job, folder: Path) -> Iterator[Team]:
    """A single worker runs in this process. Enter it on the main thread."""
    if options.workers == 1 and not options.ray_address:
        with closing(Worker(job, Seat(), folder)) as worker:
            yield _Alone(worker)
        return
    with ray_environment(read_token() if options.ray_address else None):
        # Ray reads its environment on import, and an interrupted import can fail in any way.
        with deferred_signals():
            from truedraft_cluster.training.ray_workers import ray_team
        with ray_team(options, job, folder) as team:
            yield team
