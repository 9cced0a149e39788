"""Turns a user's options into the workers' job on one host."""

import math

from truedraft_cluster.placement.machine import Host
from truedraft_cluster.placement.memory import gigabytes
from truedraft_cluster.training.options import TrainingOptions
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.loader.shapes import drafter_shapes
from truedraft_workers.ops import kernel_sets
from truedraft_workers.protocol.plan import pages_for
from truedraft_workers.protocol.rank_config import Cores, Limits
from truedraft_workers.training.job import DrafterConfig, Job
from truedraft_workers.utils.startup import SetupError

_SEQUENCES = 64
_PREFILL_TOKENS = 128
_MAX_PROMPT_TOKENS = 4096
_BYTES_PER_PARAMETER = 16


def plan_job(options: TrainingOptions, host: Host, drafter: DrafterConfig, on_gpu: bool) -> Job:
    isa = kernel_sets.forced()
    target, init, machine = host.target, host.draft, host.machine
    threads = options.threads or max(1, machine.compute_cores // options.workers)
    # Torch's threads would inherit a pinned thread's one core.
    crowded = threads * options.workers > machine.compute_cores
    cores = Cores((machine.cores[0],) * threads, shared=crowded, roam=machine.cores)
    limits = _limits(options, host, drafter, on_gpu)
    return Job(target, init, drafter, options.seed, limits, cores, on_gpu, isa, options.workers)


def default_learning_rate(job: Job) -> float:
    """The published 6e-4 at a hidden size of 4096. Narrower networks take more."""
    return min(0.015, 2.4 / job.drafter.config.hidden_size) / (3 if job.init else 1)


def _limits(options: TrainingOptions, host: Host, drafter: DrafterConfig, on_gpu: bool) -> Limits:
    target, machine = host.target, host.machine
    config = target.config
    context_length = min(config.max_position_embeddings, _MAX_PROMPT_TOKENS + options.max_tokens)
    footprint = target.stack.footprint("bf16")
    token_bytes = (footprint.page + footprint.window_page) // PAGE_TOKENS
    token_bytes += 2 * config.hidden_size * drafter.dflash.tap_count
    page_bytes, min_pages = token_bytes * PAGE_TOKENS, pages_for(context_length)
    parameters = sum(map(math.prod, drafter_shapes(drafter.config, drafter.dflash).values()))
    frozen = 2 * config.vocab_size * config.hidden_size
    training = 0 if on_gpu else _BYTES_PER_PARAMETER * parameters + 4 * frozen
    worker_bytes = target.weight_bytes + training + min_pages * page_bytes + footprint.state
    spare = machine.memory_available_bytes // options.workers - worker_bytes
    if spare < 0:
        raise SetupError(
            f"training needs {gigabytes(worker_bytes * options.workers)} of memory with --workers "
            f"{options.workers}, and {host.name} has {gigabytes(machine.memory_available_bytes)}"
        )
    pages = min(min_pages * _SEQUENCES, min_pages + spare // 4 // page_bytes)
    sequences = (
        min(_SEQUENCES, 1 + spare // 4 // footprint.state) if footprint.state else _SEQUENCES
    )
    states = sequences if target.stack.is_recurrent else 0
    return Limits(context_length, sequences, 0, _PREFILL_TOKENS, pages, states=states)
