"""Decides which host each rank runs on, which cores it has there, and which memory is near."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.machine import Host, Machine, format_ranges
from truedraft_workers.protocol.rank_config import Cores
from truedraft_workers.utils.startup import SetupError

logger = logging.getLogger(__name__)

_Shares = list[list[int]]

_MAX_CPU = 8191
"""The highest CPU number that Linux supports."""


def assign_hosts(options: EngineOptions, hosts: Sequence[Host]) -> list[list[int]]:
    """Returns, for each replica, each rank's index into `hosts`."""
    if lists := parse_cpu_bind(options):
        return assign_bound_hosts(options, len(lists), len(hosts))
    nodes = [_useful_nodes(host.machine) for host in hosts]
    if options.replicas >= len(hosts):
        cores = [host.machine.compute_cores for host in hosts]
        counts = _apportion(options.replicas, cores, least=1)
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
        _repeat(group, _apportion(tp, [nodes[host] for host in group], least=1)) for group in groups
    ]


def assign_bound_hosts(options: EngineOptions, lists: int, hosts: int) -> list[list[int]]:
    """The same under `--cpu-bind`, which gives every host `lists` ranks."""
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


def _apportion(count: int, sizes: Sequence[int], least: int = 0) -> list[int]:
    """Divides `count` among places of these sizes, so that the most crowded has the most room."""
    counts = [least] * len(sizes)
    for _ in range(count - sum(counts)):
        counts[max(range(len(sizes)), key=lambda at: sizes[at] / (counts[at] + 1))] += 1
    return counts


def _useful_nodes(machine: Machine) -> int:
    """How many NUMA nodes deserve a rank. Ranks wait for the slowest, so a sliver stays idle."""
    sizes = sorted(map(len, _by_node(machine, machine.physical_cores)), reverse=True)
    _, best = max((count * size, count) for count, size in enumerate(sizes, 1))
    return min(best, machine.compute_cores)


def plan_cores(host: Host, ranks: int, threads: int | None) -> tuple[Cores, ...]:
    """Gives each rank its own physical cores, else its own hyperthreads, else shared cores."""
    machine = host.machine
    if machine.compute_cores < len(machine.physical_cores):
        return _within_quota(host, _leave_unpinned(host, ranks, threads))
    return _within_quota(host, _pin(host, ranks, threads))


def bind_cores(host: Host, lists: Sequence[tuple[int, ...]]) -> tuple[Cores, ...]:
    allowed = host.machine.cores
    if outside := {core for cores in lists for core in cores}.difference(allowed):
        raise SetupError(
            f"--cpu-bind names CPUs {format_ranges(outside)}, "
            f"and {host.name} allows only {format_ranges(allowed)}"
        )
    return _within_quota(host, [Cores(cores) for cores in lists])


