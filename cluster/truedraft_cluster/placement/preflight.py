"""Refuses what cannot be served before its weights are downloaded.

The checks and the planner run on outlines of the checkpoints, as they do again on the real ones.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.checkpoints import (
    Checkpoints,
    open_checkpoints,
    open_drafter,
    with_image_limit,
)
from truedraft_cluster.placement.machine import Host, Machine
from truedraft_cluster.placement.planner import plan_replicas
from truedraft_workers._native import MAX_HEAD_DIM, MAX_LATENT_DIM
from truedraft_workers.config.attention import (
    AttentionConfig,
    CompressedAttentionConfig,
    LatentAttentionConfig,
)
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.loader.checkpoint import (
    ANY_CONTEXT,
    is_outline,
    open_adapter,
    outline_checkpoint,
)
from truedraft_workers.loader.pairs import check_pair
from truedraft_workers.loader.sources import is_from_gguf
from truedraft_workers.utils.startup import Progress, SetupError, no_progress

TargetCheck = Callable[[Checkpoint], object]
"""A caller's own check of a target whose weights are still on the hub. It raises `SetupError`."""

AMPLE_BYTES = 2**60


def outline_target(options: EngineOptions, progress: Progress = no_progress) -> Checkpoint:
    lora = open_adapter(options.lora, options.lora_revision, progress)
    context = options.context_length or ANY_CONTEXT
    target = outline_checkpoint(
        options.model, options.revision, lora=lora, needed_context=context, mmproj=options.mmproj
    )
    return with_image_limit(target, options)


def outline_drafter(options: EngineOptions, target: Checkpoint) -> Checkpoint | None:
    context = options.context_length or ANY_CONTEXT
    return open_drafter(options, target, partial(outline_checkpoint, needed_context=context))


def check_servable(target: Checkpoint, draft: Checkpoint | None) -> None:
    check_pair(target, draft)
    for model in filter(None, (target, draft)):
        _check_heads(model)
    if settings := ", ".join(target.generation.unapplied):
        copy = (
            "a copy that leaves that out, which gguf-new-metadata --remove-metadata makes"
            if is_from_gguf(target)
            else "a folder with a copy whose generation_config.json leaves that out"
        )
        raise SetupError(
            f"{target.name} sets {settings}, which this server cannot apply; to serve it without, "
            f"give {copy}"
        )


def _check_heads(model: Checkpoint) -> None:
    """The ranks would refuse these too, but only as they load."""
    for mixer in {layer.mixer for layer in model.stack.layers}:
        sizes = []
        if isinstance(mixer, AttentionConfig):
            sizes.append(("head_dim", mixer.head_dim, MAX_HEAD_DIM))
        elif isinstance(mixer, CompressedAttentionConfig):
            sizes.append(("head_dim", mixer.head_dim, MAX_LATENT_DIM))
        elif isinstance(mixer, LatentAttentionConfig):
            sizes.append(("a latent of", mixer.latent_dim, MAX_LATENT_DIM))
        for what, size, most in sizes:
            if size > most:
                raise SetupError(
                    f"{model.name}: {what} {size} is above the largest supported, {most}"
                )


def open_if_servable(
    options: EngineOptions, machine: Machine, progress: Progress, check: TargetCheck | None = None
) -> Checkpoints:
    """Opens the checkpoints for this machine alone, and downloads them only if they would start."""
    checkpoints = _preflight(options, machine, progress, check)
    return open_checkpoints(options, progress) if _needs_download(checkpoints) else checkpoints


def check_for_cluster(
    options: EngineOptions, machine: Machine, progress: Progress, check: TargetCheck | None = None
) -> None:
    """Hosts download as they join, so this checks all but their cores and memory beforehand."""
    alone = replace(options, tp=1, replicas=1, threads=None, cpu_bind=None, transport="auto")
    _preflight(alone, with_ample_memory(machine), progress, check)


def with_ample_memory(machine: Machine) -> Machine:
    return replace(machine, memory_total_bytes=AMPLE_BYTES, memory_available_bytes=AMPLE_BYTES)


@contextmanager
def without_warnings() -> Iterator[None]:
    """For a plan that is only tried."""
    logger = logging.getLogger(__package__)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _preflight(
    options: EngineOptions, machine: Machine, progress: Progress, check: TargetCheck | None
) -> Checkpoints:
    target = outline_target(options, progress)
    checkpoints = target, outline_drafter(options, target)
    if _needs_download(checkpoints):
        check_servable(*checkpoints)
        with without_warnings():
            plan_replicas(options, [Host("", "", machine, *checkpoints)], None)
        if check:
            check(target)
    return checkpoints


def _needs_download(checkpoints: Checkpoints) -> bool:
    return any(map(is_outline, filter(None, checkpoints)))
