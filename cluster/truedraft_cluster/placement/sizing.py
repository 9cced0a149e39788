"""Asks the planner what a model needs at several context lengths, and whether that fits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.arrangement import Arrangement, arrange
from truedraft_cluster.placement.checks import check_options
from truedraft_cluster.placement.machine import Host
from truedraft_cluster.placement.preflight import AMPLE_BYTES, try_plan, without_warnings
from truedraft_workers.config.model import Quantization
from truedraft_workers.utils.startup import SetupError

_CONTEXTS = (4096, 32768, 131072)
_LEAST_SAVING = 0.02
_QUANTIZATIONS: tuple[Quantization | None, ...] = (None, "int8", "int4")


@dataclass(frozen=True)
class Need:
    """What one request that fills a context takes."""

    context: int
    size_bytes: int
    """The most on any one host or GPU."""
    fits: bool


def usual_contexts(longest: int, asked: int | None) -> list[int]:
    return sorted({min(each, longest) for each in (*_CONTEXTS, asked or longest, longest)})


def for_one_request(options: EngineOptions, context: int) -> EngineOptions:
    return replace(
        options,
        context_length=context,
        kv_cache_tokens=context,
        kv_cache_gib=None,
        memory_fraction=None,
        max_running_requests=1,
    )


def needs_by_quantization(
    options: EngineOptions, hosts: Sequence[Host], contexts: Sequence[int]
) -> Iterator[tuple[Quantization | None, list[Need]]]:
    """Leaves out each `--quantize` that saves next to nothing, or that other options forbid."""
    last_bytes = AMPLE_BYTES
    for quantization in _QUANTIZATIONS:
        try:
            with without_warnings():
                check_options(tried := replace(options, quantize=quantization))
                arrangement = arrange(tried, hosts)
        except SetupError:
            continue
        if arrangement.memory.weight_bytes < (1 - _LEAST_SAVING) * last_bytes:
            last_bytes = arrangement.memory.weight_bytes
            yield quantization, [need_of(arrangement, context) for context in contexts]


def need_of(arrangement: Arrangement, context: int) -> Need:
    real = replace(arrangement, options=for_one_request(arrangement.options, context))
    memory = real.memory
    rooms: list[tuple[Sequence[int], int]] = [
        ((slot % len(memory.token_bytes),), gpu.free_bytes) for slot, gpu in enumerate(real.gpus)
    ] or [(ranks, host.machine.memory_available_bytes) for host, ranks in real.host_ranks]
    limits = try_plan(real, AMPLE_BYTES)
    sizes = [(memory.runtime(own) + memory.full(own, limits), room) for own, room in rooms]
    fits = all(size <= room for size, room in sizes) and _is_accepted(real)
    return Need(context, max(size for size, _ in sizes), fits)


def _is_accepted(arrangement: Arrangement) -> bool:
    try:
        try_plan(arrangement)
    except SetupError:
        return False
    return True
