"""The weights that training starts from."""

from collections.abc import Iterable

import torch
from torch import Tensor

from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.checkpoint.types import Checkpoint
from truedraft_workers.training.answers import Answer
from truedraft_workers.training.network import Network

_OUTPUT_GAIN = 0.3
_NORM_GAIN = 0.2


def survey(answers: Iterable[Answer], vocab_size: int) -> tuple[Tensor, Tensor]:
    """How often each token occurs, and the scale that gives each channel of the taps size 1."""
    counts, squares = torch.zeros(vocab_size), []
    for answer in answers:
        counts += torch.bincount(answer.tokens, minlength=vocab_size)
        # The first position's state is far larger than any other's.
        squares.append(answer.states[1:].float().square().mean(dim=0))
    mean = torch.stack(squares).mean(dim=0)
    return counts, (mean + 1e-4 * mean.median() + 1e-12).rsqrt()


@torch.no_grad()
def start_afresh(network: Network, tap_scale: Tensor, target: Checkpoint) -> None:
    network.tap_scale.copy_(tap_scale)
    # The head expects these proportions. At full size, random states give it huge logits.
    offset = 0.0 if target.stack.plain_final_norm else target.stack.norm_offset
    network.norm.weight.copy_((read_weight(target, "model.norm.weight") + offset) * _NORM_GAIN)
    for name, parameter in network.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            parameter.mul_(_OUTPUT_GAIN)


@torch.no_grad()
def start_from(network: Network, tap_scale: Tensor, init: Checkpoint) -> None:
    """It then computes what `init` does. A Markov head that `init` lacks adds zero."""
    for name, parameter in network.named_parameters():
        if name in init.tensors:
            parameter.copy_(read_weight(init, name))
    fc = network.fc.weight
    # Steps have one size for all matrices, so this one must stay about as large as a new one.
    size = (fc / tap_scale).square().sum(dim=1).mean().sqrt()
    network.tap_scale.copy_(tap_scale * (size if size > 0 else 1))
    fc.div_(network.tap_scale)


def read_weight(checkpoint: Checkpoint, name: str) -> Tensor:
    reader = ShardReader(checkpoint, 0, 1)
    module, _, part = name.rpartition(".")
    return reader.bias(module) if part == "bias" else reader.floats(module)
