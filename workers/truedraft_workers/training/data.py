"""Answers, and the files that hold them. Only the one being read is ever in memory.

Many blocks of many answers, laid out for one pass.

Sizes are rounded up, because on a CPU torch compiles a bf16 kernel for every new shape.

Which blocks a step learns from.

Everything that training stores is JSON or safetensors, so reading it runs no code.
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
from truedraft_workers.training.files import replacing
from truedraft_workers.training.job import Shard, shard_path
from truedraft_workers.utils.startup import SetupError


def write_tensors(
    path: Path, tensors: Mapping[str, torch.Tensor], scratch: Path | None = None
) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        with replacing(path, scratch or path.parent) as partial:
            # safetensors makes a file that only its owner can read, whatever the umask.
            partial.touch()
            mode = partial.stat().st_mode
            save_file(plain, partial, metadata={"format": "pt"})
            partial.chmod(mode)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"cannot write {path}: {error}") from error


def read_tensors(path: Path, names: Iterable[str]) -> dict[str, torch.Tensor]:
    try:
        with safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name) for name in names}
    except (OSError, SafetensorError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error


@dataclass(frozen=True)
class Answer:
    tokens: torch.Tensor
    """The prompt, then the answer."""
    states: torch.Tensor
    """The tapped states side by side, in bf16, for every token but the last."""
    choices: torch.Tensor
    """The target's best few tokens at each position of the answer, best first."""
    chances: torch.Tensor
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


def write_answers(path: Path, answers: Sequence[Answer]) -> None:
    named = {
        f"{index}.{name}": tensor
        for index, answer in enumerate(answers)
        for name, tensor in vars(answer).items()
    }
    write_tensors(path, named)


def read_answer(path: Path, index: int) -> Answer:
    return Answer(*read_tensors(path, [f"{index}.{each.name}" for each in fields(Answer)]).values())


PAST_THE_END = -1


@dataclass(frozen=True)
class Group:
    """Neighbouring blocks of one answer, whose attention is computed together."""

    answer: int
    context: int
    """How much of it the last block sees."""
    rows: int
    sees: Tensor
    """[rows, context + rows], padded. A row sees what is before its anchor, and its own block."""


@dataclass(frozen=True)
class Blocks:
    states: Tensor
    """[context rows, taps x hidden], answer after answer."""
    state_positions: Tensor
    lengths: list[int]
    """The context rows of each answer, and then of the padding."""
    tokens: Tensor
    """[blocks, rows]: the anchor, then masks."""
    positions: Tensor
    groups: list[Group]
    previous: Tensor
    """[blocks, drafts]: the true token before each draft."""
    labels: Tensor
    """[blocks, drafts]: the true token, or `PAST_THE_END`."""
    choices: Tensor
    chances: Tensor
    """[blocks, drafts, choices]"""


def lay_out(
    picked: Sequence[tuple[Answer, Sequence[int]]],
    dflash: DFlashConfig,
    drafts: int,
    device: torch.device,
) -> Blocks:
    """Each answer comes with its anchors, in rising order."""
    rows = drafts if dflash.sample_from_anchor else drafts + 1
    # Scores between blocks are wasted, and on a GPU so are small launches.
    group_blocks = max(1, (128 if device.type == "cpu" else 1024) // rows)
    parts, groups = [], []
    for index, (answer, listed) in enumerate(picked):
        anchors = torch.tensor(listed)
        wanted = anchors[:, None] + 1 + torch.arange(drafts)
        at = wanted.clamp(max=len(answer.tokens) - 1)
        parts.append(
            {
                "states": answer.states[: listed[-1]],
                "state_positions": torch.arange(listed[-1]),
                "positions": anchors[:, None] + torch.arange(rows),
                "previous": answer.tokens[(wanted - 1).minimum(at)],
                "labels": answer.tokens[at].where(at == wanted, PAST_THE_END),
                "choices": answer.choices[at - answer.start],
                "chances": answer.chances[at - answer.start],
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
    return Blocks(lengths=lengths, tokens=tokens, groups=groups, **joined)


def _group(answer: int, anchors: Tensor, rows: int, device: torch.device) -> Group:
    context = int(anchors[-1])
    own = anchors.to(device).repeat_interleave(rows)
    before = torch.arange(context, device=device) < own[:, None]
    sees = torch.cat([before, own == own[:, None]], dim=1)
    sees = pad(pad(sees, (0, -sees.shape[1] % 32)), (0, 0, 0, -len(own) % 32), value=True)
    return Group(answer, context, len(own), sees)


_TOKENS_FOR_AN_ANCHOR = 8
"""Neighbouring blocks teach much the same, but each answer's context costs a pass of its own."""

_FEWEST_ANCHORS = 10
_MOST_ANCHORS = 512
_CONTEXT_FOR_A_ROW = 8
_SHORT_SHARE = 0.5


def random_answers(folder: Path, shards: Sequence[Shard], rng: random.Random) -> Iterator[Answer]:
    totals = list(itertools.accumulate(shard.answers for shard in shards))
    while True:
        (shard,) = rng.choices(shards, cum_weights=totals)
        yield read_answer(shard_path(folder, shard.number), rng.randrange(shard.answers))


def choose_drafts(most: int, rng: random.Random) -> int:
    """Early rows matter most and short blocks cost less. `--width auto` drafts them too."""
    return -(-most // 2) if rng.random() < _SHORT_SHARE else most


def pick_anchors(
    answers: Iterator[Answer], rows: int, drafts: int, rng: random.Random
) -> list[tuple[Answer, list[int]]]:
    """For a pass of that many rows, or fewer if short answers follow long prompts."""
    picked: list[tuple[Answer, list[int]]] = []
    count, room = max(1, rows // (drafts + 1)), _CONTEXT_FOR_A_ROW * rows
    while count:
        answer = next(answers)
        room -= len(answer.tokens)
        if picked and room < 0:
            break
        wanted = max(_FEWEST_ANCHORS, len(answer.tokens) // _TOKENS_FOR_AN_ANCHOR)
        taken = min(count, wanted, len(answer.anchors), _MOST_ANCHORS)
        picked.append((answer, sorted(rng.sample(answer.anchors, taken))))
        count -= taken
    return picked
