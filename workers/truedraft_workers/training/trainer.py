"""One worker's copy of the drafter. All copies take the same steps, from the sum of gradients.

Cross-entropy against the target's choices, over a sample of the vocabulary.

Muon for the layers' matrices, and Adam for the rest.

Torch's own Muon always computes in bf16, which is very slow on a CPU without such instructions.

The rounds that greedy decoding would take over a known answer.
"""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import pad

from truedraft_workers.loader.shapes import EMBEDDING, LM_HEAD
from truedraft_workers.ops import kernel_sets
from truedraft_workers.training import data, network
from truedraft_workers.training.data import (
    PAST_THE_END,
    Answer,
    Blocks,
    lay_out,
    read_answer,
    read_tensors,
)
from truedraft_workers.training.job import Job, Seat, Shard, shard_path
from truedraft_workers.training.network import Network
from truedraft_workers.utils.startup import SetupError

SAMPLED_SHARE = 1 / 32
"""Of the vocabulary. The whole head would cost a small drafter more than all its layers."""

_LEAST_SAMPLED = 1024
_SHARPNESS = 2.0
_LEAST_CHANCE = 0.02
_FLOOR = 0.3
"""Added to a row's chance of being right, so that later rows learn from the start."""


def sampling_odds(counts: Tensor) -> Tensor:
    """Each token's chance to be in a pass's sample. It is 1 for the frequent ones."""
    size = max(_LEAST_SAMPLED, SAMPLED_SHARE * len(counts))
    weights = (counts + counts.sum() / len(counts) / 4) ** 0.75
    odds = weights * size / weights.sum()
    for _ in range(32):
        odds = (odds * size / odds.sum()).clamp(max=1)
    return odds


def block_loss(
    network: Network, blocks: Blocks, embedding: Tensor, head: Tensor, odds: Tensor, dice: Tensor
) -> Tensor:
    """The sum over the blocks. `dice` has a uniform number for each token id."""
    # Only the best choice is accepted, so the others count for less than their probability.
    shares = blocks.chances.where(blocks.chances >= _LEAST_CHANCE, 0.0)
    shares[..., 0] = blocks.chances[..., 0]
    shares = functional.normalize(shares**_SHARPNESS, p=1, dim=-1, eps=1e-30)
    choices = blocks.choices.where(shares > 0, blocks.choices[..., :1])

    ids, odds = _sample(odds.index_fill(0, choices.flatten(), 1.0), dice)
    columns = torch.searchsorted(ids, choices)
    states = network(blocks, embedding)
    # A token that is seldom sampled stands for the others like it.
    logits = network.logits(states, blocks.previous, head, ids).float() - odds.log()
    chosen = logits.log_softmax(dim=-1).gather(-1, columns)
    counts = blocks.labels != PAST_THE_END
    loss = -(_weights(chosen[..., 0].detach().exp(), counts) * (shares * chosen).sum(-1)).sum()

    if (confidence := network.confidence(states, blocks.previous)) is not None:
        right = logits.argmax(dim=-1) == columns[..., 0]
        reached = functional.pad(right[:, :-1], (1, 0), value=True).cumprod(dim=1) * counts
        loss = loss + functional.binary_cross_entropy_with_logits(
            confidence, right.float(), reached.float(), reduction="sum"
        )
    return loss


