"""How many ranks a replica has, and which host each is on."""

import logging
from collections.abc import Sequence

from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.cores import apportion, bound_cores, useful_nodes
from truedraft_cluster.placement.machine import Host
from truedraft_workers.utils.startup import SetupError

logger = logging.getLogger(__name__)


def lay_out(options: EngineOptions, hosts: Sequence[Host]) -> list[list[int]]:
    """For each replica, each rank's index into `hosts`."""
    if lists := bound_cores(options):
        return lay_out_bound(options, len(lists), len(hosts))
    nodes = [useful_nodes(host.machine) for host in hosts]
    if options.replicas >= len(hosts):
        cores = [host.machine.compute_cores for host in hosts]
        counts = apportion(options.replicas, cores, least=1)
        tp = options.tp or max(1, min(n // count for n, count in zip(nodes, counts, strict=True)))
        return [[host] * tp for host in _repeat(range(len(hosts)), counts)]

    span = len(hosts) // options.replicas
    span = min(span, options.tp or span)
    groups = [range(start, start + span) for start in range(0, span * options.replicas, span)]
    tp = options.tp or min(sum(nodes[host] for host in group) for group in groups)
    if idle := hosts[groups[-1].stop :]:
        logger.warning(
            "no rank runs on %s: --replicas %d at --tp %d takes %d of the %d hosts",
            ", ".join(host.name for host in idle),
            options.replicas,
            tp,
            groups[-1].stop,
            len(hosts),
        )
    return [
        _repeat(group, apportion(tp, [nodes[host] for host in group], least=1)) for group in groups
    ]


def lay_out_bound(options: EngineOptions, lists: int, hosts: int) -> list[list[int]]:
    ranks, replicas = lists * hosts, options.replicas
    tp = options.tp or ranks // replicas
    if tp * replicas != ranks:
        given = f"{lists} list{'s' * (lists > 1)} of CPUs"
        if hosts > 1:
            given += f" for each of {hosts} hosts"
        wanted = (
            f"--tp {tp} with --replicas {replicas} needs {tp * replicas}"
            if options.tp
            else f"--replicas {replicas} needs a multiple of {replicas}"
        )
        if options.device == "cuda":
            wanted = f"the GPUs need {tp * replicas}"
        counts = ranks % replicas == 0 and options.device != "cuda"
        hint = "; --tp auto counts them" if counts else ""
        raise SetupError(f"--cpu-bind has {given}, and {wanted} in all, one for each rank{hint}")
    rank_hosts = _repeat(range(hosts), [lists] * hosts)
    return [rank_hosts[start : start + tp] for start in range(0, ranks, tp)]


def _repeat(hosts: range, counts: list[int]) -> list[int]:
    return [host for host, count in zip(hosts, counts, strict=True) for _ in range(count)]
