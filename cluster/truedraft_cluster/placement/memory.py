"""Checks that the models fit in memory, and sizes the KV cache and the context beside them."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.machine import Host
from truedraft_cluster.placement.memory_model import CacheBudget, MemoryModel, whole_image_tokens
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.ops.gpu.discovery import GpuInfo
from truedraft_workers.protocol.plan import pages_for
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.utils.startup import SetupError

logger = logging.getLogger(__name__)

HostRanks = Sequence[tuple[Host, Sequence[int]]]
"""Each host with the indices of the ranks on it."""

_GPU_RESERVED_BYTES = 1_000_000_000
"""GPU memory for CUDA graphs, NCCL's buffers and an indexer's scores."""
_LEAST_PREFILL_TOKENS = 128
"""A lack of memory lowers the chunk of prefill no further than this."""


@dataclass(frozen=True)
class MemoryPlan:
    context_length: int
    pages: int
    """The pages in each of a replica's full-attention KV pools."""
    sequences: int


@dataclass(frozen=True)
class _Room:
    """The memory left for the KV cache on one host, over the ranks of all replicas there."""

    host: Host
    weight_bytes: int
    page_bytes: int
    spare_pages: int
    ranks: Sequence[int]


def plan_memory(options: EngineOptions, memory: MemoryModel, host_ranks: HostRanks) -> MemoryPlan:
    context = _wanted_context(options, host_ranks[0][0].target)
    rooms = [_measure_room(options, memory, host, ranks) for host, ranks in host_ranks]
    tightest = min(rooms, key=lambda room: room.spare_pages)
    if options.kv_cache_tokens is not None:
        flag, budget = "--kv-cache-tokens", tightest.spare_pages
    elif options.kv_cache_gib is not None:
        page_bytes = max(1, PAGE_TOKENS * sum(memory.token_bytes))
        flag, budget = "--kv-cache-gib", _pages_for_gib(options.kv_cache_gib, page_bytes, tightest)
    elif options.memory_fraction is not None:
        flag = "--memory-fraction"
        budget = min(_pages_for_fraction(options.memory_fraction, room) for room in rooms)
    else:
        flag, budget = "--kv-cache-tokens", tightest.spare_pages // 2
    cache = CacheBudget(
        memory.side_pools,
        tightest.ranks,
        tightest.page_bytes,
        budget,
        context,
        options.prefill_chunk + whole_image_tokens(tightest.host.target),
    )
    asked = pages_for(options.kv_cache_tokens or options.context_length or 1)
    sequences = cache.most_sequences(options.max_running_requests, asked)
    if (pages := cache.most_pages(sequences)) < 1:
        raise SetupError(
            "one request's windows and recurrent state need "
            f"{cache.side_bytes(1, 1) / 1e6:.1f} MB of the KV cache, which has only "
            f"{budget * tightest.page_bytes / 1e6:.1f} MB on {tightest.host.name}"
        )
    if options.kv_cache_tokens is not None:
        pages = _pages_for_tokens(options.kv_cache_tokens, replace(tightest, spare_pages=pages))
    elif options.kv_cache_gib is None and options.memory_fraction is None:
        pages = min(pages, sequences * pages_for(context))
    context = _fit_context(options, context, pages * PAGE_TOKENS, flag)
    if sequences < options.max_running_requests:
        logger.warning(
            "--max-running-requests is lowered from %d to %d, for the memory that each "
            "request's windows and recurrent state take",
            options.max_running_requests,
            sequences,
        )
    return MemoryPlan(context, pages, sequences)


