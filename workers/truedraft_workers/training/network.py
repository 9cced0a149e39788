"""DFlash and DSpark in plain torch. Attributes are named after a checkpoint's tensors.

The weights that training starts from.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from truedraft_workers.config.checkpoint import Checkpoint, DecoderConfig
from truedraft_workers.config.drafter import DFlashConfig
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.training.data import Answer, Blocks

Turn = tuple[Tensor, Tensor]
"""Rope's factors for each row, [rows, 1, head size]: of a head, and of its halves swapped."""


class Network(nn.Module):
    tap_scale: Tensor
    """Evens out the states, some of whose channels are huge. Saving folds it into `fc`."""

    def __init__(self, config: DecoderConfig, dflash: DFlashConfig) -> None:
        super().__init__()
        self.config, self.dflash = config, dflash
        hidden, rank = config.hidden_size, dflash.markov_rank
        self.register_buffer("tap_scale", torch.ones(dflash.tap_count * hidden))
        self.fc = _linear(dflash.tap_count * hidden, hidden)
        self.hidden_norm = _Norm(hidden, config)
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = _Norm(hidden, config)
        self.markov_head = _MarkovHead(config.vocab_size, rank) if rank else None
        inputs = hidden + rank if dflash.confidence_reads_markov else hidden
        self.confidence_head = _ConfidenceHead(inputs) if dflash.confidence_head else None

    def forward(self, blocks: Blocks, embedding: Tensor) -> Tensor:
        """The normed state of each draft's row, as [blocks, drafts, hidden]."""
        fused = functional.linear(blocks.states.to(embedding.dtype), self._fc_weight())
        context = self.hidden_norm(fused).to(embedding.dtype)
        turns = self._turn(blocks.state_positions), self._turn(blocks.positions.flatten())
        x = embedding[blocks.tokens.flatten()].float()
        for layer in self.layers:
            x = layer(x, context, turns, blocks)
        rows = x.unflatten(0, blocks.tokens.shape)
        normed: Tensor = self.norm(rows if self.dflash.sample_from_anchor else rows[:, 1:])
        return normed

    def logits(
        self, states: Tensor, previous: Tensor, head: Tensor, ids: Tensor | None = None
    ) -> Tensor:
        """Of these token ids, or of all."""
        columns = slice(None) if ids is None else ids
        logits = functional.linear(states, head[columns])
        if markov := self.markov_head:
            return logits + functional.linear(
                markov.markov_w1(previous), markov.markov_w2.weight[columns]
            )
        return logits

    def confidence(self, states: Tensor, previous: Tensor) -> Tensor | None:
        """The logit of being accepted. Learning it changes nothing but its own head."""
        if self.confidence_head is None:
            return None
        if self.markov_head and self.dflash.confidence_reads_markov:
            states = torch.cat([states, self.markov_head.markov_w1(previous)], dim=-1)
        logit: Tensor = self.confidence_head.proj(states.detach())
        return logit.squeeze(-1).float()

    def published(self) -> dict[str, Tensor]:
        tensors = dict(self.named_parameters()) | {"fc.weight": self._fc_weight()}
        return {name: tensor.detach().bfloat16() for name, tensor in tensors.items()}

    def _fc_weight(self) -> Tensor:
        return self.fc.weight * self.tap_scale

    def _turn(self, positions: Tensor) -> Turn:
        size = self.config.head_dim
        exponents = torch.arange(0, size, 2, device=positions.device) / size
        angles = positions[:, None, None] * self.config.rope_theta**-exponents
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


class _Layer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.input_layernorm = _Norm(config.hidden_size, config)
        self.self_attn = _Attention(config)
        self.post_attention_layernorm = _Norm(config.hidden_size, config)
        self.mlp = _Mlp(config)

    def forward(
        self, x: Tensor, context: Tensor, turns: tuple[Turn, Turn], blocks: Blocks
    ) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x).to(context.dtype), context, turns, blocks)
        out: Tensor = x + self.mlp(self.post_attention_layernorm(x).to(context.dtype))
        return out


