"""A planned replica without a server: real pools, a real coordinator, and ranks on threads."""

from contextlib import contextmanager

import torch

from tests.support.coordinator import make_coordinator
from tests.support.inprocess import ranks_of
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.engine import plan_engine

SIZES = {"context_length": 1024, "max_running_requests": 4}


@contextmanager
def replica(folder, *, isa=None, oracle=None, **options):
    """Yields the coordinator. Pools start as NaN, so reading what was never written shows."""
    replica_spec = plan_engine(EngineOptions(str(folder), **SIZES | options))
    with ranks_of(replica_spec, isa=isa) as ranks:
        assert ranks.info.warnings == ()
        for pool in (pool for rank in ranks.ranks for pool in rank.target.cache.pools):
            pool.view(torch.uint8).fill_(255)
        if oracle:
            ranks.use_drafter(lambda: oracle)
        coordinator = make_coordinator(
            ranks,
            replica_spec.limits,
            has_drafter=replica_spec.draft is not None,
            looks_up=replica_spec.options.adapts,
            lockstep=replica_spec.lockstep,
            prefix_cache=replica_spec.options.prefix_cache,
            disk_cache=replica_spec.options.cache_dir is not None,
        )
        if ranks.info.costs:
            coordinator.adapt(ranks.info.costs)
        yield coordinator
        coordinator.flush()


def answers(outputs):
    return [output.answer for output in outputs]
