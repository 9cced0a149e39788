"""One worker's copy of the drafter. All copies take the same steps, from the sum of gradients."""

import itertools
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truedraft_workers.distributed.communicator import GroupBrokenError
from truedraft_workers.distributed.rendezvous import connect_by_store
from truedraft_workers.loader.fingerprint import unchanged
from truedraft_workers.loader.shapes import EMBEDDING, LM_HEAD
from truedraft_workers.ops import kernel_sets
from truedraft_workers.training import data
from truedraft_workers.training.drafter_config import as_served
from truedraft_workers.training.job import Device, Job, Shard, WorkerContext, shard_path
from truedraft_workers.training.loss import block_loss, count_rounds, inclusion_probabilities
from truedraft_workers.training.model import DraftModel, init_weights, load_weights, read_weight
from truedraft_workers.utils.startup import SetupError

_STATISTICS_SAMPLES = 256
_MICRO_BATCH_ROWS = {"cpu": 1024, "cuda": 8192}
_STEP_ROWS = (4, 12)
"""The rows of the first and of late steps, in hidden sizes. Muon itself costs about four."""

_GROWING_STEPS = 600
_MIN_BF16_HIDDEN_SIZE = 256

_MOMENTUM = 0.9
_SQUARES_MOMENTUM = 0.99
_WEIGHT_DECAY = 0.1
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_ADAM_LR_SCALE = 3.0


class Optimizer:
    """Muon for the layers' matrices, and Adam for the rest.

    Torch's own Muon always computes in bf16, which is very slow on a CPU without such instructions.
    """

    def __init__(self, model: DraftModel, dtype: torch.dtype) -> None:
        self._parameters = dict(model.named_parameters())
        self._dtype = dtype
        self.state: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            self.state[f"mean.{name}"] = torch.zeros_like(parameter)
            if parameter.ndim == 1 or "_head." in name:
                self.state[f"square.{name}"] = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, number: int, lr: float) -> None:
        """Steps count from 1. It uses up the gradients."""
        for name, parameter in self._parameters.items():
            gradient, parameter.grad = parameter.grad, None
            assert gradient is not None
            mean = self.state[f"mean.{name}"].lerp_(gradient, 1 - _MOMENTUM)
            if (square := self.state.get(f"square.{name}")) is not None:
                square.lerp_(gradient.square_(), 1 - _SQUARES_MOMENTUM)
                unbiased = (1 - _SQUARES_MOMENTUM**number) ** 0.5 / (1 - _MOMENTUM**number)
                parameter.addcdiv_(
                    mean, square.sqrt().add_(1e-12), value=-_ADAM_LR_SCALE * lr * unbiased
                )
            else:
                update = _orthogonalize(gradient.lerp_(mean, _MOMENTUM), self._dtype)
                # This makes its elements about as large as Adam's.
                size = 0.2 * max(parameter.shape) ** 0.5
                parameter.mul_(1 - lr * _WEIGHT_DECAY).add_(update, alpha=-lr * size)


def _orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The same directions, with every singular value near 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.div(matrix.norm() + 1e-20).to(dtype)
    x = x.T.contiguous() if is_tall else x
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


