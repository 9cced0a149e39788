"""Training samples, the safetensors files that hold them, and the batches drawn from them.

Samples are read one at a time, so the dataset is never in memory as a whole.
"""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad

from truedraft_workers.config.drafter import DFlashConfig
from truedraft_workers.training.job import Shard, atomic_write, shard_path
from truedraft_workers.utils.startup import SetupError

PAST_THE_END = -1

_TOKENS_PER_ANCHOR = 8
"""Neighbouring blocks are much alike, but each further sample adds a context to compute."""

_MIN_ANCHORS = 10
_MAX_ANCHORS = 512
_CONTEXT_PER_ROW = 8
_SHORT_SHARE = 0.5


def write_tensors(path: Path, tensors: Mapping[str, Tensor], scratch: Path | None = None) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        with atomic_write(path, scratch or path.parent) as partial:
            # safetensors makes a file that only its owner can read, whatever the umask.
            partial.touch()
            mode = partial.stat().st_mode
            save_file(plain, partial, metadata={"format": "pt"})
            partial.chmod(mode)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"cannot write {path}: {error}") from error


def read_tensors(path: Path, names: Iterable[str]) -> dict[str, Tensor]:
    try:
        with safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name) for name in names}
    except (OSError, SafetensorError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error


@dataclass(frozen=True)
class Sample:
    """A prompt with the target's answer. The field names are those of tensors in a shard."""

    tokens: Tensor
    """The prompt, then the answer."""
    states: Tensor
    """The tapped states side by side, in bf16, for every token but the last."""
    choices: Tensor
    """The target's best few tokens at each position of the answer, best first."""
    chances: Tensor
    """Their probabilities."""

    @property
    def start(self) -> int:
        """The position of the answer's first token."""
        return len(self.tokens) - len(self.choices)

    @property
    def anchors(self) -> range:
        """The positions that a round can start from, and that have a token after them."""
        return range(self.start, len(self.tokens) - 1)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in vars(self).values())


def write_samples(path: Path, samples: Sequence[Sample]) -> None:
    named = {
        f"{index}.{name}": tensor
        for index, sample in enumerate(samples)
        for name, tensor in vars(sample).items()
    }
    write_tensors(path, named)


def read_sample(path: Path, index: int) -> Sample:
    return Sample(*read_tensors(path, [f"{index}.{each.name}" for each in fields(Sample)]).values())


@dataclass(frozen=True)
class AttentionGroup:
    """Neighbouring blocks of one sample, whose attention is computed together."""

    sample: int
    context: int
    """The number of the sample's tokens that the last block attends to."""
    rows: int
    mask: Tensor
    """[rows, context + rows], padded. A row attends to its context and its own block."""


@dataclass(frozen=True)
class Batch:
    """Draft blocks from several samples, each with the context that comes before its anchor."""

    states: Tensor
    """[context rows, taps x hidden], sample after sample."""
    state_positions: Tensor
    lengths: list[int]
    """The context rows of each sample, and then of the padding."""
    tokens: Tensor
    """[blocks, rows]: the anchor, then masks."""
    positions: Tensor
    groups: list[AttentionGroup]
    previous: Tensor
    """[blocks, drafts]: the true token before each draft."""
    labels: Tensor
    """[blocks, drafts]: the true token, or `PAST_THE_END`."""
    choices: Tensor
    chances: Tensor
    """[blocks, drafts, choices]"""


