"""From `--draft` to the drafter's checkpoint."""

from collections.abc import Callable
from dataclasses import replace

from truedraft_cluster.config import AUTO, LOOKUP, MTP, EngineOptions
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.loader.drafter_tensors import without_copies
from truedraft_workers.utils.startup import SetupError

Opener = Callable[[str, str | None], Checkpoint]
"""Takes a name and a revision."""


def open_drafter(options: EngineOptions, target: Checkpoint, opener: Opener) -> Checkpoint | None:
    """None if it has no weights apart from the target's."""
    if options.draft_checkpoint is not None:
        return without_copies(opener(options.draft_checkpoint, options.draft_revision), target)
    if options.draft == MTP and target.mtp_head is None:
        raise SetupError(
            f"--draft mtp needs an MTP head, and the weights of {target.name} hold none "
            "(transformers leaves it out when it saves a model); use another --draft"
        )
    return target.mtp_head if options.draft in (AUTO, MTP) else None


def with_drafter_chosen(options: EngineOptions, draft: Checkpoint | None) -> EngineOptions:
    return replace(options, draft=MTP if draft else LOOKUP) if options.draft == AUTO else options
