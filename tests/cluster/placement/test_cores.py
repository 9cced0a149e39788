"""Cores and memory nodes on one host, as planned and as the kernel reports them."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.support.machines import (
    machine_of,
    node_meminfo,
    plan_on,
    read_files,
    system_files,
)
from tests.support.tiny import save_tiny
from truedraft_cluster import engine as engine_module
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.machine import NumaNode, format_ranges, inspect_machine
from truedraft_workers.utils.host import bind_memory
from truedraft_workers.utils.startup import SetupError

ABSENT_NODE = 1000


def places(specs):
    """As in `0-31@0|32-63@1`: each rank's CPUs and memory nodes, with a space between replicas."""
    return " ".join(
        "|".join(
            f"{format_ranges(cores.affinity)}@{format_ranges(cores.memory_nodes)}"
            for cores in spec.rank_cores
        )
        for spec in specs
    )


@pytest.fixture(scope="module")
def four_nodes(tmp_path_factory):
    return read_files(tmp_path_factory.mktemp("root"), system_files(), range(256))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"tp": None}, "0-31@0|32-63@1|64-95@2|96-127@3"),
        ({"tp": None, "replicas": 2}, "0-31@0|32-63@1 64-95@2|96-127@3"),
        ({"tp": None, "replicas": 4}, "0-31@0 32-63@1 64-95@2 96-127@3"),
        ({"tp": 1}, "0-127@"),
        ({"tp": 2}, "0-63@0-1|64-127@2-3"),
        (
            {"tp": 2, "replicas": 4},
            "0-15@0|16-31@0 32-47@1|48-63@1 64-79@2|80-95@2 96-111@3|112-127@3",
        ),
        ({"tp": 2, "threads": 8}, "0-7@0|32-39@1"),
        ({"tp": 3, "threads": 40}, "0-39@0-1|42-81@1-2|85-124@2-3"),
        (
            {"tp": None, "threads": 64},
            "0-31,128-159@0|32-63,160-191@1|64-95,192-223@2|96-127,224-255@3",
        ),
        ({"tp": None, "cpu_bind": "0-31|32-63"}, "0-31@0|32-63@1"),
        (
            {"tp": None, "replicas": 2, "cpu_bind": "96|97, 225|0-1|30-33"},
            "96@3|97,225@3 0-1@0|30-33@0-1",
        ),
        ({"tp": 2, "threads": 2, "cpu_bind": "0,1|2-3"}, "0-1@0|2-3@0"),
    ],
)
def test_four_nodes_of_32_cores_with_hyperthreads(four_nodes, options, expected, caplog):
    specs = plan_on(four_nodes, **options)
    assert places(specs) == expected
    assert all(each.options.tp == len(each.rank_cores) for each in specs)
    assert not any(cores.shared or cores.roam for each in specs for cores in each.rank_cores)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"tp": 3}, "0-31@0|32-63@1|64-95@2"),
        ({"tp": None, "replicas": 3}, "0-31@0 32-63@1 64-95@2"),
    ],
)
def test_a_node_stays_idle_with_a_warning_rather_than_be_straddled(
    four_nodes, options, expected, caplog
):
    assert places(plan_on(four_nodes, **options)) == expected
    assert "32 of the 128 cores of host 192.0.2.0 stay idle" in caplog.text


def test_ranks_get_disjoint_cores_within_a_cpuset(tmp_path):
    files = system_files(node_ids=(0, 1), cores=8)
    machine = read_files(tmp_path, files, [*range(4, 8), *range(12, 16)])
    assert places(plan_on(machine, tp=None)) == "4-7@0|12-15@1"
    assert places(plan_on(machine, tp=4)) == "4-5@0|6-7@0|12-13@1|14-15@1"


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [((1, 16), "0-16@"), ((16, 1, 16), "0-15@0|17-32@2"), ((16, 10), "0-9@0|16-25@1")],
)
def test_a_sliver_of_a_node_gets_no_rank_of_its_own(nodes, expected):
    assert places(plan_on(machine_of(*nodes), tp=None)) == expected