def _sample(odds: Tensor, dice: Tensor) -> tuple[Tensor, Tensor]:
    """Rising ids, and their odds. Those are raised to round the count up, as blocks' sizes are."""
    margins = dice / odds
    count = min(len(odds), -(-int((margins < 1).sum()) // 128) * 128)
    taken = margins.topk(count, largest=False, sorted=False)
    ids = taken.indices.sort().values
    return ids, (odds[ids] * taken.values.max().clamp(min=1)).clamp(max=1)


def _weights(chances: Tensor, counts: Tensor) -> Tensor:
    """A row matters as far as the rows before it are right, and for the rows after it too."""
    reached = ((_FLOOR + (1 - _FLOOR) * chances) * counts).cumprod(dim=1)
    return reached.flip(1).cumsum(dim=1).flip(1)


_MOMENTUM = 0.9
_SQUARES_MOMENTUM = 0.99
_DECAY = 0.1
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_ADAM = 3.0


class Optimizer:
    def __init__(self, network: Network, dtype: torch.dtype) -> None:
        self._parameters = dict(network.named_parameters())
        self._dtype = dtype
        self.state: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            self.state[f"mean.{name}"] = torch.zeros_like(parameter)
            if parameter.ndim == 1 or "_head." in name:
                self.state[f"square.{name}"] = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, number: int, rate: float) -> None:
        """Steps count from 1. It uses up the gradients."""
        for name, parameter in self._parameters.items():
            gradient, parameter.grad = parameter.grad, None
            assert gradient is not None
            mean = self.state[f"mean.{name}"].lerp_(gradient, 1 - _MOMENTUM)
            if (square := self.state.get(f"square.{name}")) is not None:
                square.lerp_(gradient.square_(), 1 - _SQUARES_MOMENTUM)
                unbiased = (1 - _SQUARES_MOMENTUM**number) ** 0.5 / (1 - _MOMENTUM**number)
                parameter.addcdiv_(mean, square.sqrt().add_(1e-12), value=-_ADAM * rate * unbiased)
            else:
                update = _orthogonal(gradient.lerp_(mean, _MOMENTUM), self._dtype)
                # This makes its elements about as large as Adam's.
                size = 0.2 * max(parameter.shape) ** 0.5
                parameter.mul_(1 - rate * _DECAY).add_(update, alpha=-rate * size)


def _orthogonal(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The same directions, with every singular value near 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.div(matrix.norm() + 1e-20).to(dtype)
    x = x.T.contiguous() if is_tall else x
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


_BLOCKS_IN_A_PASS = 256


@torch.no_grad()
def count_rounds(network: Network, answer: Answer, embedding: Tensor, head: Tensor) -> int:
    """They yield `len(answer.anchors)` tokens, which is all but the first."""
    anchors = answer.anchors
    accepted: list[int] = []
    for start in range(0, len(anchors), _BLOCKS_IN_A_PASS):
        some = anchors[start : start + _BLOCKS_IN_A_PASS]
        accepted += _accepted(network, answer, some, embedding, head)
    rounds = at = 0
    while at < len(anchors):
        at += 1 + accepted[at]
        rounds += 1
    return rounds


def _accepted(
    network: Network, answer: Answer, anchors: range, embedding: Tensor, head: Tensor
) -> list[int]:
    dflash = network.dflash
    blocks = lay_out([(answer, anchors)], dflash, dflash.most_drafts, head.device)
    states = network(blocks, embedding)
    accepted = torch.zeros(len(anchors), dtype=torch.int64, device=head.device)
    # The head is most of the work, so a row gets it only if those before it were right.
    alive = torch.arange(len(anchors), device=head.device)
    for row in range(dflash.most_drafts):
        some = pad(alive, (0, -len(alive) % 16))
        logits = network.logits(states[some, row], blocks.previous[some, row], head)
        alive = alive[logits[: len(alive)].float().argmax(dim=-1) == blocks.labels[alive, row]]
        accepted[alive] += 1
    return accepted.tolist()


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
        answers = data.random_answers(self._folder, shards, random.Random(job.seed))
        counts, tap_scale = network.survey(
            itertools.islice(answers, _SURVEYED_ANSWERS), job.target.config.vocab_size
        )
        self._odds.copy_(sampling_odds(counts))
        if job.init:
            network.start_from(self.network, tap_scale.to(self._device), job.init)
        else:
            network.start_afresh(self.network, tap_scale.to(self._device), job.target)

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
        answers = data.random_answers(self._folder, shards, rng)
        dflash = self.network.dflash
        totals = torch.zeros(2, device=self._device)
        for rows in self._passes(number):
            drafts = data.choose_drafts(dflash.most_drafts, rng)
            picked = data.pick_anchors(answers, rows, drafts, rng)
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
        return network.read_weight(self._job.target, name).to(self._device, self._dtype)


def _bf16_pays(device: torch.device, job: Job) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    has_instructions = kernel_sets.choose(job.isa) in ("avx512bf16", "amx")
    return has_instructions and job.design.config.hidden_size >= _LEAST_BF16_SIZE
