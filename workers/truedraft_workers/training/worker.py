"""A training worker: it generates its share of the samples, and trains on those of all workers."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch

from truedraft_workers.loader.fingerprint import unchanged
from truedraft_workers.training.data import Sample, write_samples
from truedraft_workers.training.generation import SampleGenerator
from truedraft_workers.training.job import (
    GenerationResult,
    Job,
    Prompt,
    Shard,
    WorkerContext,
    shard_path,
    stop_path,
)
from truedraft_workers.training.trainer import Trainer


class Worker(Trainer):
    def __init__(self, job: Job, context: WorkerContext, folder: Path) -> None:
        self._threads_before = torch.get_num_threads()
        torch.set_num_threads(len(job.cores.ids))
        super().__init__(job, context, folder)
        self._generator: SampleGenerator | None = None

    def load_target(self) -> None:
        """Loads the target's layers, unless they are loaded."""
        job = self._job
        if self._generator is None:
            with unchanged(job.target):
                taps = job.drafter.dflash.taps
                self._generator = SampleGenerator(job.target, taps, job.limits, job.cores, job.isa)

    def unload_target(self) -> None:
        self._generator = None

    def generate(
        self,
        prompts: Sequence[Sequence[Prompt]],
        seconds: float,
        max_bytes: int,
        is_last: bool,
        first_shard: int,
    ) -> GenerationResult:
        """Each worker has its own list in `prompts`, and two shard numbers from `first_shard`."""
        assert self._generator, "load_target comes first"
        rank = self._context.rank
        self._generator.add_prompts(prompts[rank])
        deadline, stop = time.monotonic() + seconds, stop_path(self._folder)
        finished = self._generator.generate(
            lambda: time.monotonic() >= deadline or stop.exists(), max_bytes
        )
        if is_last and time.monotonic() >= deadline:
            finished |= self._generator.truncate()
        shards = []
        for held_out in (False, True):
            kept = [
                s for prompt, s in finished.items() if prompt.held_out == held_out and s.anchors
            ]
            if kept:
                shards.append(self._write_shard(kept, first_shard + 2 * rank + held_out, held_out))
        return GenerationResult(tuple(prompt.index for prompt in finished), tuple(shards))

    def close(self) -> None:
        self._generator = self._process_group = None
        torch.set_num_threads(self._threads_before)

    def _write_shard(self, samples: list[Sample], number: int, held_out: bool) -> Shard:
        path = shard_path(self._folder, number)
        write_samples(path, samples)
        tokens = sum(len(sample.choices) for sample in samples)
        return Shard(number, held_out, len(samples), tokens, path.stat().st_size)