@pytest.mark.parametrize(
    "change",
    [
        {"sys/devices/system/node/node8/meminfo": node_meminfo(8, 0)},
        {"sys/devices/system/node/node8/meminfo": node_meminfo(8, 2**20)},
        {"proc/self/status": "Mems_allowed_list:\t2\n"},
    ],
    ids=["memoryless", "too small", "not allowed"],
)
def test_memory_is_bound_only_to_a_node_that_can_give_it(tmp_path, change, caplog):
    machine = read_files(tmp_path, system_files(node_ids=(2, 8), cores=2) | change, range(8))
    assert places(plan_on(machine, tp=None)) == "0-1@2|2-3@"
    assert "NUMA nodes 8 of host 192.0.2.0 offer too little memory" in caplog.text


def test_a_node_must_hold_all_the_ranks_on_it():
    machine = replace(machine_of(2, 2, node_gib=8), memory_available_bytes=64 * 2**30)
    assert places(plan_on(machine, replicas=2, kv_cache_tokens=8192)) == "0-1@0 2-3@1"
    assert places(plan_on(machine, replicas=4, kv_cache_tokens=8192)) == "0@ 1@ 2@ 3@"


@pytest.mark.parametrize(("tp", "threads"), [(9, None), (3, 3), (1, 16)])
def test_too_many_threads_share_the_cores_with_a_warning(tp, threads, caplog):
    planned = plan_on(machine_of(2, 2), tp=tp, threads=threads)[0].rank_cores
    assert [(len(cores.ids), cores.shared) for cores in planned] == [(threads or 1, True)] * tp
    assert {core for cores in planned for core in cores.ids} == set(range(8))
    assert "share 8 allowed cores" in caplog.text


@pytest.mark.parametrize("tp", [2, None])
def test_a_quota_of_two_and_a_half_cores_gives_two_threads_that_never_spin(tmp_path, tp, caplog):
    files = system_files(cores=16)
    files |= {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "250000 100000\n"}
    specs = plan_on(read_files(tmp_path, files, range(64)), tp=tp)
    assert [(cores.pins, cores.shared) for cores in specs[0].rank_cores] == [([-1], True)] * 2
    # Pods with the same quota would all choose the same cores, so none is chosen.
    assert places(specs) == "0-31@0-1|32-63@2-3"
    assert caplog.messages == []


def test_a_quota_that_covers_the_cpuset_leaves_threads_pinned():
    (cores,) = plan_on(machine_of(4, quota=8))[0].rank_cores
    assert (cores.pins, cores.shared) == ([0, 1, 2, 3], False)


@pytest.mark.parametrize("options", [{"tp": 4}, {"threads": 4}, {"cpu_bind": "8-11"}])
def test_more_threads_than_the_quota_get_a_warning_and_never_spin(options, caplog):
    planned = plan_on(machine_of(64, quota=2.5), **options)[0].rank_cores
    assert all(cores.shared for cores in planned)
    assert "4 compute threads share a CPU quota of 2.5 cores" in caplog.text


@pytest.mark.parametrize(
    ("cpu_bind", "options", "message"),
    [
        ("", {}, "has '' where a CPU or a range belongs"),
        ("0-3|", {}, "has '' where"),
        ("0-3;4-7", {}, "has '0-3;4-7' where"),
        ("0,-1", {}, "has '-1' where"),
        ("all", {}, "has 'all' where"),
        ("3-0", {}, "the range 3-0, which runs backwards"),
        ("0-999999999", {}, "names CPU 999999999, and no machine"),
        ("0-3,2-4", {}, "names CPUs 2-3 twice for one rank"),
        ("0-3|3-5", {}, "gives CPUs 3 to more than one rank"),
        ("0-3|6-9", {}, "names CPUs 8-9, and host 192.0.2.0 allows only 0-7"),
        ("0|1", {"tp": 1}, "has 2 lists of CPUs, and --tp 1 .* needs 1 .*; --tp auto counts them"),
        ("0|1", {"tp": 2, "replicas": 2}, "--tp 2 with --replicas 2 needs 4"),
        ("0|1|2", {"replicas": 2}, "has 3 lists of CPUs, and --replicas 2 needs a multiple of 2"),
        ("0", {"replicas": 2}, "has 1 list of CPUs"),
        ("0-1|2-4", {"threads": 2}, "each of CPUs 2-4, which is not --threads 2"),
    ],
)
def test_a_bad_cpu_bind_is_named(cpu_bind, options, message):
    with pytest.raises(SetupError, match=f"^--cpu-bind .*{message}"):
        plan_on(machine_of(4), cpu_bind=cpu_bind, **{"tp": None} | options)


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
