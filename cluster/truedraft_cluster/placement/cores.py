"""Which cores each rank of a host computes on, and which memory is near them.

`--cpu-bind`: a user's own list of CPUs for each rank of a host.
"""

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


def apportion(count: int, sizes: Sequence[int], least: int = 0) -> list[int]:
    """How many of `count` go to each place, so that the most crowded one has the most room."""
    counts = [least] * len(sizes)
    for _ in range(count - sum(counts)):
        counts[max(range(len(sizes)), key=lambda at: sizes[at] / (counts[at] + 1))] += 1
    return counts


def useful_nodes(machine: Machine) -> int:
    """Ranks do equal work and wait for the slowest, so a sliver of a node is better left idle."""
    sizes = sorted(map(len, _by_node(machine, machine.physical_cores)), reverse=True)
    _, best = max((count * size, count) for count, size in enumerate(sizes, 1))
    return min(best, machine.compute_cores)


def plan_cores(host: Host, ranks: int, threads: int | None) -> tuple[Cores, ...]:
    """Gives each rank its own physical cores, else its own hyperthreads, else shared cores."""
    machine = host.machine
    if machine.compute_cores < len(machine.physical_cores):
        return _within_quota(host, _roam(host, ranks, threads))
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
    """Binds a rank to the nodes of its cores if they hold it: a bound rank cannot spill over."""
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


def _roam(host: Host, ranks: int, threads: int | None) -> list[Cores]:
    """Under a quota, other containers have the same cores, and only the kernel knows which idle."""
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
    """Parts of one node, else whole nodes, and only for a number of threads anything else."""
    counts = apportion(ranks, [len(node) for node in nodes])
    inside = [part for node, count in zip(nodes, counts, strict=True) for part in _cut(node, count)]
    whole = [[core for at in run for core in nodes[at]] for run in _cut(range(len(nodes)), ranks)]
    if threads is None:
        return max(inside, whole, key=lambda shares: min(map(len, shares)))
    anyhow = _cut([core for node in nodes for core in node], ranks)
    return next(shares for shares in (inside, whole, anyhow) if min(map(len, shares)) >= threads)


def _cut(items: Sequence[int], parts: int) -> _Shares:
    size = len(items)
    return [list(items[at * size // parts : (at + 1) * size // parts]) for at in range(parts)]


_MAX_CPU = 8191
"""Linux numbers none higher."""


def bound_cores(options: EngineOptions) -> list[tuple[int, ...]] | None:
    """Raises `SetupError` for all that is wrong on any host."""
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
