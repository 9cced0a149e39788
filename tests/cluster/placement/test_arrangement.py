"""Replicas over several hosts, and on the hosts that replace lost ones."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.machines import TARGET, hosts_of, machine_of, plan_on
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.arrangement import choose_transport
from truedraft_cluster.placement.planner import plan_replicas
from truedraft_workers.protocol.rank_config import Group, RankInfo, Topology
from truedraft_workers.utils.startup import SetupError

ONE, TWO, FOUR = machine_of(8), machine_of(8, 8), machine_of(8, 8, 8, 8)
RANK = RankInfo("avx2", "exact", True, "fma", 1, "fp-1", 1000, ())


def hosts_of_ranks(specs):
    return " ".join("".join(each.hosts[host].id[-1] for host in each.rank_hosts) for each in specs)


@pytest.mark.parametrize(
    ("machines", "options", "expected"),
    [
        ([ONE, ONE], {"tp": None}, "01"),
        ([TWO, TWO], {"tp": None}, "0011"),
        ([TWO, FOUR], {"tp": None}, "001111"),
        ([TWO, TWO], {"tp": None, "replicas": 2}, "00 11"),
        ([TWO, TWO], {"tp": None, "replicas": 4}, "0 0 1 1"),
        ([TWO, FOUR], {"tp": None, "replicas": 3}, "00 11 11"),
        ([TWO] * 4, {"tp": None, "replicas": 2}, "0011 2233"),
        ([TWO, TWO], {"tp": 2}, "01"),
        ([ONE, ONE], {"tp": 3}, "001"),
        ([ONE, ONE], {"tp": 2, "replicas": 2}, "00 11"),
        ([ONE, ONE], {"tp": None, "cpu_bind": "0-3|4-7"}, "0011"),
        ([ONE, ONE], {"tp": 2, "replicas": 2, "cpu_bind": "0-3|4-7"}, "00 11"),
    ],
)
def test_hosts_are_divided_among_replicas_and_ranks(machines, options, expected, caplog):
    assert hosts_of_ranks(plan_on(*machines, **options)) == expected
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("options", "expected"), [({"tp": 2}, "01"), ({"tp": None, "replicas": 2}, "0 1")]
)
def test_a_host_without_a_rank_is_named(options, expected, caplog):
    assert hosts_of_ranks(plan_on(ONE, ONE, ONE, **options)) == expected
    assert "no rank runs on host 192.0.2.2" in caplog.text


def test_a_cpu_bind_must_fit_every_host():
    with pytest.raises(SetupError, match="2 lists of CPUs for each of 2 hosts, and --tp 2"):
        plan_on(ONE, ONE, tp=2, cpu_bind="0|1")
    with pytest.raises(SetupError, match=r"CPUs 7, and host 192\.0\.2\.1 allows only 0-3"):
        plan_on(ONE, machine_of(2), tp=2, cpu_bind="7")


def elsewhere(host, machine=None):
    target = replace(TARGET, folder=Path("/elsewhere"))
    return replace(host, id="new", machine=machine or host.machine, target=target)


def test_a_rank_reads_the_checkpoints_of_its_own_host():
    first, second = hosts_of(ONE, ONE)
    options = EngineOptions("big", draft="self", tp=2)
    (spec,) = plan_replicas(options, [first, elsewhere(second)], None)
    ranks = [spec.rank_spec(index, Group(2)) for index in range(2)]
    folders = [(rank.target.folder.name, rank.draft.folder.name) for rank in ranks]
    assert folders == [("big", "big"), ("elsewhere", "elsewhere")]


def test_replicas_that_shared_a_host_share_its_replacement():
    old = plan_on(TWO, replicas=2)
    new = [each.moved([elsewhere(each.hosts[0], machine_of(3, 3, node_gib=60))]) for each in old]
    places = [(cores.ids, cores.memory_nodes) for each in new for cores in each.rank_cores]
    assert places == [((0, 1, 2), (0,)), ((3, 4, 5), (1,))]
    assert new[1].limits == old[1].limits
    assert new[1].rank_spec(0, Group()).target.folder.name == "elsewhere"


def test_only_the_ranks_of_a_replaced_host_move():
    (old,) = plan_on(TWO, TWO, tp=None)
    new = old.moved([old.hosts[0], elsewhere(old.hosts[1], machine_of(4))])
    assert new.rank_cores[:2] == old.rank_cores[:2]
    assert [cores.ids for cores in new.rank_cores[2:]] == [(0, 1), (2, 3)]
    assert new.rank_hosts == (0, 0, 1, 1)


@pytest.mark.parametrize("node_gib", [4, 16], ids=["for one", "for both"])
def test_a_replacement_with_too_little_memory_is_refused(node_gib):
    old, _ = plan_on(TWO, replicas=2)
    with pytest.raises(SetupError, match=r"the ranks for host .* GB too little"):
        old.moved([elsewhere(old.hosts[0], machine_of(8, node_gib=node_gib))])


@pytest.mark.parametrize(
    ("wanted", "rank_hosts", "reported"),
    [
        ("auto", (0,), "none"),
        ("auto", (0, 0), "shm"),
        ("auto", (0, 1), "gloo"),
        ("auto", (0, 0, 1), "shm+gloo"),
        ("shm", (0, 0, 1, 1), "shm+gloo"),
        ("gloo", (0, 0), "gloo"),
        ("gloo", (0, 0, 1), "gloo"),
    ],
)
def test_ranks_on_different_nodes_use_the_network(wanted, rank_hosts, reported):
    size, hosts = len(rank_hosts), len(set(rank_hosts))
    topology = Topology(rank_hosts, ("192.0.2.1",) * hosts, None) if hosts > 1 else None
    group = Group(size, choose_transport(wanted, map(str, rank_hosts)), "", topology)
    (spec,) = plan_on(*[ONE] * hosts, tp=size)
    info = spec.replica_info(group, [RANK] * size)
    assert info.transport == reported
    assert info.rank_hosts == tuple(f"192.0.2.{host}" for host in rank_hosts)


def test_shared_memory_is_refused_where_no_ranks_share_a_host():
    assert choose_transport("auto", ["a", "b"]) == "gloo"
    with pytest.raises(SetupError, match="--transport shm needs ranks that share a host"):
        choose_transport("shm", ["a", "b"])
