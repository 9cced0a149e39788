"""Limits on a user's options."""

import logging

from truedraft_cluster.options import EngineOptions
from truedraft_workers.errors import SetupError

logger = logging.getLogger(__name__)

MAX_WIDTH = 64
MAX_THREADS = 1024


def check_options(options: EngineOptions) -> None:
    """Refuses what is wrong whatever the model, so that nobody waits for a download first."""
    counts = {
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
    if options.threads is not None and options.threads > MAX_THREADS:
        raise SetupError(f"--threads must be at most {MAX_THREADS}, not {options.threads}")
    if options.width is not None and not 0 <= options.width <= MAX_WIDTH:
        raise SetupError(f"--width must be from 0 to {MAX_WIDTH}, not {options.width}")
    for flag, value in (("--width", options.width), ("--draft-revision", options.draft_revision)):
        if value and options.draft is None:
            raise SetupError(f"{flag} needs a drafter; name one with --draft")
    if options.transport != "auto" and options.tp == 1:
        logger.warning("--transport has no effect at --tp 1")
