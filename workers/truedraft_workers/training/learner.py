"""One worker's copy of the drafter. All copies take the same steps, from the sum of gradients."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from truedraft_workers.checkpoint.shapes import EMBEDDING, LM_HEAD
from truedraft_workers.errors import SetupError
from truedraft_workers.ops import kernel_sets
from truedraft_workers.training import lessons, start
from truedraft_workers.training.answers import read_answer
from truedraft_workers.training.blocks import lay_out
from truedraft_workers.training.evaluation import count_rounds
from truedraft_workers.training.job import Job, Seat, Shard, shard_path
from truedraft_workers.training.loss import block_loss, sampling_odds
from truedraft_workers.training.network import Network
from truedraft_workers.training.optimizer import Optimizer
from truedraft_workers.training.tensor_files import read_tensors

_SURVEYED_ANSWERS = 256
_PASS_ROWS = {"cpu": 1024, "cuda": 8192}
_STEP_ROWS = (4, 12)
"""In hidden sizes, at first and at last. Muon's own work is that of about four."""

_GROWING_STEPS = 600
_LEAST_BF16_SIZE = 256


class Learner:
    def __init__(
        self,
        job: Job,
        seat: Seat,
        device: torch.device,
        folder: Path,
        add_up: Callable[[Tensor], None],
    ) -> None:
        """`add_up` replaces a tensor by its sum over the workers."""
        self._job, self._seat, self._device = job, seat, device
        self._folder, self._add_up = folder, add_up
        self._dtype = torch.bfloat16 if _bf16_pays(device, job) else torch.float32
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(job.seed)
            self.network = Network(job.design.config, job.design.dflash).to(device)
        self._optimizer = Optimizer(self.network, self._dtype)
        self._odds = torch.ones(job.target.config.vocab_size, device=device)
        self._embedding = self._head = self._frozen(EMBEDDING)
        if LM_HEAD in job.target.tensors:
            self._head = self._frozen(LM_HEAD)
        if (multiplier := job.target.stack.logit_multiplier) != 1:
            self._head = self._head * multiplier

    def begin(self, shards: Sequence[Shard]) -> None:
        job = self._job
        answers = lessons.random_answers(self._folder, shards, random.Random(job.seed))
        counts, tap_scale = start.survey(
            itertools.islice(answers, _SURVEYED_ANSWERS), job.target.config.vocab_size
        )
        self._odds.copy_(sampling_odds(counts))
        if job.init:
            start.start_from(self.network, tap_scale.to(self._device), job.init)
        else:
            start.start_afresh(self.network, tap_scale.to(self._device), job.target)

    def state(self) -> dict[str, Tensor]:
        """All that a resumed run needs. These are the tensors in use, not copies."""
        return self.network.state_dict() | self._optimizer.state | {"odds": self._odds}

    def restore(self, path: Path) -> None:
        for name, tensor in self.state().items():
            saved = read_tensors(path, [name])[name]
            if saved.shape != tensor.shape:
                raise SetupError(f"{name} in {path} does not have this drafter's shape")
            tensor.copy_(saved)

    def step(self, number: int, rate: float, shards: Sequence[Shard]) -> float:
        """Steps count from 1. Gives the loss of an average block."""
        rng = random.Random(f"{self._job.seed} {number} {self._seat.index}")
        answers = lessons.random_answers(self._folder, shards, rng)
        dflash = self.network.dflash
        totals = torch.zeros(2, device=self._device)
        for rows in self._passes(number):
            drafts = lessons.choose_drafts(dflash.most_drafts, rng)
            picked = lessons.pick_anchors(answers, rows, drafts, rng)
            blocks = lay_out(picked, dflash, drafts, self._device)
            generator = torch.Generator().manual_seed(rng.getrandbits(63))
            dice = torch.rand(len(self._odds), generator=generator).to(self._device)
            with self._precision():
                loss = block_loss(
                    self.network, blocks, self._embedding, self._head, self._odds, dice
                )
            loss.backward()
            totals[0] += loss.detach()
            totals[1] += len(blocks.tokens)
        parameters = list(self.network.parameters())
        for tensor in (totals, *(each.grad for each in parameters if each.grad is not None)):
            self._add_up(tensor)
        # The gradient of a sum is always far above 1, so this gives every step the same say.
        if not math.isfinite(torch.nn.utils.clip_grad_norm_(parameters, 1.0)):
            raise SetupError(
                f"training diverged at step {number}; try a lower --learning-rate and a new --out"
            )
        self._optimizer.step(number, rate)
        return float(totals[0] / totals[1])

    def evaluate(self, shards: Sequence[Shard]) -> tuple[int, int]:
        """The tokens and rounds of this worker's share of the answers."""
        # Hosts with different processors round differently, so their copies drift apart.
        for parameter in self.network.parameters():
            self._add_up(parameter.data.zero_() if self._seat.index else parameter.data)
        places = [(shard.number, index) for shard in shards for index in range(shard.answers)]
        tokens = rounds = 0
        for number, index in places[self._seat.index :: self._seat.size]:
            answer = read_answer(shard_path(self._folder, number), index)
            with self._precision():
                rounds += count_rounds(self.network, answer, self._embedding, self._head)
            tokens += len(answer.anchors)
        return tokens, rounds

    def _passes(self, number: int) -> list[int]:
        """The rows of each of this worker's passes. Early steps gain little from many."""
        first, last = _STEP_ROWS
        sizes = first + (last - first) * min(1, number / _GROWING_STEPS)
        rows = int(sizes * self.network.config.hidden_size / self._seat.size)
        count = max(1, round(rows / _PASS_ROWS[self._device.type]))
        return [max(64, rows // count // 64 * 64)] * count

    def _precision(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, self._dtype == torch.bfloat16)

    def _frozen(self, name: str) -> Tensor:
        return start.read_weight(self._job.target, name).to(self._device, self._dtype)


def _bf16_pays(device: torch.device, job: Job) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    has_instructions = kernel_sets.choose(job.isa) in ("avx512bf16", "amx")
    return has_instructions and job.design.config.hidden_size >= _LEAST_BF16_SIZE
