"""Which GPU each rank has, and how much of its memory the weights and the cache may take."""

from collections.abc import Sequence
from dataclasses import replace

from truedraft_cluster.options import EngineOptions
from truedraft_cluster.placement.hosts import Host
from truedraft_cluster.placement.memory import Tenants, gigabytes, shortfall
from truedraft_cluster.placement.needs import Needs
from truedraft_workers.errors import SetupError
from truedraft_workers.ops.gpu.survey import (
    INTERPRETER,
    GpuInfo,
    find_gpus,
    is_interpreted,
)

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
