"""Trains a drafter, or resumes the run that its folder holds."""

import logging
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

from truedraft_cluster.frontend.chat_template import load_chat_tokenizer
from truedraft_cluster.frontend.tokenizer import PromptEncoder
from truedraft_cluster.placement.checkpoints import Checkpoints, hash_checkpoints
from truedraft_cluster.placement.machine import Host, inspect_machine
from truedraft_cluster.placement.preflight import needs_download, plan_outlines, with_more_memory
from truedraft_cluster.runtime import environment
from truedraft_cluster.training import version_1
from truedraft_cluster.training.dataset import Dataset, PromptSet, RawPrompts
from truedraft_cluster.training.loop import TrainingLoop
from truedraft_cluster.training.options import FREE_TO_CHANGE, TrainingOptions
from truedraft_cluster.training.plan import plan_job
from truedraft_cluster.training.state import VERSION, Evaluation, OutputDir, Settings, TrainerState
from truedraft_cluster.training.worker_group import start_worker_group
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.drafter import OwnVocabulary
from truedraft_workers.loader.checkpoint import (
    ANY_CONTEXT,
    open_adapter,
    open_checkpoint,
    outline_checkpoint,
)
from truedraft_workers.loader.drafter_tensors import without_copies
from truedraft_workers.loader.filenames import CONFIG_FILE, TOKENIZER_FILE
from truedraft_workers.loader.fingerprint import digest_of
from truedraft_workers.loader.pairs import check_pair
from truedraft_workers.loader.vision import TEXT_ONLY
from truedraft_workers.training.drafter_config import drafter_config_from, new_drafter_config
from truedraft_workers.training.job import Job
from truedraft_workers.training.trainer import uses_gpu
from truedraft_workers.utils.startup import Progress, SetupError, no_progress

_DISK_BYTES = 32 << 30

logger = logging.getLogger(__name__)


def prepare(
    options: TrainingOptions, raw_prompts: RawPrompts, progress: Progress = no_progress
) -> tuple[Job, PromptSet]:
    """Downloads and checks the inputs, and writes nothing to the folder. Raises `SetupError`."""
    OutputDir(options.out).read()
    if options.ray_address is not None:
        environment.parse_address("--ray-address", options.ray_address)
        environment.read_token()
    on_gpu = uses_gpu(options.device, options.workers)
    lora = open_adapter(options.lora, options.lora_revision, progress)

    def open_both(opener: Callable[..., Checkpoint]) -> Checkpoints:
        target = opener(
            options.model,
            options.revision,
            progress,
            lora=lora,
            needed_context=ANY_CONTEXT,
            mmproj=TEXT_ONLY,
        )
        if options.init is None:
            return target, None
        return target, without_copies(opener(options.init, None, progress, as_drafter=True), target)

    if needs_download(checkpoints := open_both(outline_checkpoint)):
        _plan(options, raw_prompts, checkpoints, on_gpu)
        checkpoints = open_both(open_checkpoint)
    job, prompts = _plan(options, raw_prompts, checkpoints, on_gpu)
    target, init = hash_checkpoints(checkpoints, progress)
    return replace(job, target=target, init=init), prompts


def _plan(
    options: TrainingOptions, raw_prompts: RawPrompts, checkpoints: Checkpoints, on_gpu: bool
) -> tuple[Job, PromptSet]:
    """Takes outlines too, and then refuses only what the real checkpoints could not change."""
    (target, init), are_outlines = checkpoints, needs_download(checkpoints)
    check_pair(target, init)
    tokenizer = load_chat_tokenizer(target)
    if init:
        drafter = drafter_config_from(
            target, _sharing_vocabulary(init) if are_outlines else init, options.kind
        )
    else:
        dspark = options.kind == "dspark"
        drafter = new_drafter_config(target, tokenizer, dspark, options.width, options.layers)

    def plan(extra_bytes: int) -> Job:
        machine = with_more_memory(inspect_machine(), extra_bytes)
        return plan_job(options, Host("", "", machine, target, init), drafter, on_gpu)

    job = plan_outlines(checkpoints, options.workers, plan) if are_outlines else plan(0)
    context = job.limits.context_length
    encoder = PromptEncoder(tokenizer, target.config.vocab_size, context)
    prompts = PromptSet(
        raw_prompts, encoder, options.raw, options.max_tokens, context, options.seed
    )
    return job, prompts


