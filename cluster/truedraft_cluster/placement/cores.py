"""Which cores each rank computes on."""

import logging

from truedraft_cluster.placement.machine import Machine
from truedraft_workers.spec import Cores

logger = logging.getLogger(__name__)


def plan_cores(machine: Machine, ranks: int, threads: int | None) -> tuple[Cores, ...]:
    """Gives each rank its own physical cores, else its own hyperthreads, else shared cores."""
    threads = threads or max(1, len(machine.physical_cores) // ranks)
    needed = ranks * threads
    usable = set(machine.physical_cores if needed <= len(machine.physical_cores) else machine.cores)
    # Node by node, so that a rank's consecutive cores are near the same memory.
    order = [core for node in machine.numa_nodes for core in node if core in usable]
    if needed <= len(order):
        starts = [rank * len(order) // ranks for rank in range(ranks)]
        return tuple(Cores(tuple(order[start : start + threads])) for start in starts)

    logger.warning(
        "%d compute threads share %d allowed cores, which is slower; lower --tp or --threads",
        needed,
        len(order),
    )
    ids = [order[thread % len(order)] for thread in range(needed)]
    return tuple(
        Cores(tuple(ids[start : start + threads]), shared=True)
        for start in range(0, needed, threads)
    )