class _Attention(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        hidden, self._size = config.hidden_size, config.head_dim
        self.q_proj = _linear(hidden, config.num_attention_heads * self._size)
        self.k_proj = _linear(hidden, config.num_key_value_heads * self._size)
        self.v_proj = _linear(hidden, config.num_key_value_heads * self._size)
        self.o_proj = _linear(config.num_attention_heads * self._size, hidden)
        self.q_norm = _Norm(self._size, config)
        self.k_norm = _Norm(self._size, config)

    def forward(
        self, x: Tensor, context: Tensor, turns: tuple[Turn, Turn], blocks: Blocks
    ) -> Tensor:
        context_turn, turn = turns
        sizes = [group.rows for group in blocks.groups]
        queries = _rotate(self.q_norm(self._heads(self.q_proj(x))), turn).to(x.dtype).split(sizes)
        before = [each.split(blocks.lengths) for each in self._keys_values(context, context_turn)]
        own = [each.split(sizes) for each in self._keys_values(x, turn)]
        mixed = []
        for index, group in enumerate(blocks.groups):
            rows, columns = group.sees.shape
            keys, values = (
                _padded(columns, old[group.answer][: group.context], new[index])
                for old, new in zip(before, own, strict=True)
            )
            padded = _attend(_padded(rows, queries[index]), keys, values, group.sees)
            mixed.append(padded[: group.rows])
        out: Tensor = self.o_proj(torch.cat(mixed).flatten(1))
        return out

    def _keys_values(self, x: Tensor, turn: Turn) -> tuple[Tensor, Tensor]:
        keys = _rotate(self.k_norm(self._heads(self.k_proj(x))), turn)
        return keys.to(x.dtype), self._heads(self.v_proj(x))

    def _heads(self, x: Tensor) -> Tensor:
        return x.view(len(x), -1, self._size)


def _padded(rows: int, *parts: Tensor) -> Tensor:
    zeros = parts[0].new_zeros(rows - sum(map(len, parts)), *parts[0].shape[1:])
    return torch.cat([*parts, zeros])


def _rotate(x: Tensor, turn: Turn) -> Tensor:
    return torch.addcmul(x * turn[0], x.roll(x.shape[-1] // 2, dims=-1), turn[1])


def _attend(queries: Tensor, keys: Tensor, values: Tensor, sees: Tensor) -> Tensor:
    """All are [rows, heads, head size]."""
    q, k, v = (each.transpose(0, 1) for each in (queries, keys, values))
    if q.device.type != "cpu" or q.dtype != torch.bfloat16:
        mixed = functional.scaled_dot_product_attention(
            q[None], k[None], v[None], sees, enable_gqa=True
        )
        return mixed[0].transpose(0, 1)
    # There, the fused kernel takes over twice as long.
    heads, rows, size = q.shape
    scores = q.mul(size**-0.5).reshape(len(k), -1, size) @ k.mT
    hidden = torch.zeros_like(sees, dtype=q.dtype).masked_fill_(~sees, -torch.inf)
    weights = (scores.view(heads, rows, -1) + hidden).softmax(dim=-1)
    return (weights.view_as(scores) @ v).view_as(q).transpose(0, 1)


class _Mlp(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate_proj = _linear(config.hidden_size, config.intermediate_size)
        self.up_proj = _linear(config.hidden_size, config.intermediate_size)
        self.down_proj = _linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class _Norm(nn.Module):
    def __init__(self, size: int, config: DecoderConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self._eps = config.rms_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), self.weight.shape, self.weight, self._eps)


class _MarkovHead(nn.Module):
    def __init__(self, vocab_size: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocab_size, rank)
        self.markov_w2 = _linear(rank, vocab_size)
        nn.init.normal_(self.markov_w1.weight, std=rank**-0.5)
        nn.init.zeros_(self.markov_w2.weight)


class _ConfidenceHead(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.proj = nn.Linear(inputs, 1)
        nn.init.zeros_(self.proj.weight)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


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