def fit_buffers(limits: Limits, memory: MemoryModel, host_ranks: HostRanks) -> Limits:
    """Caps a round's drafts and prefill if its buffers would not fit, which costs only speed."""
    drafts = limits.sequences * limits.widest
    host, ranks = min(
        host_ranks, key=lambda each: _bytes_left(limits, memory, *each) / len(each[1])
    )
    if _bytes_left(limits, memory, host, ranks) >= 0:
        return limits
    left_bytes = _bytes_left(replace(limits, round_drafts=0), memory, host, ranks)
    fitting = left_bytes // (len(ranks) * memory.row_bytes)
    rows = limits.prefill_tokens + fitting
    # Prefill gets half of the rows, and any that the drafts cannot use.
    share = max(_LEAST_PREFILL_TOKENS, rows // 2, rows - drafts)
    prefill_tokens = min(limits.prefill_tokens, share)
    round_drafts = max(limits.widest, min(drafts, rows - prefill_tokens))
    fitted = replace(limits, prefill_tokens=prefill_tokens, round_drafts=round_drafts)
    if (lacking_bytes := -_bytes_left(fitted, memory, host, ranks)) > 0:
        logger.warning(
            "a full KV cache and a full batch together would find %s memory on %s; "
            "lower the cache's size, --max-running-requests or --prefill-chunk",
            shortfall(lacking_bytes, 0),
            host.name,
        )
    else:
        logger.warning(
            "a round holds %d drafts in place of %d, and %d prompt tokens in place of %d, "
            "which is what the memory of %s allows",
            round_drafts,
            drafts,
            prefill_tokens,
            limits.prefill_tokens,
            host.name,
        )
    return fitted


def _bytes_left(limits: Limits, memory: MemoryModel, host: Host, ranks: Sequence[int]) -> int:
    return host.machine.memory_available_bytes - memory.runtime(ranks) - memory.full(ranks, limits)


def _measure_room(
    options: EngineOptions, memory: MemoryModel, host: Host, ranks: Sequence[int]
) -> _Room:
    available_bytes = host.machine.memory_available_bytes
    fixed_bytes = memory.loaded(ranks) + memory.runtime(ranks)
    # Ranks beyond the last attention head hold no pages.
    page_bytes = max(1, memory.page(ranks))
    least_bytes = fixed_bytes + 2 * page_bytes
    if least_bytes > available_bytes:
        models = " with ".join(model.name for model in (host.target, host.draft) if model)
        replicas = f" and --replicas {options.replicas}" if options.replicas > 1 else ""
        raise SetupError(
            f"not enough memory for {models}: {gigabytes(memory.weights(ranks))} of weights need "
            f"{gigabytes(least_bytes)} at --tp {options.tp}{replicas}, and "
            f"{gigabytes(available_bytes)} is available on {host.name}, "
            f"{shortfall(least_bytes, available_bytes)}"
        )
    spare_pages = (available_bytes - fixed_bytes) // page_bytes
    return _Room(host, memory.weights(ranks), page_bytes, spare_pages, ranks)


def _pages_for_tokens(tokens: int, room: _Room) -> int:
    pages = pages_for(tokens)
    if pages > room.spare_pages:
        raise SetupError(
            f"--kv-cache-tokens {tokens} needs {gigabytes(pages * room.page_bytes)} of memory; "
            f"there is room for {room.spare_pages * PAGE_TOKENS} tokens beside the weights "
            f"on {room.host.name}, "
            f"{shortfall(pages * room.page_bytes, room.spare_pages * room.page_bytes)}"
        )
    return pages


def _pages_for_gib(gib: float, replica_page_bytes: int, room: _Room) -> int:
    page_gib = replica_page_bytes / 2**30
    if gib < page_gib:
        raise SetupError(
            f"--kv-cache-gib {gib:g} is less than one page of {PAGE_TOKENS} tokens, "
            f"which takes {page_gib:.3g} GiB"
        )
    if gib / page_gib >= room.spare_pages + 1:
        raise SetupError(
            f"--kv-cache-gib {gib:g} does not fit: there is room for "
            f"{_round_down(room.spare_pages * page_gib)} GiB a replica beside the weights "
            f"on {room.host.name}"
        )
    return int(gib / page_gib)


def _pages_for_fraction(fraction: float, room: _Room) -> int:
    total_bytes = room.host.machine.memory_total_bytes
    share_bytes = int(fraction * total_bytes)
    pages = (share_bytes - room.weight_bytes) // room.page_bytes
    share = (
        f"on {room.host.name}, a memory fraction of {fraction:g} is {gigabytes(share_bytes)} "
        f"of {gigabytes(total_bytes)}"
    )
    if pages < 1:
        raise SetupError(
            f"{share}, which leaves no KV cache beside {gigabytes(room.weight_bytes)} of weights"
        )
    if pages > room.spare_pages:
        most = (room.weight_bytes + room.spare_pages * room.page_bytes) / total_bytes
        raise SetupError(f"{share}, which is more than is free; {_round_down(most)} would fit")
    return pages


def _wanted_context(options: EngineOptions, target: Checkpoint) -> int:
    """The drafter's own maximum does not count, since beyond it drafts are merely worse."""
    maximum = target.config.max_position_embeddings
    context = options.context_length or maximum
    if context > maximum:
        raise SetupError(
            f"--context-length {context} is beyond the {maximum} tokens that {target.name} supports"
        )
    return context


def _fit_context(options: EngineOptions, context: int, pool_tokens: int, size_flag: str) -> int:
    if context <= pool_tokens:
        return context
    if options.context_length is not None:
        raise SetupError(
            f"--context-length {context} does not fit the KV cache of {pool_tokens} tokens; "
            f"lower it or raise {size_flag}"
        )
    logger.warning(
        "the context length is lowered from %d to %d tokens, which is what the KV cache holds",
        context,
        pool_tokens,
    )
    return pool_tokens


def _round_down(limit: float) -> str:
    """Rounds down, so that the figure in a message is one that works."""
    return f"{math.floor(limit * 1000) / 1000:g}"


def gpus_as_hosts(
    options: EngineOptions, memory: MemoryModel, host: Host, gpus: Sequence[GpuInfo], widest: int
) -> HostRanks:
    """Describes each GPU as a host of one rank, less its buffers, which are allocated up front."""
    prefill_rows = options.prefill_chunk + whole_image_tokens(host.target)
    rows = prefill_rows + options.max_running_requests * (widest + 1)
    host_ranks = []
    for slot, gpu in enumerate(gpus):
        ranks = (slot % len(memory.token_bytes),)
        buffer_bytes = memory.whole_buffers(rows)
        available_bytes = gpu.free_bytes - _GPU_RESERVED_BYTES - buffer_bytes
        fixed_bytes = memory.loaded(ranks) + memory.runtime(ranks)
        if fixed_bytes > available_bytes:
            raise SetupError(
                f"GPU {gpu.index} has {gigabytes(gpu.free_bytes)} free, "
                f"{shortfall(fixed_bytes, available_bytes)} for {gigabytes(memory.weights(ranks))} "
                f"of weights and {gigabytes(buffer_bytes)} of buffers; "
                "raise --tp, give --quantize or lower --max-running-requests"
            )
        machine = replace(
            host.machine, memory_total_bytes=gpu.total_bytes, memory_available_bytes=available_bytes
        )
        host_ranks.append((replace(host, machine=machine, gpu=gpu.index), ranks))
    return host_ranks


def gigabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.1f} GB"


def shortfall(needed_bytes: int, available_bytes: int) -> str:
    """Rounds up, so that adding this much memory is enough."""
    return f"{math.ceil((needed_bytes - available_bytes) / 1e8) / 10:.1f} GB too little"