def _sharing_vocabulary(init: Checkpoint) -> Checkpoint:
    """Only their values would show that its embedding and LM head are not copies."""
    if not init.drafter or init.drafter.vocabulary.reduced_size:
        return init
    return replace(init, drafter=replace(init.drafter, vocabulary=OwnVocabulary()))


def train(
    options: TrainingOptions,
    job: Job,
    prompts: PromptSet,
    report: Callable[[str], None],
    started_at: float,
    clock: Callable[[], float] = time.monotonic,
) -> Evaluation:
    """Returns the evaluation of the drafter that the folder then holds. Raises `SetupError`."""
    folder = OutputDir(options.out.absolute())
    settings = _settings(options, job, prompts)
    with folder.locked(settings, job.drafter, partial(_migrate, job)) as state:
        job = replace(job, drafter=state.design)
        disk_bytes = 0 if state.finished else _disk_bytes(options, folder, state)
        spent = state.seconds
        folder.commit(state)
        if state.finished:
            report(f"The run in {options.out} has already ended")
        else:
            if spent:
                report(f"Resuming at step {state.saved_step or 0:,}, after {spent / 60:.1f} min")

            def seconds() -> float:
                return spent + clock() - started_at

            with start_worker_group(options, job, folder.work) as workers:
                report(_describe(job, workers.size))
                state.loading_seconds += seconds() - spent
                budget = 60 * options.minutes
                dataset = Dataset(workers, job, prompts, folder, state, budget, disk_bytes)
                TrainingLoop(options, job, workers, dataset, folder, state, seconds, report).run()
        if prompts.skipped:
            logger.warning("%d of the prompts were skipped", prompts.skipped)
        assert state.best is not None
        return state.best


def _settings(options: TrainingOptions, job: Job, prompts: PromptSet) -> Settings:
    values = asdict(options) | {
        "model": _identity(job.target),
        "init": _identity(job.init) if job.init else None,
        "kind": job.drafter.dflash.kind,
        "prompts": prompts.digest,
    }
    return {
        f"--{name.replace('_', '-')}": value
        for name, value in values.items()
        if name not in FREE_TO_CHANGE
    }


def _identity(checkpoint: Checkpoint) -> str:
    """Leaves out the end tokens and the chat template, which do not outdate stored samples."""
    parts = (CONFIG_FILE, TOKENIZER_FILE, *checkpoint.tensors)
    return digest_of({part: checkpoint.digests.get(part) for part in parts})


def _migrate(job: Job, state: TrainerState) -> None:
    """Updates the stored identities that match the job. Any other stays, and is then refused."""
    if state.version == 1:
        for flag, checkpoint in (("--model", job.target), ("--init", job.init)):
            if checkpoint and state.settings.get(flag) == version_1.identity(checkpoint):
                state.settings[flag] = _identity(checkpoint)
    state.version = VERSION


def _disk_bytes(options: TrainingOptions, folder: OutputDir, state: TrainerState) -> int:
    room = shutil.disk_usage(folder.work).free + sum(shard.size_bytes for shard in state.shards)
    if options.disk_gib is None:
        return min(_DISK_BYTES, room // 2)
    if options.disk_gib * 2**30 > room:
        raise SetupError(
            f"--disk-gib {options.disk_gib:g} is more than the {room / 2**30:.1f} GiB "
            f"that are free for {options.out}"
        )
    return int(options.disk_gib * 2**30)


def _describe(job: Job, workers: int) -> str:
    config, dflash = job.drafter.config, job.drafter.dflash
    name = "DSpark" if dflash.kind == "dspark" else "DFlash"
    device = "cuda" if job.on_gpu else "cpu"
    return (
        f"Training a {name} drafter for {job.target.name} (layers: {config.num_hidden_layers}, "
        f"width: {dflash.most_drafts}, device: {device}, workers: {workers})"
    )
