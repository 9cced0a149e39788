"""A training worker: it answers its share of the prompts, and learns from everybody's answers."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truedraft_workers.distributed.communicator import GroupBrokenError
from truedraft_workers.distributed.rendezvous import connect_by_store
from truedraft_workers.loader.fingerprint import unchanged
from truedraft_workers.training.data import Answer, write_answers, write_tensors
from truedraft_workers.training.generation import Answerer
from truedraft_workers.training.job import (
    Device,
    Harvest,
    Job,
    Question,
    Seat,
    Shard,
    shard_path,
    stop_path,
)
from truedraft_workers.training.trainer import Learner
from truedraft_workers.utils.startup import SetupError


class Worker:
    """All workers of a run are constructed at the same time, and get the same calls in order."""

    def __init__(self, job: Job, seat: Seat, folder: Path) -> None:
        self._job, self._index, self._folder = job, seat.index, folder
        device = torch.device("cpu")
        if job.on_gpu and uses_gpu("cuda", job.workers):
            device = torch.device("cuda", seat.index % job.workers)
        self._others: Any = None  # torch's annotations lack `allreduce`.
        if seat.store:
            self._others = connect_by_store(seat.store, seat.address, seat.index, range(seat.size))
        self._threads_before = torch.get_num_threads()
        torch.set_num_threads(len(job.cores.ids))
        self._answerer: Answerer | None = None
        with unchanged(job.target):
            self._learner = Learner(job, seat, device, folder, self._add_up)

    def start_answering(self) -> None:
        """Loads the target's layers, unless they are loaded."""
        job = self._job
        if self._answerer is None:
            with unchanged(job.target):
                taps = job.design.dflash.taps
                self._answerer = Answerer(job.target, taps, job.limits, job.cores, job.isa)

    def answer(
        self,
        questions: Sequence[Sequence[Question]],
        seconds: float,
        most_bytes: int,
        is_last: bool,
        first_number: int,
    ) -> Harvest:
        """There is a list of new questions, and two numbers for shards, for each worker."""
        self.start_answering()
        assert self._answerer
        self._answerer.ask(questions[self._index])
        deadline, stop = time.monotonic() + seconds, stop_path(self._folder)
        ended = self._answerer.work(
            lambda: time.monotonic() >= deadline or stop.exists(), most_bytes
        )
        if is_last and time.monotonic() >= deadline:
            ended |= self._answerer.cut_short()
        shards = []
        for held_out in (False, True):
            kept = [a for asked, a in ended.items() if asked.held_out == held_out and a.anchors]
            if kept:
                shards.append(
                    self._store(kept, first_number + 2 * self._index + held_out, held_out)
                )
        return Harvest(tuple(question.index for question in ended), tuple(shards))

    def stop_answering(self) -> None:
        """Frees the target's layers."""
        self._answerer = None

    def begin(self, shards: Sequence[Shard]) -> None:
        with unchanged(self._job.init or self._job.target):
            self._learner.begin(shards)

    def restore(self, path: Path) -> None:
        self._learner.restore(path)

    def step(self, number: int, rate: float, shards: Sequence[Shard]) -> float:
        return self._learner.step(number, rate, shards)

    def evaluate(self, shards: Sequence[Shard]) -> tuple[int, int]:
        return self._learner.evaluate(shards)

    def save(self, path: Path) -> None:
        if self._index == 0:
            write_tensors(path, self._learner.state())

    def publish(self, path: Path) -> None:
        if self._index == 0:
            write_tensors(path, self._learner.network.published(), scratch=self._folder)

    def close(self) -> None:
        self._answerer = self._others = None
        torch.set_num_threads(self._threads_before)

    def _store(self, answers: list[Answer], number: int, held_out: bool) -> Shard:
        path = shard_path(self._folder, number)
        write_answers(path, answers)
        tokens = sum(len(answer.choices) for answer in answers)
        return Shard(number, held_out, len(answers), tokens, path.stat().st_size)

    def _add_up(self, tensor: Tensor) -> None:
        if self._others:
            on_cpu = tensor.cpu()
            try:
                self._others.allreduce([on_cpu]).wait()
            except RuntimeError as error:
                raise GroupBrokenError(str(error)) from error
            tensor.copy_(on_cpu)


def uses_gpu(device: Device, workers: int) -> bool:
    gpus = torch.cuda.device_count()
    if device == "cpu" or (device == "auto" and not gpus):
        return False
    if not gpus:
        raise SetupError("--device cuda needs a GPU, and torch finds none")
    if workers > gpus:
        raise SetupError(f"--workers {workers} needs a GPU for each, and torch finds {gpus}")
    return True
