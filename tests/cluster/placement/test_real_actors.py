"""A plan's affinities and memory policies, as the kernel reports them for real rank actors."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.support.tiny import save_tiny
from truedraft_cluster import engine as engine_module
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.machine import NumaNode, inspect_machine
from truedraft_workers.utils.host import bind_memory

ABSENT_NODE = 1000


def ranks_by_affinity():
    ranks = (each for each in psutil.Process().children(True) if "RankActor" in each.name())
    return {tuple(rank.cpu_affinity()): rank for rank in ranks}


def has_bound_thread(process, node):
    paths = (f"/proc/{process.pid}/task/{thread.id}/numa_maps" for thread in process.threads())
    return any(f" bind:{node} " in Path(path).read_text() for path in paths)


@pytest.mark.full
def test_one_rank_binds_its_memory_and_the_other_is_refused_and_starts(
    tmp_path, monkeypatch, caplog
):
    real = inspect_machine()
    home = next((node for node in real.numa_nodes if node.available_bytes), None)
    with ThreadPoolExecutor(1) as thread:
        if not home or len(real.cores) < 2 or thread.submit(bind_memory, [home.id]).result():
            pytest.skip("it needs two CPUs, and a kernel that allows a memory policy")
    first, second = sorted(os.sched_getaffinity(0))[:2]
    nodes = (replace(home, cores=(first,)), NumaNode(ABSENT_NODE, (second,), home.available_bytes))
    machine = replace(real, cores=(first, second), physical_cores=(first, second), cpu_quota=None)
    monkeypatch.setattr(
        engine_module, "inspect_machine", lambda: replace(machine, numa_nodes=nodes)
    )

    options = EngineOptions(str(save_tiny(tmp_path)), tp=None, kv_cache_tokens=1024)
    with engine_module.start_engine(options) as engine:
        assert engine.replicas[0].info.rank_cores == ((first,), (second,))
        ranks = ranks_by_affinity()
        assert has_bound_thread(ranks[first,], home.id)
        assert not has_bound_thread(ranks[second,], home.id)
    assert f"memory is not bound to NUMA nodes {ABSENT_NODE}" in caplog.text
