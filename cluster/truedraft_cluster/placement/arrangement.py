"""The first step of planning: each rank's host, cores and GPU, and the transport between them.

None of it depends on whether the memory is enough, so `truedraft plan` can show it either way.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.checkpoints import with_drafter_chosen
from truedraft_cluster.placement.checks import check_draft_kind, check_drafter
from truedraft_cluster.placement.cores import assign_hosts, bind_cores, parse_cpu_bind, plan_cores
from truedraft_cluster.placement.machine import Host
from truedraft_cluster.placement.memory_model import MemoryModel, build_memory_model
from truedraft_workers.ops.gpu.discovery import INTERPRETER, GpuInfo, find_gpus, is_interpreted
from truedraft_workers.protocol.rank_config import Cores, Transport
from truedraft_workers.utils.startup import SetupError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arrangement:
    options: EngineOptions
    """The options with `--tp auto` and `--draft auto` resolved."""
    memory: MemoryModel
    host_ranks: tuple[tuple[Host, tuple[int, ...]], ...]
    """Each host in use, with the indices of the ranks on it, replica after replica."""
    cores: tuple[tuple[Cores, ...], ...]
    """The cores of each of those ranks, by host."""
    slots: tuple[dict[int, range], ...]
    """For each replica and each of its hosts, where its ranks are among that host's."""
    gpus: tuple[GpuInfo, ...] = ()
    """The GPU of each rank of each replica, if they run on GPUs. There is then one host."""


def arrange(options: EngineOptions, hosts: Sequence[Host]) -> Arrangement:
    target, draft = hosts[0].target, hosts[0].draft
    options = with_drafter_chosen(options, draft)
    check_drafter(options)
    check_draft_kind(options, draft)
    gpus = _choose_gpus(options, hosts[0]) if options.device == "cuda" else ()
    if gpus:
        options = replace(options, tp=len(gpus) // options.replicas, transport="nccl")
    layout = assign_hosts(options, hosts)
    tp = len(layout[0])
    if options.tp is None and tp == 1 and options.transport != "auto":
        logger.warning("--transport has no effect, since --tp auto gives one rank")
    # The hosts that stay unused are the last ones.
    ranks: list[list[int]] = [[] for _ in range(layout[-1][-1] + 1)]
    slots = tuple(_take_slots(rank_hosts, ranks) for rank_hosts in layout)
    host_ranks = tuple(zip(hosts, map(tuple, ranks), strict=False))
    return Arrangement(
        replace(options, tp=tp),
        build_memory_model(options, target, draft, tp),
        host_ranks,
        tuple(cores_on(options, host, len(own)) for host, own in host_ranks),
        slots,
        gpus,
    )


def cores_on(options: EngineOptions, host: Host, ranks: int) -> tuple[Cores, ...]:
    lists = parse_cpu_bind(options)
    return bind_cores(host, lists) if lists else plan_cores(host, ranks, options.threads)


def _take_slots(rank_hosts: list[int], ranks: list[list[int]]) -> dict[int, range]:
    """Appends a replica's ranks to each host's list, and returns their positions there."""
    slots = {}
    for host in dict.fromkeys(rank_hosts):
        first = len(ranks[host])
        ranks[host] += (rank for rank, at in enumerate(rank_hosts) if at == host)
        slots[host] = range(first, len(ranks[host]))
    return slots


def _choose_gpus(options: EngineOptions, host: Host) -> tuple[GpuInfo, ...]:
    """Picks a GPU for each rank of each replica. `--tp auto` takes all that divide evenly."""
    least = (options.tp or 1) * options.replicas
    if is_interpreted():
        sizes = host.machine.memory_total_bytes, host.machine.memory_available_bytes
        return tuple(GpuInfo(n, INTERPRETER, *(s // least for s in sizes)) for n in range(least))
    found = find_gpus()
    if least > len(found):
        raise SetupError(
            f"--tp {options.tp or 'auto'} with --replicas {options.replicas} needs {least} GPUs, "
            f"one for each rank, and torch finds {len(found)}"
        )
    chosen = found[: (options.tp or len(found) // options.replicas) * options.replicas]
    if len(names := sorted({gpu.name for gpu in chosen})) > 1:
        raise SetupError(
            f"the GPUs are of different models, whose bits differ: {', '.join(names)}; "
            "choose those of one with CUDA_VISIBLE_DEVICES"
        )
    return chosen


def choose_transport(wanted: Transport | Literal["auto"], node_ids: Iterable[str]) -> Transport:
    """Chooses from the ranks' Ray nodes. A group on several needs a `Topology` as well."""
    nodes = list(node_ids)
    all_apart = len(set(nodes)) == len(nodes) > 1
    if wanted == "auto":
        return "gloo" if all_apart else "shm"
    if wanted == "shm" and all_apart:
        raise SetupError(
            f"--transport shm needs ranks that share a host, and these are on {len(nodes)} hosts, "
            "one each"
        )
    return wanted


def describe_transport(
    transport: Transport, rank_hosts: tuple[int, ...]
) -> Literal["none", "shm", "gloo", "shm+gloo", "nccl"]:
    hosts = len(set(rank_hosts))
    if len(rank_hosts) == 1:
        return "none"
    if transport == "gloo" or hosts == 1:
        return transport
    return "gloo" if hosts == len(rank_hosts) else "shm+gloo"
