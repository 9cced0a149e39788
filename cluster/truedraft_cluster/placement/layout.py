"""From a user's options to the shape of a replica."""

import logging
from dataclasses import dataclass

from truedraft_cluster.options import EngineOptions
from truedraft_cluster.placement.cores import plan_cores
from truedraft_cluster.placement.machine import Machine
from truedraft_cluster.placement.memory import plan_memory
from truedraft_workers.checkpoint.types import Checkpoint
from truedraft_workers.errors import SetupError
from truedraft_workers.plan import PAGE_TOKENS
from truedraft_workers.spec import Cores, Limits

logger = logging.getLogger(__name__)

MAX_WIDTH = 64
MAX_THREADS = 1024
MODEL_DRAFTER_WIDTH = 6


@dataclass(frozen=True)
class Layout:
    limits: Limits
    rank_cores: tuple[Cores, ...]


def check_options(options: EngineOptions) -> None:
    """Refuses what is wrong whatever the model, so that nobody waits for a download first."""
    counts = {
        "--width": options.width,
        "--tp": options.tp,
        "--context-length": options.context_length,
        "--max-running-requests": options.max_running_requests,
        "--prefill-chunk": options.prefill_chunk,
        "--kv-cache-tokens": options.kv_cache_tokens,
        "--threads": options.threads,
    }
    for flag, count in counts.items():
        if count is not None and count < 1:
            raise SetupError(f"{flag} must be at least 1, not {count}")
    for flag, maximum in (("--width", MAX_WIDTH), ("--threads", MAX_THREADS)):
        if (counts[flag] or 0) > maximum:
            raise SetupError(f"{flag} must be at most {maximum}, not {counts[flag]}")
    for flag, value in (("--width", options.width), ("--draft-revision", options.draft_revision)):
        if value is not None and options.draft is None:
            raise SetupError(f"{flag} needs a drafter; name one with --draft")
    if options.transport != "auto" and options.tp == 1:
        logger.warning("--transport has no effect at --tp 1")


def plan_layout(
    options: EngineOptions, target: Checkpoint, draft: Checkpoint | None, machine: Machine
) -> Layout:
    memory = plan_memory(options, target, draft, machine.memory_available_bytes)
    limits = Limits(
        context_length=memory.context_length,
        sequences=options.max_running_requests,
        width=_choose_width(options.width, draft),
        # Ranks size buffers by this, and no round can prefill more than the pool holds.
        prefill_tokens=min(options.prefill_chunk, memory.pages * PAGE_TOKENS),
        pages=memory.pages,
    )
    return Layout(limits, plan_cores(machine, options.tp, options.threads))


def _choose_width(wanted: int | None, draft: Checkpoint | None) -> int:
    if draft is None:
        return 0
    if draft.dflash is None:
        return wanted or MODEL_DRAFTER_WIDTH
    widest = min(draft.dflash.block_size - 1, MAX_WIDTH)
    if wanted is not None and wanted > widest:
        logger.warning(
            "--width is lowered from %d to %d, because %s has a block size of %d",
            wanted,
            widest,
            draft.name,
            draft.dflash.block_size,
        )
    return min(wanted or widest, widest)
