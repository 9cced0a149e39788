"""Runs training workers as Ray actors, on a private cluster or on each host of a shared one."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from truedraft_cluster.config import ClusterOptions, EngineOptions
from truedraft_cluster.placement.checkpoints import check_same_checkpoints
from truedraft_cluster.runtime.actors import (
    NODE_LABEL,
    RayStore,
    StoreActor,
    log_traceback,
    loss_of,
    spawn,
)
from truedraft_cluster.runtime.cluster import Cluster, joined_cluster, own_cluster
from truedraft_cluster.runtime.environment import parse_address
from truedraft_cluster.runtime.host_pool import HostPool
from truedraft_cluster.runtime.waiting import CancelScope
from truedraft_cluster.training.options import TrainingOptions
from truedraft_cluster.training.plan import plan_job
from truedraft_workers.distributed.communicator import GroupBrokenError
from truedraft_workers.training.job import Job, WorkerContext
from truedraft_workers.training.worker import Worker
from truedraft_workers.utils.startup import SetupError, no_progress

T = TypeVar("T")

Placement = tuple[str, str, Job]
"""A worker's node, the node's address, and its job."""

_CAUSE_SECONDS = 10


class WorkerActor:
    """Errors are returned, because Ray would bury the message of a raised one."""

    def start(self, job: Job, context: WorkerContext, probe: Path) -> Exception | None:
        """The probe is a new file in the folder that all workers must share."""
        if not probe.exists():
            return SetupError(f"host {context.address} does not see --out; all hosts must share it")
        try:
            self._worker = Worker(job, context, probe.parent)
        except (SetupError, GroupBrokenError) as error:
            return error
        return None

    def call(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        try:
            return getattr(self._worker, name)(*args, **kwargs)
        except (SetupError, GroupBrokenError) as error:
            return error


class RayWorkerGroup:
    def __init__(self, scope: CancelScope) -> None:
        self.size = 0
        self._scope = scope
        self._actors: list[Any] = []
        self._store: RayStore | None = None

    def start(self, placements: list[Placement], folder: Path) -> None:
        self.size = len(placements)
        self._store = RayStore(spawn(StoreActor, num_cpus=0))
        starts = []
        with tempfile.NamedTemporaryFile(suffix=".partial", dir=folder) as probe:
            for index, (node, address, job) in enumerate(placements):
                actor = spawn(WorkerActor, num_cpus=0, label_selector={NODE_LABEL: node})
                self._actors.append(actor)
                context = WorkerContext(index, self.size, address, self._store)
                starts.append(actor.start.remote(job, context, Path(probe.name)).future())
            self._results(starts)

    def execute(self, method: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        name = method.__name__
        return self._results([a.call.remote(name, args, kwargs).future() for a in self._actors])

    def close(self) -> None:
        """Ray's objects must not outlive Ray."""
        self._actors.clear()
        self._store = None

    def _results(self, calls: list[Future[Any]]) -> list[Any]:
        """A broken all-reduce follows from another worker's failure, which is the one to report."""
        pending, broken = set(calls), None
        while pending:
            done = self._scope.wait(pending, _CAUSE_SECONDS)
            if broken and not done:
                break
            pending -= done
            for call in done:
                if error := call.exception():
                    loss = loss_of(f"worker {calls.index(call)}", error)
                    log_traceback(loss)
                    raise SetupError(f"{loss}; repeat the command to resume") from error
                if isinstance(result := call.result(), SetupError):
                    raise result
                if isinstance(result, GroupBrokenError):
                    broken = result
        if broken:
            raise SetupError(f"the workers lost touch: {broken}; repeat the command to resume")
        return [call.result() for call in calls]


@contextmanager
def ray_worker_group(options: TrainingOptions, job: Job, folder: Path) -> Iterator[RayWorkerGroup]:
    address = parse_address("--ray-address", options.ray_address) if options.ray_address else None
    with (
        joined_cluster(address) if address else own_cluster(None) as cluster,
        closing(RayWorkerGroup(cluster.scope)) as workers,
    ):
        own = (cluster.node.id, cluster.node.address, job)
        hosts = _wait_for_hosts(cluster, options, job) if address else [own]
        workers.start([host for host in hosts for _ in range(options.workers)], folder)
        yield workers


def _wait_for_hosts(cluster: Cluster, options: TrainingOptions, job: Job) -> list[Placement]:
    """Each host opens the checkpoints itself, and they must be the same on all."""
    wanted = ClusterOptions(ray_address=options.ray_address, hosts=options.hosts)
    engine = EngineOptions(
        options.model,
        options.revision,
        options.init,
        lora=options.lora,
        lora_revision=options.lora_revision,
        cluster=wanted,
    )
    hosts = HostPool(cluster, engine).wait_for_hosts(no_progress)
    check_same_checkpoints(hosts[0], replace(hosts[0], target=job.target, draft=job.init))
    return [(h.id, h.address, plan_job(options, h, job.drafter, job.on_gpu)) for h in hosts]
