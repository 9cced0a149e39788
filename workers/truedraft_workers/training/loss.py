"""The training loss, over a sample of the vocabulary, and the rounds that evaluation counts."""

import torch
from torch import Tensor
from torch.nn import functional

from truedraft_workers.training.data import PAST_THE_END, Batch, Sample, collate
from truedraft_workers.training.model import DraftModel

_EVAL_BATCH_BLOCKS = 256

_SAMPLED_SHARE = 1 / 32
"""The share of the vocabulary. The whole head would cost a small drafter more than its layers."""

_MIN_SAMPLED = 1024
_SHARPNESS = 2.0
_MIN_PROBABILITY = 0.02
_FLOOR = 0.3
"""Added to a row's chance of being right, so that later rows learn from the start."""


def inclusion_probabilities(counts: Tensor) -> Tensor:
    """Each token's probability of being in a batch's sampled softmax. It is 1 if it is frequent."""
    size = max(_MIN_SAMPLED, _SAMPLED_SHARE * len(counts))
    weights = (counts + counts.sum() / len(counts) / 4) ** 0.75
    inclusion = weights * size / weights.sum()
    for _ in range(32):
        inclusion = (inclusion * size / inclusion.sum()).clamp(max=1)
    return inclusion


def block_loss(
    model: DraftModel,
    batch: Batch,
    embedding: Tensor,
    head: Tensor,
    inclusion: Tensor,
    uniforms: Tensor,
) -> Tensor:
    """Cross-entropy against the target's choices, summed over the blocks.

    `uniforms` has a random number from 0 to 1 for each token id, which decides if it is sampled.
    """
    # Only the best choice is accepted, so the others count for less than their probability.
    shares = batch.chances.where(batch.chances >= _MIN_PROBABILITY, 0.0)
    shares[..., 0] = batch.chances[..., 0]
    shares = functional.normalize(shares**_SHARPNESS, p=1, dim=-1, eps=1e-30)
    choices = batch.choices.where(shares > 0, batch.choices[..., :1])

    ids, inclusion = _sample_vocabulary(inclusion.index_fill(0, choices.flatten(), 1.0), uniforms)
    columns = torch.searchsorted(ids, choices)
    states = model(batch, embedding)
    # A token that is seldom sampled stands for the others like it.
    logits = model.logits(states, batch.previous, head, ids).float() - inclusion.log()
    chosen = logits.log_softmax(dim=-1).gather(-1, columns)
    counts = batch.labels != PAST_THE_END
    loss = -(_row_weights(chosen[..., 0].detach().exp(), counts) * (shares * chosen).sum(-1)).sum()

    if (confidence := model.confidence(states, batch.previous)) is not None:
        right = logits.argmax(dim=-1) == columns[..., 0]
        reached = functional.pad(right[:, :-1], (1, 0), value=True).cumprod(dim=1) * counts
        loss = loss + functional.binary_cross_entropy_with_logits(
            confidence, right.float(), reached.float(), reduction="sum"
        )
    return loss


def _sample_vocabulary(inclusion: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Returns rising ids and their probabilities, which are raised to round the count up."""
    margins = uniforms / inclusion
    count = min(len(inclusion), -(-int((margins < 1).sum()) // 128) * 128)
    taken = margins.topk(count, largest=False, sorted=False)
    ids = taken.indices.sort().values
    return ids, (inclusion[ids] * taken.values.max().clamp(min=1)).clamp(max=1)


def _row_weights(chances: Tensor, counts: Tensor) -> Tensor:
    """A row matters as far as the rows before it are right, and for the rows after it too."""
    reached = ((_FLOOR + (1 - _FLOOR) * chances) * counts).cumprod(dim=1)
    return reached.flip(1).cumsum(dim=1).flip(1)


@torch.no_grad()
def count_rounds(model: DraftModel, sample: Sample, embedding: Tensor, head: Tensor) -> int:
    """The rounds that greedy decoding would take for all of the answer but its first token."""
    anchors = sample.anchors
    accepted: list[int] = []
    for start in range(0, len(anchors), _EVAL_BATCH_BLOCKS):
        some = anchors[start : start + _EVAL_BATCH_BLOCKS]
        accepted += _accepted(model, sample, some, embedding, head)
    rounds = at = 0
    while at < len(anchors):
        at += 1 + accepted[at]
        rounds += 1
    return rounds


def _accepted(
    model: DraftModel, sample: Sample, anchors: range, embedding: Tensor, head: Tensor
) -> list[int]:
    dflash = model.dflash
    batch = collate([(sample, anchors)], dflash, dflash.most_drafts, head.device)
    states = model(batch, embedding)
    accepted = torch.zeros(len(anchors), dtype=torch.int64, device=head.device)
    # The head is most of the work, so a row gets it only if those before it were right.
    alive = torch.arange(len(anchors), device=head.device)
    for row in range(dflash.most_drafts):
        some = functional.pad(alive, (0, -len(alive) % 16))
        logits = model.logits(states[some, row], batch.previous[some, row], head)
        alive = alive[logits[: len(alive)].float().argmax(dim=-1) == batch.labels[alive, row]]
        accepted[alive] += 1
    return accepted.tolist()
