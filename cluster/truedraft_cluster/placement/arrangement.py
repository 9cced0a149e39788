"""Where every rank goes: all that does not depend on whether the memory is enough.

How ranks gather each other's outputs.

Which GPU each rank has, and how much of its memory the weights and the cache may take.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.checks import check_draft_kind, check_drafter
from truedraft_cluster.placement.cores import bind_cores, bound_cores, plan_cores
from truedraft_cluster.placement.drafters import with_drafter_chosen
from truedraft_cluster.placement.layout import lay_out
from truedraft_cluster.placement.machine import Host
from truedraft_cluster.placement.memory import Tenants, gigabytes, shortfall
from truedraft_cluster.placement.memory_model import Needs, measure_needs
from truedraft_workers.ops.gpu.discovery import INTERPRETER, GpuInfo, find_gpus, is_interpreted
from truedraft_workers.protocol.rank_config import Cores, Transport
from truedraft_workers.utils.startup import SetupError

_RESERVED_BYTES = 1_000_000_000
"""Graphs, NCCL's buffers and an indexer's scores. `Needs` has as much again for the runtime."""


def choose_gpus(options: EngineOptions, host: Host) -> tuple[GpuInfo, ...]:
    """One for each rank, replica after replica. `--tp auto` takes all that the replicas can."""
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


def gpu_tenants(
    options: EngineOptions, needs: Needs, host: Host, gpus: Sequence[GpuInfo], widest: int
) -> Tenants:
    """Each GPU as a host of one rank. Its buffers are allocated whole, so they come off first."""
    rows = options.prefill_chunk + options.max_running_requests * (widest + 1)
    tenants = []
    for slot, gpu in enumerate(gpus):
        ranks = (slot % len(needs.token_bytes),)
        buffer_bytes = needs.whole_buffers(rows)
        available_bytes = gpu.free_bytes - _RESERVED_BYTES - buffer_bytes
        fixed_bytes = needs.loaded(ranks) + needs.runtime(ranks)
        if fixed_bytes > available_bytes:
            raise SetupError(
                f"GPU {gpu.index} has {gigabytes(gpu.free_bytes)} free, "
                f"{shortfall(fixed_bytes, available_bytes)} for {gigabytes(needs.weights(ranks))} "
                f"of weights and {gigabytes(buffer_bytes)} of buffers; "
                "raise --tp, give --quantize or lower --max-running-requests"
            )
        machine = replace(
            host.machine, memory_total_bytes=gpu.total_bytes, memory_available_bytes=available_bytes
        )
        tenants.append((replace(host, machine=machine, gpu=gpu.index), ranks))
    return tenants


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


def choose_transport(wanted: Transport | Literal["auto"], node_ids: Iterable[str]) -> Transport:
    """From each rank's Ray node. On several, the group needs a `Spread` to cross between them."""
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
