"""Checks engine options against their limits and against each other."""

import logging
import math
import os

from truedraft_cluster.config import LOOKUP, SELF, EngineOptions
from truedraft_cluster.placement.cores import assign_bound_hosts, parse_cpu_bind
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.drafter import KIND_NAMES, NetworkKind
from truedraft_workers.ops.gpu.discovery import find_gpus, is_interpreted, require_triton
from truedraft_workers.utils.startup import SetupError

logger = logging.getLogger(__name__)

MAX_WIDTH = 64
_MAX_THREADS = 1024
_MAX_RANKS = 4096

_ALGORITHMS: dict[NetworkKind, str] = {
    "model": "STANDALONE",
    "dflash": "DFLASH",
    "dflash2": "DFLASH",
    "dspark": "DSPARK",
    "eagle3": "EAGLE3",
    "mtp": "NEXTN",
}


def check_options(options: EngineOptions) -> None:
    """Refuses what is wrong whatever the model, so that nobody waits for a download first."""
    counts = {
        "--tp": options.tp,
        "--replicas": options.replicas,
        "--context-length": options.context_length,
        "--max-running-requests": options.max_running_requests,
        "--prefill-chunk": options.prefill_chunk,
        "--kv-cache-tokens": options.kv_cache_tokens,
        "--threads": options.threads,
    }
    for flag, count in counts.items():
        if count is not None and count < 1:
            raise SetupError(f"{flag} must be at least 1, not {count}")
    if options.threads is not None and options.threads > _MAX_THREADS:
        raise SetupError(f"--threads must be at most {_MAX_THREADS}, not {options.threads}")
    if options.width is not None and not 0 <= options.width <= MAX_WIDTH:
        raise SetupError(f"--width must be from 0 to {MAX_WIDTH}, not {options.width}")
    _check_ranks(options)
    check_drafter(options)
    _check_cache_size(options)
    _check_cache_dir(options)
    if options.device == "cuda":
        _check_gpus(options)
    if options.quantize and options.matmul == "vendor":
        raise SetupError("--matmul vendor has no quantized products; drop it or --quantize")
    if options.transport != "auto" and options.tp == 1:
        logger.warning("--transport has no effect at --tp 1")


def check_draft_kind(options: EngineOptions, draft: Checkpoint | None) -> None:
    if draft is None or options.draft_kind is None:
        return
    if (algorithm := _ALGORITHMS[draft.kind]) != _ALGORITHMS[options.draft_kind]:
        raise SetupError(
            f"--speculative-algorithm does not fit {draft.name}, "
            f"which is {KIND_NAMES[draft.kind]}; give {algorithm} or another drafter"
        )


def _check_gpus(options: EngineOptions) -> None:
    """Refuses what only CPUs can do, and then a machine without GPUs."""
    cluster, isa = options.cluster, os.environ.get("TRUEDRAFT_ISA")
    one_host = "its ranks are all on one host"
    conflicts = (
        (options.numerics, f"--numerics {options.numerics}", "each GPU model is its own class"),
        (isa, f"TRUEDRAFT_ISA={isa}", "that names kernels for CPUs"),
        (options.matmul != "exact", "--matmul vendor", "only our own products run there"),
        (options.transport != "auto", f"--transport {options.transport}", "GPUs gather over NCCL"),
        (cluster.ray_head, "--ray-head", one_host),
        (cluster.ray_address, "--ray-address", one_host),
        ((cluster.hosts or 1) > 1, f"--hosts {cluster.hosts}", one_host),
    )
    for given, name, reason in conflicts:
        if given:
            raise SetupError(f"{name} cannot go with --device cuda: {reason}")
    if is_interpreted():
        require_triton()
    else:
        find_gpus()


def _check_ranks(options: EngineOptions) -> None:
    if (ranks := (options.tp or 1) * options.replicas) > _MAX_RANKS:
        raise SetupError(f"--tp times --replicas must be at most {_MAX_RANKS}, not {ranks}")
    lists, cluster = parse_cpu_bind(options), options.cluster
    if (cluster.hosts or 1) > _MAX_RANKS:
        raise SetupError(f"--hosts must be at most {_MAX_RANKS}, not {cluster.hosts}")
    if lists and cluster.ray_address is None and cluster.ray_head is None:
        assign_bound_hosts(options, len(lists), cluster.hosts or 1)


def _check_cache_size(options: EngineOptions) -> None:
    gib, fraction = options.kv_cache_gib, options.memory_fraction
    sizes = {
        "--kv-cache-tokens": options.kv_cache_tokens,
        "--kv-cache-gib": gib,
        "--memory-fraction": fraction,
    }
    given = [flag for flag, size in sizes.items() if size is not None]
    if len(given) > 1:
        raise SetupError(f"{' and '.join(given)} each set the size of the KV cache; keep one")
    if gib is not None and not 0 < gib < math.inf:
        raise SetupError(f"--kv-cache-gib must be a number above 0, not {gib:g}")
    if fraction is not None and not 0 < fraction <= 1:
        raise SetupError(f"--memory-fraction must be above 0 and at most 1, not {fraction:g}")


def _check_cache_dir(options: EngineOptions) -> None:
    if options.cache_dir and not options.prefix_cache:
        raise SetupError("--cache-dir holds the prefix cache, which is turned off; keep one flag")
    if (gib := options.cache_dir_gib) is None:
        return
    if not options.cache_dir:
        raise SetupError("--cache-dir-gib needs a folder; name one with --cache-dir")
    if not 0 < gib < math.inf:
        raise SetupError(f"--cache-dir-gib must be a number above 0, not {gib:g}")


def check_drafter(options: EngineOptions) -> None:
    if options.width and options.draft is None:
        raise SetupError("--width needs a drafter; name one with --draft")
    if options.draft_revision is not None and options.draft_checkpoint is None:
        raise SetupError(
            "--draft-revision needs a drafter with a checkpoint; name one with --draft"
        )
    if options.draft_quantize != "auto" and options.draft in (None, LOOKUP):
        raise SetupError("--draft-quantize needs a drafter with weights; name one with --draft")
    coarser = {None: ("int8", "int4"), "int8": ("int4",), "int4": ()}[options.quantize]
    if options.draft == SELF and options.draft_quantization not in coarser:
        raise SetupError(
            "--draft self needs a copy that is coarser than the target, and "
            f"{options.draft_quantization or 'an unquantized one'} is not; use --draft lookup"
        )
