"""Joins a rank to its tensor-parallel group, with the communicator that the transport calls for."""

import os
from itertools import groupby

from truedraft_workers.distributed.communicator import (
    Communicator,
    GroupBrokenError,
    SharedMemory,
    SingleRank,
)
from truedraft_workers.distributed.gloo import Gloo, MultiHost
from truedraft_workers.distributed.rendezvous import (
    connect_by_file,
    connect_by_store,
    report_failure,
    store_get,
    store_set,
)
from truedraft_workers.protocol.rank_config import Group, Topology
from truedraft_workers.utils.startup import SetupError


def join(group: Group, index: int) -> Communicator:
    """Returns once every rank of the group has joined."""
    if group.size == 1:
        return SingleRank()
    topology = group.topology
    if topology is None:
        if group.transport == "shm":
            return SharedMemory(group.rendezvous_path, index, group.size)
        return Gloo(connect_by_file(group.rendezvous_path, index, group.size))
    hosts = _ranks_by_host(topology, group.size)
    if group.transport == "gloo":
        address = topology.addresses[topology.rank_hosts[index]]
        return Gloo(connect_by_store(topology.store, address, index, range(group.size)))
    return _join_hosts(group.rendezvous_path, topology, hosts, index)


def _ranks_by_host(topology: Topology, size: int) -> list[range]:
    rank_hosts = topology.rank_hosts
    order = [host for host, _ in groupby(rank_hosts)]
    if len(rank_hosts) != size or order != list(range(len(topology.addresses))):
        raise SetupError(
            f"{rank_hosts} does not put {size} ranks on {len(topology.addresses)} hosts in order"
        )
    firsts = [rank_hosts.index(host) for host in order]
    return [range(first, first + rank_hosts.count(host)) for host, first in enumerate(firsts)]


def _join_hosts(path: str, topology: Topology, hosts: list[range], index: int) -> Communicator:
    store, host = topology.store, topology.rank_hosts[index]
    ranks = hosts[host]
    is_leader = index == ranks[0]
    within: Communicator = SingleRank()
    try:
        store_set(store, f"pid/{index}", str(os.getpid()).encode())
        neighbours = [int(store_get(store, f"pid/{rank}")) for rank in ranks if rank != index]
        if neighbours:
            within = SharedMemory(f"{path}-{host}", ranks.index(index), len(ranks))
    except (SetupError, GroupBrokenError) as error:
        if is_leader:
            report_failure(store, index, error)
        raise
    if len(hosts) == 1:
        return within
    try:
        between = _connect_leaders(topology, hosts, host) if is_leader else None
        if failure := store_get(store, f"connected/{host}"):
            raise GroupBrokenError(f"rank {ranks[0]} could not join: {failure.decode()}")
    except BaseException:
        within.close()
        raise
    return MultiHost(index, hosts, within, between, neighbours)


def _connect_leaders(topology: Topology, hosts: list[range], host: int) -> Gloo:
    """Connects to the other hosts, and tells this host's other ranks how that went."""
    leaders = [ranks[0] for ranks in hosts]
    try:
        between = Gloo(
            connect_by_store(topology.store, topology.addresses[host], leaders[host], leaders)
        )
    except (SetupError, GroupBrokenError) as error:
        store_set(topology.store, f"connected/{host}", str(error).encode())
        raise
    store_set(topology.store, f"connected/{host}", b"")
    return between