class Trainer:
    """All trainers of a run are constructed at the same time, and get the same calls in order."""

    def __init__(self, job: Job, context: WorkerContext, folder: Path) -> None:
        self._job, self._context, self._folder = job, context, folder
        self._device = torch.device("cpu")
        if job.on_gpu and uses_gpu("cuda", job.workers):
            self._device = torch.device("cuda", context.rank % job.workers)
        self._process_group: Any = None  # torch's annotations lack `allreduce`.
        if context.store:
            ranks = range(context.world_size)
            self._process_group = connect_by_store(
                context.store, context.address, context.rank, ranks
            )
        self._dtype = torch.bfloat16 if _bf16_is_faster(self._device, job) else torch.float32
        dflash = as_served(job.drafter.dflash, job.target)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(job.seed)
            self.model = DraftModel(job.drafter.config, dflash).to(self._device)
        self._optimizer = Optimizer(self.model, self._dtype)
        self._inclusion = torch.ones(job.target.config.vocab_size, device=self._device)
        with unchanged(job.target):
            self._embedding = self._head = self._frozen(EMBEDDING)
            if LM_HEAD in job.target.tensors:
                self._head = self._frozen(LM_HEAD)
        if (multiplier := job.target.stack.logit_multiplier) != 1:
            self._head = self._head * multiplier

    def initialize(self, shards: Sequence[Shard]) -> None:
        """Sets the weights that a new run starts from."""
        job = self._job
        samples = data.random_samples(self._folder, shards, random.Random(job.seed))
        counts, tap_scale = data.sample_statistics(
            itertools.islice(samples, _STATISTICS_SAMPLES), job.target.config.vocab_size
        )
        self._inclusion.copy_(inclusion_probabilities(counts))
        start = job.init or job.target
        set_weights = load_weights if job.init else init_weights
        with unchanged(start):
            set_weights(self.model, tap_scale.to(self._device), start)

    def state_dict(self) -> dict[str, Tensor]:
        """All that a resumed run needs, by its stored name. The tensors are not copies."""
        return self.model.state_dict() | self._optimizer.state | {"odds": self._inclusion}

    def save_checkpoint(self, path: Path) -> None:
        if self._context.rank == 0:
            data.write_tensors(path, self.state_dict())

    def load_checkpoint(self, path: Path) -> None:
        for name, tensor in self.state_dict().items():
            saved = data.read_tensors(path, [name])[name]
            if saved.shape != tensor.shape:
                raise SetupError(f"{name} in {path} does not have this drafter's shape")
            tensor.copy_(saved)

    def export(self, path: Path) -> None:
        """Writes the weights as `serve --draft` reads them."""
        if self._context.rank == 0:
            data.write_tensors(path, self.model.export_weights(), scratch=self._folder)

    def step(self, number: int, lr: float, shards: Sequence[Shard]) -> float:
        """Steps count from 1. Returns the loss of an average block."""
        rng = random.Random(f"{self._job.seed} {number} {self._context.rank}")
        samples = data.random_samples(self._folder, shards, rng)
        dflash = self.model.dflash
        totals = torch.zeros(2, device=self._device)
        for rows in self._micro_batches(number):
            drafts = data.choose_drafts(dflash.most_drafts, rng)
            picked = data.pick_anchors(samples, rows, drafts, rng)
            batch = data.collate(picked, dflash, drafts, self._device)
            generator = torch.Generator().manual_seed(rng.getrandbits(63))
            uniforms = torch.rand(len(self._inclusion), generator=generator).to(self._device)
            with self._autocast():
                loss = block_loss(
                    self.model, batch, self._embedding, self._head, self._inclusion, uniforms
                )
            loss.backward()
            totals[0] += loss.detach()
            totals[1] += len(batch.tokens)
        parameters = list(self.model.parameters())
        for tensor in (totals, *(each.grad for each in parameters if each.grad is not None)):
            self._all_reduce(tensor)
        # The gradient of a sum is always far above 1, so clipping gives every step the same weight.
        if not math.isfinite(torch.nn.utils.clip_grad_norm_(parameters, 1.0)):
            raise SetupError(
                f"training diverged at step {number}; try a lower --learning-rate and a new --out"
            )
        self._optimizer.step(number, lr)
        return float(totals[0] / totals[1])

    def evaluate(self, shards: Sequence[Shard]) -> tuple[int, int]:
        """The tokens and rounds of this worker's share of the samples."""
        # Hosts with different processors round differently, so their copies drift apart.
        for parameter in self.model.parameters():
            self._all_reduce(parameter.data.zero_() if self._context.rank else parameter.data)
        places = [(shard.number, index) for shard in shards for index in range(shard.answers)]
        tokens = rounds = 0
        for number, index in places[self._context.rank :: self._context.world_size]:
            sample = data.read_sample(shard_path(self._folder, number), index)
            with self._autocast():
                rounds += count_rounds(self.model, sample, self._embedding, self._head)
            tokens += len(sample.anchors)
        return tokens, rounds

    def _micro_batches(self, number: int) -> list[int]:
        """The rows in each of this worker's micro-batches. Early steps gain little from many."""
        first, last = _STEP_ROWS
        sizes = first + (last - first) * min(1, number / _GROWING_STEPS)
        rows = int(sizes * self.model.config.hidden_size / self._context.world_size)
        count = max(1, round(rows / _MICRO_BATCH_ROWS[self._device.type]))
        return [max(64, rows // count // 64 * 64)] * count

    def _all_reduce(self, tensor: Tensor) -> None:
        if self._process_group:
            on_cpu = tensor.cpu()
            try:
                self._process_group.allreduce([on_cpu]).wait()
            except RuntimeError as error:
                raise GroupBrokenError(str(error)) from error
            tensor.copy_(on_cpu)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, self._dtype == torch.bfloat16)

    def _frozen(self, name: str) -> Tensor:
        return read_weight(self._job.target, name).to(self._device, self._dtype)


def uses_gpu(device: Device, workers: int) -> bool:
    gpus = torch.cuda.device_count()
    if device == "cpu" or (device == "auto" and not gpus):
        return False
    if not gpus:
        raise SetupError("--device cuda needs a GPU, and torch finds none")
    if workers > gpus:
        raise SetupError(f"--workers {workers} needs a GPU for each, and torch finds {gpus}")
    return True


def _bf16_is_faster(device: torch.device, job: Job) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    has_instructions = kernel_sets.choose(job.isa) in ("avx512bf16", "amx")
    return has_instructions and job.drafter.config.hidden_size >= _MIN_BF16_HIDDEN_SIZE