def with_memory_nodes(
    host: Host, ranks: Sequence[Cores], rank_bytes: Sequence[int]
) -> tuple[Cores, ...]:
    """Binds a rank to its cores' NUMA nodes if it fits there, since it could not spill over."""
    nodes = host.machine.numa_nodes
    homes = [[node for node in nodes if set(node.cores) & set(cores.affinity)] for cores in ranks]
    wanted: Counter[int | None] = Counter()
    for home, size in zip(homes, rank_bytes, strict=True):
        wanted.update({node.id: -(-size // len(home)) for node in home})
    bound, short = [], set()
    for cores, home in zip(ranks, homes, strict=True):
        ids = tuple(node.id for node in home if node.id is not None)
        lacking = {node.id for node in home if wanted[node.id] > node.available_bytes}
        chooses = len(ids) == len(home) < len(nodes)
        if chooses:
            short |= lacking.intersection(ids)
        bound.append(replace(cores, memory_nodes=ids) if chooses and not lacking else cores)
    if short:
        logger.warning(
            "NUMA nodes %s of %s offer too little memory for their ranks, which will take it from "
            "any node and be slower",
            format_ranges(node for node in short if node is not None),
            host.name,
        )
    return tuple(bound)


def _pin(host: Host, ranks: int, threads: int | None) -> list[Cores]:
    machine = host.machine
    for usable in (machine.physical_cores, machine.cores):
        if ranks * (threads or 1) <= len(usable):
            shares = _divide(_by_node(machine, usable), ranks, threads)
            most = min(map(len, shares)) if usable is machine.physical_cores else 1
            idle = len(machine.physical_cores) - ranks * most
            if threads is None and idle >= max(ranks, len(machine.physical_cores) / 4):
                logger.warning(
                    "%d of the %d cores of %s stay idle, as %d ranks do not divide its NUMA nodes "
                    "evenly; change --tp or --replicas, or give --threads",
                    idle,
                    len(machine.physical_cores),
                    host.name,
                    ranks,
                )
            return [Cores(tuple(share[: threads or most])) for share in shares]

    threads = threads or 1
    order = [core for node in _by_node(machine, machine.cores) for core in node]
    logger.warning(
        "%d compute threads share %d allowed cores on %s, which is slower; "
        "lower --tp, --replicas or --threads",
        ranks * threads,
        len(order),
        host.name,
    )
    ids = [order[thread % len(order)] for thread in range(ranks * threads)]
    return [
        Cores(tuple(ids[start : start + threads]), shared=True)
        for start in range(0, len(ids), threads)
    ]


def _leave_unpinned(host: Host, ranks: int, threads: int | None) -> list[Cores]:
    """Leaves threads unpinned under a CPU quota, since other containers use the same cores."""
    machine = host.machine
    threads = threads or max(1, machine.compute_cores // ranks)
    if ranks * threads > len(machine.cores):
        return _pin(host, ranks, threads)
    nodes = _by_node(machine, machine.cores)
    shares = _divide(nodes, ranks, None)
    if min(map(len, shares)) < threads:
        shares = _divide(nodes, ranks, threads)
    return [Cores(tuple(share[:threads]), shared=True, roam=tuple(share)) for share in shares]


def _within_quota(host: Host, ranks: list[Cores]) -> tuple[Cores, ...]:
    quota, threads = host.machine.cpu_quota, sum(len(cores.ids) for cores in ranks)
    if quota is None or threads <= quota:
        return tuple(ranks)
    if threads > 1:
        logger.warning(
            "%d compute threads share a CPU quota of %g cores on %s, which is slower",
            threads,
            quota,
            host.name,
        )
    return tuple(replace(cores, shared=True) for cores in ranks)


def _by_node(machine: Machine, usable: Sequence[int]) -> _Shares:
    """Within a node, hyperthreads come last."""
    physical, kept = set(machine.physical_cores), set(usable)
    nodes = (
        sorted(kept.intersection(node.cores), key=lambda core: (core not in physical, core))
        for node in machine.numa_nodes
    )
    return [node for node in nodes if node]


def _divide(nodes: _Shares, ranks: int, threads: int | None) -> _Shares:
    """Gives each rank part of one node or whole nodes, and straddles nodes only for `--threads`."""
    counts = _apportion(ranks, [len(node) for node in nodes])
    inside = [part for node, count in zip(nodes, counts, strict=True) for part in _cut(node, count)]
    whole = [[core for at in run for core in nodes[at]] for run in _cut(range(len(nodes)), ranks)]
    if threads is None:
        return max(inside, whole, key=lambda shares: min(map(len, shares)))
    anyhow = _cut([core for node in nodes for core in node], ranks)
    return next(shares for shares in (inside, whole, anyhow) if min(map(len, shares)) >= threads)


def _cut(items: Sequence[int], parts: int) -> _Shares:
    size = len(items)
    return [list(items[at * size // parts : (at + 1) * size // parts]) for at in range(parts)]


def parse_cpu_bind(options: EngineOptions) -> list[tuple[int, ...]] | None:
    """Parses `--cpu-bind` into a list of CPUs for each rank of a host. Raises `SetupError`."""
    if options.cpu_bind is None:
        return None
    lists = [_parse_list(text) for text in options.cpu_bind.split("|")]
    taken: set[int] = set()
    for cores in lists:
        if twice := taken.intersection(cores):
            raise SetupError(f"--cpu-bind gives CPUs {format_ranges(twice)} to more than one rank")
        taken.update(cores)
        if options.threads not in (None, len(cores)):
            raise SetupError(
                f"--cpu-bind gives a rank one thread for each of CPUs {format_ranges(cores)}, "
                f"which is not --threads {options.threads}; drop --threads"
            )
    return lists


def _parse_list(text: str) -> tuple[int, ...]:
    cores: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        if not match:
            raise SetupError(
                f"--cpu-bind has {part!r} where a CPU or a range belongs; "
                "write a list for each rank, as in 0-31|32-47,56"
            )
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise SetupError(f"--cpu-bind has the range {first}-{last}, which runs backwards")
        if last > _MAX_CPU:
            raise SetupError(f"--cpu-bind names CPU {last}, and no machine has one so high")
        if twice := cores.intersection(range(first, last + 1)):
            raise SetupError(f"--cpu-bind names CPUs {format_ranges(twice)} twice for one rank")
        cores.update(range(first, last + 1))
    return tuple(sorted(cores))
