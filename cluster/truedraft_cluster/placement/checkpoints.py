"""Opens the target and the drafter that the options name, and compares hosts' copies of them."""

from dataclasses import replace
from functools import partial
from typing import Protocol

from truedraft_cluster.config import AUTO, LOOKUP, MTP, EngineOptions
from truedraft_cluster.placement.machine import Host
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.loader.checkpoint import ANY_CONTEXT, open_adapter, open_checkpoint
from truedraft_workers.loader.drafter_tensors import without_copies
from truedraft_workers.loader.fingerprint import difference, with_digests
from truedraft_workers.loader.sources import commit_of, exact_mmproj, exact_name
from truedraft_workers.utils.startup import Progress, SetupError

Checkpoints = tuple[Checkpoint, Checkpoint | None]
"""The target and the drafter."""


class Opener(Protocol):
    def __call__(self, name: str, revision: str | None, *, as_drafter: bool) -> Checkpoint: ...


def open_drafter(options: EngineOptions, target: Checkpoint, opener: Opener) -> Checkpoint | None:
    """Returns None for a drafter without weights of its own."""
    if options.draft_checkpoint is not None:
        draft = opener(options.draft_checkpoint, options.draft_revision, as_drafter=True)
        return without_copies(draft, target)
    if options.draft == MTP and target.mtp_head is None:
        raise SetupError(
            f"--draft mtp needs an MTP head, and the weights of {target.name} hold none "
            "(transformers leaves it out when it saves a model); use another --draft"
        )
    return target.mtp_head if options.draft in (AUTO, MTP) else None


def with_drafter_chosen(options: EngineOptions, draft: Checkpoint | None) -> EngineOptions:
    """Resolves `--draft auto`."""
    return replace(options, draft=MTP if draft else LOOKUP) if options.draft == AUTO else options


def open_checkpoints(options: EngineOptions, progress: Progress) -> Checkpoints:
    lora = open_adapter(options.lora, options.lora_revision, progress)
    opener = partial(
        open_checkpoint, progress=progress, needed_context=options.context_length or ANY_CONTEXT
    )
    target = opener(options.model, options.revision, lora=lora, mmproj=options.mmproj)
    target = with_image_limit(target, options)
    return target, open_drafter(options, target, opener)


def with_image_limit(target: Checkpoint, options: EngineOptions) -> Checkpoint:
    if not (vision := target.vision):
        return target
    processing = vision.processing.limited(options.max_image_tokens)
    return replace(target, vision=replace(vision, processing=processing))


def hash_checkpoints(checkpoints: Checkpoints, progress: Progress) -> Checkpoints:
    target, draft = checkpoints
    return with_digests(target, progress), draft and with_digests(draft, progress)


def pin_revisions(options: EngineOptions, own: Checkpoints) -> EngineOptions:
    """Pins the commits and GGUF files that the server holds: a branch may move before a host joins.

    It pins the choice of drafter too, since only some hosts' copies may have an MTP head.
    """
    target, draft = own
    options = with_drafter_chosen(options, draft)
    if draft and options.draft_checkpoint is not None:
        name, commit = exact_name(draft)
        options = replace(options, draft=name, draft_revision=commit)
    if adapter := target.adapter:
        options = replace(options, lora_revision=commit_of(adapter.name, adapter.folder))
    name, commit = exact_name(target)
    if commit:
        options = replace(options, mmproj=exact_mmproj(target, options.mmproj))
    return replace(options, model=name, revision=commit)


def check_same_checkpoints(host: Host, own: Host) -> None:
    if bool(host.draft) != bool(own.draft):
        raise SetupError(
            f"host {host.address} holds another {host.target.name} than the server started with: "
            "only one of them has an MTP head"
        )
    if bool(host.target.vision) != bool(own.target.vision):
        why = (own if host.target.vision else host).target.why_no_vision
        raise SetupError(
            f"host {host.address} holds another {host.target.name} than the server started with: "
            f"one of them takes no images, since {why}"
        )
    for theirs, ours in ((host.target, own.target), (host.draft, own.draft)):
        if theirs and ours and (how := difference(theirs.digests, ours.digests)):
            name = f"{theirs.name} or {theirs.adapter.name}" if theirs.adapter else theirs.name
            raise SetupError(
                f"host {host.address} holds another {name} than the server started with: " + how
            )
