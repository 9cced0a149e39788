"""Starts the replicas, on this machine or on a cluster, from a user's options.

Importing this module does not import Ray, whose environment has to be set first.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from truedraft_cluster.config import ClusterOptions, EngineOptions
from truedraft_cluster.placement.checkpoints import hash_checkpoints
from truedraft_cluster.placement.checks import check_options
from truedraft_cluster.placement.machine import Host, inspect_machine
from truedraft_cluster.placement.planner import ReplicaSpec, plan_replicas
from truedraft_cluster.placement.preflight import (
    TargetCheck,
    check_for_cluster,
    check_servable,
    open_if_servable,
)
from truedraft_cluster.protocol.engine import Rebuild, Replica
from truedraft_cluster.runtime import environment
from truedraft_cluster.runtime.waiting import deferred_signals
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.loader.fingerprint import check_tokenizer
from truedraft_workers.ops import kernel_sets
from truedraft_workers.utils.startup import Progress, SetupError, importing, no_progress
from truedraft_workers.worker.cache_folder import CacheFolder

BeforeWaiting = Callable[[Checkpoint | None], object]
"""Called on the main thread before what may take long, with the target if its ranks are loading."""


@dataclass(frozen=True)
class Engine:
    replicas: tuple[Replica, ...]
    """The replicas as they first started. `rebuild` replaces one that is lost."""
    rebuild: Rebuild
    target: Checkpoint
    draft: Checkpoint | None
    options: EngineOptions


@contextmanager
def start_engine(
    options: EngineOptions,
    progress: Progress = no_progress,
    check: TargetCheck | None = None,
    before_waiting: BeforeWaiting = lambda target: None,
) -> Iterator[Engine]:
    """Enter it on the main thread. Raises `SetupError`, and on any exit leaves nothing behind."""
    if options.cluster.in_process:
        before_waiting(None)
        with _in_process(options, progress, check) as engine:
            yield engine
        return
    isa = _check(options)
    head, address = options.cluster.ray_head, options.cluster.ray_address
    token = environment.read_token() if head or address else None
    if token:
        before_waiting(None)
        check_for_cluster(options, inspect_machine(), progress, check)
    else:
        if options.cache_dir:  # The ranks would find an unusable one only after the download.
            CacheFolder(options.cache_dir.expanduser(), math.inf).check()
        specs = _plan_here(options, isa, progress, check, before_waiting)
        hosts = list(specs[0].hosts)
    with environment.ray_environment(token), ExitStack() as stack:
        # Ray reads its environment on import, and an interrupted import can fail in any way.
        with deferred_signals(), importing():
            from truedraft_cluster.runtime.cluster import joined_cluster, own_cluster
            from truedraft_cluster.runtime.host_pool import HostPool, SingleHost
            from truedraft_cluster.runtime.launcher import Launcher
        cluster = stack.enter_context(
            joined_cluster(environment.parse_address("--ray-address", address))
            if address
            else own_cluster(environment.own_address("--ray-head", head) if head else None)
        )
        pool = HostPool(cluster, options) if token else SingleHost(cluster)
        if isinstance(pool, HostPool):
            hosts = pool.wait_for_hosts(progress)
            specs = pool.assign(_plan(options, hosts, isa))
        own = hosts[0]
        with closing(Launcher(cluster, pool, specs, own.target.folder)) as launcher:
            replicas = launcher.start(progress, partial(before_waiting, own.target))
            check_tokenizer(own.target)
            yield Engine(replicas, launcher.rebuild, own.target, own.draft, options)


@contextmanager
def _in_process(
    options: EngineOptions, progress: Progress, check: TargetCheck | None
) -> Iterator[Engine]:
    if options.cluster != ClusterOptions(in_process=True) or options.replicas > 1:
        raise SetupError(
            "--in-process runs one replica without Ray, so it cannot go with --ray-address, "
            "--ray-head, --hosts, --step-timeout or --heartbeat-timeout"
        )
    spec = plan_engine(options, progress, check)
    # Only in this mode does the server hold a rank, and need all that a rank imports.
    from truedraft_cluster.runtime.local import local_replica

    with local_replica(spec, progress) as replica:
        check_tokenizer(spec.target)
        yield Engine((replica,), replica.rebuild, spec.target, spec.draft, options)


def plan_engine(
    options: EngineOptions, progress: Progress = no_progress, check: TargetCheck | None = None
) -> ReplicaSpec:
    """Plans the first replica on this machine, and starts no process. Raises `SetupError`."""
    return _plan_here(options, _check(options), progress, check)[0]


def _check(options: EngineOptions) -> str | None:
    """Checks the options, and returns the kernel set that they ask for, if any."""
    check_options(options)
    environment.check_cluster(options.cluster)
    return kernel_sets.asked(options.numerics)


def _plan_here(
    options: EngineOptions,
    isa: str | None,
    progress: Progress,
    check: TargetCheck | None,
    before_waiting: BeforeWaiting = lambda target: None,
) -> tuple[ReplicaSpec, ...]:
    """Hashing comes last, so that a model that does not fit is refused at once."""

    def hashing(label: str, done: int, total: int) -> None:
        before_waiting(None)
        progress(label, done, total)

    checkpoints = open_if_servable(options, inspect_machine(), progress, check)
    machine = inspect_machine()
    specs = _plan(options, [Host("", "", machine, *checkpoints)], isa)
    host = Host("", "", machine, *hash_checkpoints(checkpoints, hashing))
    return tuple(replace(spec, hosts=(host,)) for spec in specs)


def _plan(options: EngineOptions, hosts: list[Host], isa: str | None) -> tuple[ReplicaSpec, ...]:
    check_servable(hosts[0].target, hosts[0].draft)
    return plan_replicas(options, hosts, isa)