def collate(
    picked: Sequence[tuple[Sample, Sequence[int]]],
    dflash: DFlashConfig,
    drafts: int,
    device: torch.device,
) -> Batch:
    """Each sample comes with its anchors, in rising order.

    Sizes are rounded up, because on a CPU torch compiles a bf16 kernel for every new shape.
    """
    rows = drafts if dflash.sample_from_anchor else drafts + 1
    # A large group wastes attention scores between blocks, and a small one wastes GPU launches.
    group_blocks = max(1, (128 if device.type == "cpu" else 1024) // rows)
    parts, groups = [], []
    for index, (sample, listed) in enumerate(picked):
        anchors = torch.tensor(listed)
        wanted = anchors[:, None] + 1 + torch.arange(drafts)
        at = wanted.clamp(max=len(sample.tokens) - 1)
        parts.append(
            {
                "states": sample.states[: listed[-1]],
                "state_positions": torch.arange(listed[-1]),
                "positions": anchors[:, None] + torch.arange(rows),
                "previous": sample.tokens[(wanted - 1).minimum(at)],
                "labels": sample.tokens[at].where(at == wanted, PAST_THE_END),
                "choices": sample.choices[at - sample.start],
                "chances": sample.chances[at - sample.start],
            }
        )
        groups += [_group(index, some, rows, device) for some in anchors.split(group_blocks)]
    joined = {name: torch.cat([part[name] for part in parts]).to(device) for name in parts[0]}
    tokens = torch.full_like(joined["positions"], dflash.mask_token_id)
    tokens[:, 0] = joined["previous"][:, 0]
    lengths = [anchors[-1] for _, anchors in picked]
    lengths.append(-sum(lengths) % 128)
    joined["states"] = pad(joined["states"], (0, 0, 0, lengths[-1]))
    joined["state_positions"] = pad(joined["state_positions"], (0, lengths[-1]))
    return Batch(lengths=lengths, tokens=tokens, groups=groups, **joined)


def _group(sample: int, anchors: Tensor, rows: int, device: torch.device) -> AttentionGroup:
    context = int(anchors[-1])
    own = anchors.to(device).repeat_interleave(rows)
    before = torch.arange(context, device=device) < own[:, None]
    mask = torch.cat([before, own == own[:, None]], dim=1)
    mask = pad(pad(mask, (0, -mask.shape[1] % 32)), (0, 0, 0, -len(own) % 32), value=True)
    return AttentionGroup(sample, context, len(own), mask)


def random_samples(folder: Path, shards: Sequence[Shard], rng: random.Random) -> Iterator[Sample]:
    totals = list(itertools.accumulate(shard.answers for shard in shards))
    while True:
        (shard,) = rng.choices(shards, cum_weights=totals)
        yield read_sample(shard_path(folder, shard.number), rng.randrange(shard.answers))


def choose_drafts(most: int, rng: random.Random) -> int:
    """Early rows matter most and short blocks cost less. `--width auto` drafts them too."""
    return -(-most // 2) if rng.random() < _SHORT_SHARE else most


def pick_anchors(
    samples: Iterator[Sample], rows: int, drafts: int, rng: random.Random
) -> list[tuple[Sample, list[int]]]:
    """Fills a batch of that many rows, or fewer if short answers follow long prompts."""
    picked: list[tuple[Sample, list[int]]] = []
    count, room = max(1, rows // (drafts + 1)), _CONTEXT_PER_ROW * rows
    while count:
        sample = next(samples)
        room -= len(sample.tokens)
        if picked and room < 0:
            break
        wanted = max(_MIN_ANCHORS, len(sample.tokens) // _TOKENS_PER_ANCHOR)
        taken = min(count, wanted, len(sample.anchors), _MAX_ANCHORS)
        picked.append((sample, sorted(rng.sample(sample.anchors, taken))))
        count -= taken
    return picked


def sample_statistics(samples: Iterable[Sample], vocab_size: int) -> tuple[Tensor, Tensor]:
    """Returns each token's count, and the scale that gives each tapped channel an RMS of 1."""
    counts, squares = torch.zeros(vocab_size), []
    for sample in samples:
        counts += torch.bincount(sample.tokens, minlength=vocab_size)
        # The first position's state is far larger than any other's.
        squares.append(sample.states[1:].float().square().mean(dim=0))
    mean = torch.stack(squares).mean(dim=0)
    return counts, (mean + 1e-4 * mean.median() + 1e-12).rsqrt()
