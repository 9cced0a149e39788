"""Calls all training workers at once, whether in this process or as Ray actors."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from truedraft_cluster.runtime.environment import ray_environment, read_token
from truedraft_cluster.runtime.waiting import deferred_signals
from truedraft_cluster.training.options import TrainingOptions
from truedraft_workers.training.job import Job, WorkerContext
from truedraft_workers.training.worker import Worker

P = ParamSpec("P")
T = TypeVar("T")


class WorkerGroup(Protocol):
    size: int

    def execute(
        self, method: Callable[Concatenate[Worker, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Calls a method of every worker at once. Raises `SetupError`."""


class _LocalWorkerGroup:
    size = 1

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def execute(self, method: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        return [method(self._worker, *args, **kwargs)]


@contextmanager
def start_worker_group(options: TrainingOptions, job: Job, folder: Path) -> Iterator[WorkerGroup]:
    """A single worker runs in this process. Enter it on the main thread."""
    if options.workers == 1 and not options.ray_address:
        with closing(Worker(job, WorkerContext(), folder)) as worker:
            yield _LocalWorkerGroup(worker)
        return
    with ray_environment(read_token() if options.ray_address else None):
        # Ray reads its environment on import, and an interrupted import can fail in any way.
        with deferred_signals():
            from truedraft_cluster.training.ray_workers import ray_worker_group
        with ray_worker_group(options, job, folder) as workers:
            yield workers
