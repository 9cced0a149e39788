"""Refuses what cannot be served before its weights are downloaded.

The checks and the planner run on outlines of the checkpoints, as they do again on the real ones.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from truedraft_cluster.config import AUTO, MTP, EngineOptions
from truedraft_cluster.placement.arrangement import Arrangement, arrange
from truedraft_cluster.placement.checkpoints import (
    Checkpoints,
    open_checkpoints,
    open_drafter,
    with_image_limit,
)
from truedraft_cluster.placement.machine import Host, Machine
from truedraft_cluster.placement.planner import plan_arranged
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
from truedraft_workers.loader.outline import doubtful_bytes
from truedraft_workers.loader.pairs import check_pair
from truedraft_workers.loader.sources import is_from_gguf
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.utils.startup import Progress, SetupError, no_progress

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

TargetCheck = Callable[[Checkpoint], object]
"""A caller's own check of a target whose weights are still on the hub. It raises `SetupError`."""

AMPLE_BYTES = 2**60


def outline_target(options: EngineOptions, progress: Progress = no_progress) -> Checkpoint:
    lora = open_adapter(options.lora, options.lora_revision, progress)
    context = options.context_length or ANY_CONTEXT
    target = outline_checkpoint(
        options.model,
        options.revision,
        progress,
        lora=lora,
        needed_context=context,
        mmproj=options.mmproj,
    )
    return with_image_limit(target, options)


def outline_drafter(
    options: EngineOptions, target: Checkpoint, progress: Progress = no_progress
) -> Checkpoint | None:
    context = options.context_length or ANY_CONTEXT
    opener = partial(outline_checkpoint, progress=progress, needed_context=context)
    return open_drafter(options, target, opener)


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
    return open_checkpoints(options, progress) if needs_download(checkpoints) else checkpoints


def check_for_cluster(
    options: EngineOptions, machine: Machine, progress: Progress, check: TargetCheck | None = None
) -> None:
    """Hosts download as they join, so this checks all but their cores and memory beforehand."""
    alone = replace(options, tp=1, replicas=1, threads=None, cpu_bind=None, transport="auto")
    _preflight(alone, with_more_memory(machine, AMPLE_BYTES), progress, check)


def plan_outlines(checkpoints: Checkpoints, copies: int, plan: Callable[[int], _T]) -> _T:
    """Passes a refusal on only if it holds however small the weights turn out to be.

    `plan` takes the bytes to add to the memory, which is to hold `copies` of the weights.
    """
    try:
        return plan(0)
    except SetupError as refusal:
        # Loading can double a weight's size.
        doubt = 2 * copies * sum(map(doubtful_bytes, filter(None, checkpoints)))
        try:
            planned = plan(doubt)
        except SetupError:
            raise refusal from None
        logger.warning("only the download will show whether this estimate holds: %s", refusal)
        return planned


def needs_download(checkpoints: Checkpoints) -> bool:
    return any(map(is_outline, filter(None, checkpoints)))


def with_more_memory(machine: Machine, extra_bytes: int) -> Machine:
    return replace(
        machine,
        memory_total_bytes=machine.memory_total_bytes + extra_bytes,
        memory_available_bytes=machine.memory_available_bytes + extra_bytes,
    )


def try_plan(arrangement: Arrangement, extra_bytes: int = 0) -> Limits:
    """Plans without warnings, as if each host and GPU had that much more memory."""
    hosts = tuple(
        (replace(host, machine=with_more_memory(host.machine, extra_bytes)), ranks)
        for host, ranks in arrangement.host_ranks
    )
    gpus = tuple(
        replace(
            gpu, total_bytes=gpu.total_bytes + extra_bytes, free_bytes=gpu.free_bytes + extra_bytes
        )
        for gpu in arrangement.gpus
    )
    with without_warnings():
        return plan_arranged(replace(arrangement, host_ranks=hosts, gpus=gpus), None)[0].limits


@contextmanager
def without_warnings() -> Iterator[None]:
    """For a plan that is only tried."""
    package = logging.getLogger(__package__)
    level = package.level
    package.setLevel(logging.ERROR)
    try:
        yield
    finally:
        package.setLevel(level)


def _preflight(
    options: EngineOptions, machine: Machine, progress: Progress, check: TargetCheck | None
) -> Checkpoints:
    target = outline_target(options, progress)
    if target.is_guessed and options.draft == MTP and not target.mtp_head:
        # Its files may hold a head that the config does not count.
        options = replace(options, draft=AUTO, draft_quantize="auto")
    checkpoints = target, outline_drafter(options, target, progress)
    if needs_download(checkpoints):
        check_servable(*checkpoints)
        with without_warnings():
            arrangement = arrange(options, [Host("", "", machine, *checkpoints)])
        plan_outlines(checkpoints, options.replicas, partial(try_plan, arrangement))
        if check:
            check(target)
    return checkpoints
