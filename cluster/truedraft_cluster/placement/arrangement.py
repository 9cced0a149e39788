"""Where every rank goes: all that does not depend on whether the memory is enough."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from truedraft_cluster.drafters import with_drafter_chosen
from truedraft_cluster.options import EngineOptions
from truedraft_cluster.placement.checks import check_draft_kind, check_drafter
from truedraft_cluster.placement.cores import bind_cores, plan_cores
from truedraft_cluster.placement.cpu_bind import bound_cores
from truedraft_cluster.placement.gpus import choose_gpus
from truedraft_cluster.placement.hosts import Host
from truedraft_cluster.placement.layout import lay_out
from truedraft_cluster.placement.needs import Needs, measure_needs
from truedraft_workers.ops.gpu.survey import GpuInfo
from truedraft_workers.spec import Cores

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arrangement:
    options: EngineOptions
    """With a number for `tp`, and a drafter in place of `AUTO`."""
    needs: Needs
    tenants: tuple[tuple[Host, tuple[int, ...]], ...]
    """Each host in use, with the indices of the ranks on it, replica after replica."""
    cores: tuple[tuple[Cores, ...], ...]
    """For each of those hosts and ranks."""
    slots: tuple[dict[int, range], ...]
    """For each replica and each of its hosts, where its ranks are among that host's."""
    gpus: tuple[GpuInfo, ...] = ()
    """For each rank, replica after replica, if they compute on GPUs. There is then one host."""


def arrange(options: EngineOptions, hosts: Sequence[Host]) -> Arrangement:
    target, draft = hosts[0].target, hosts[0].draft
    options = with_drafter_chosen(options, draft)
    check_drafter(options)
    check_draft_kind(options, draft)
    gpus = choose_gpus(options, hosts[0]) if options.device == "cuda" else ()
    if gpus:
        options = replace(options, tp=len(gpus) // options.replicas, transport="nccl")
    layout = lay_out(options, hosts)
    tp = len(layout[0])
    if options.tp is None and tp == 1 and options.transport != "auto":
        logger.warning("--transport has no effect, since --tp auto gives one rank")
    # The hosts that stay unused are the last ones.
    ranks: list[list[int]] = [[] for _ in range(layout[-1][-1] + 1)]
    slots = tuple(_take_slots(rank_hosts, ranks) for rank_hosts in layout)
    tenants = tuple(zip(hosts, map(tuple, ranks), strict=False))
    return Arrangement(
        replace(options, tp=tp),
        measure_needs(options, target, draft, tp),
        tenants,
        tuple(cores_on(options, host, len(own)) for host, own in tenants),
        slots,
        gpus,
    )


def cores_on(options: EngineOptions, host: Host, ranks: int) -> tuple[Cores, ...]:
    lists = bound_cores(options)
    return bind_cores(host, lists) if lists else plan_cores(host, ranks, options.threads)


def _take_slots(rank_hosts: list[int], ranks: list[list[int]]) -> dict[int, range]:
    """Adds a replica's ranks to those of each host, and says where among them they went."""
    slots = {}
    for host in dict.fromkeys(rank_hosts):
        first = len(ranks[host])
        ranks[host] += (rank for rank, at in enumerate(rank_hosts) if at == host)
        slots[host] = range(first, len(ranks[host]))
    return slots
