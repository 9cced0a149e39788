"""Memory policies and affinities, as the kernel reports them."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from truedraft_cluster.placement.machine import inspect_machine
from truedraft_workers.protocol.rank_config import Cores, Limits, RankSpec
from truedraft_workers.utils import host
from truedraft_workers.worker.rank import Rank

LIMITS = Limits(context_length=64, sequences=1, width=0, prefill_tokens=16, pages=8)
ALLOWED = tuple(sorted(os.sched_getaffinity(0)))


def on_a_new_thread(function):
    """A policy ends with its thread, and so stays out of other tests."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def threads():
    return set(map(int, os.listdir("/proc/self/task")))


def policy(thread, tensor):
    """What decides where a page of the tensor goes, if this thread is the first to touch it."""
    lines = Path(f"/proc/self/task/{thread}/numa_maps").read_text().splitlines()
    mappings = [(int(line.split()[0], 16), line.split()[1]) for line in lines]
    return max(each for each in mappings if each[0] <= tensor.data_ptr())[1]


def test_the_policy_reaches_every_thread_that_loads_or_computes(tiny):
    nodes = [node.id for node in inspect_machine().numa_nodes if node.available_bytes]
    if not nodes or on_a_new_thread(lambda: host.bind_memory(nodes[:1])):
        pytest.skip("this kernel or container allows no memory policy")
    spec = RankSpec(tiny(), None, LIMITS, Cores(ALLOWED[:1] * 3, shared=True), quantize="int8")

    def load():
        before = threads()
        assert host.bind_memory(nodes[:1]) is None
        rank = Rank(spec)
        tensors = rank.target.model.lm_head.weight.panels, rank.target.cache.pools[0]
        own = threading.get_native_id(), *threads() - before
        found = [policy(thread, tensor) for thread in own for tensor in tensors]
        unbound = policy(os.getpid(), tensors[1])
        rank.close()
        return found, unbound

    found, unbound = on_a_new_thread(load)
    assert len(found) >= 6 and set(found) == {f"bind:{nodes[0]}"}
    assert unbound == "default"


def test_a_denial_is_a_warning(monkeypatch):
    monkeypatch.setattr(host, "_set_policy", lambda nodes: errno.EPERM)
    warning = host.bind_memory((0, 2))
    assert "nodes 0,2 (set_mempolicy: Operation not permitted)" in warning
    assert "SYS_NICE" in warning
    assert host.bind_memory(()) is None


def test_a_node_that_does_not_exist_is_a_warning():
    assert "not bound to NUMA nodes 1000" in on_a_new_thread(lambda: host.bind_memory((1000,)))


@pytest.mark.parametrize("roam", [(), ALLOWED], ids=["pinned", "roaming"])
def test_compute_threads_are_pinned_unless_they_roam(tiny, roam):
    spec = RankSpec(tiny(), None, LIMITS, Cores(ALLOWED[:1] * 2, shared=True, roam=roam))
    before = threads()
    rank = Rank(spec)
    affinities = [os.sched_getaffinity(thread) for thread in threads() - before]
    rank.close()
    assert min(affinities, key=len) == set(roam or ALLOWED[:1])
