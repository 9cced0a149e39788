"""DFlash and DSpark in plain torch. Attributes are named after a checkpoint's tensors."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from truedraft_workers.config.checkpoint import Checkpoint, DecoderConfig
from truedraft_workers.config.drafter import DFlashConfig
from truedraft_workers.layers.decoder import final_norm
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.training.data import Batch

_OUTPUT_GAIN = 0.3
_NORM_GAIN = 0.2

Rope = tuple[Tensor, Tensor]
"""Rope's factors for each row, [rows, 1, head size]: of a head, and of its halves swapped."""


class DraftModel(nn.Module):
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

    def forward(self, batch: Batch, embedding: Tensor) -> Tensor:
        """The normed state of each draft's row, as [blocks, drafts, hidden]."""
        fused = functional.linear(batch.states.to(embedding.dtype), self._fc_weight())
        context = self.hidden_norm(fused).to(embedding.dtype)
        ropes = self._rope(batch.state_positions), self._rope(batch.positions.flatten())
        x = embedding[batch.tokens.flatten()].float() * self.dflash.input_embedding_scale
        for layer in self.layers:
            x = layer(x, context, ropes, batch)
        rows = x.unflatten(0, batch.tokens.shape)
        normed: Tensor = self.norm(rows if self.dflash.sample_from_anchor else rows[:, 1:])
        return normed

    def logits(
        self, states: Tensor, previous: Tensor, head: Tensor, ids: Tensor | None = None
    ) -> Tensor:
        """Returns the logits of these token ids, or of the whole vocabulary."""
        columns = slice(None) if ids is None else ids
        logits = functional.linear(states, head[columns])
        if cap := self.dflash.final_logit_softcapping:
            logits = cap * torch.tanh(logits.float() / cap)
        if markov := self.markov_head:
            return logits + functional.linear(
                markov.markov_w1(previous), markov.markov_w2.weight[columns]
            )
        return logits

    def confidence(self, states: Tensor, previous: Tensor) -> Tensor | None:
        """The logit of being accepted. Its gradient reaches only its own head."""
        if self.confidence_head is None:
            return None
        if self.markov_head and self.dflash.confidence_reads_markov:
            states = torch.cat([states, self.markov_head.markov_w1(previous)], dim=-1)
        logit: Tensor = self.confidence_head.proj(states.detach())
        return logit.squeeze(-1).float()

    def export_weights(self) -> dict[str, Tensor]:
        tensors = dict(self.named_parameters()) | {"fc.weight": self._fc_weight()}
        return {name: tensor.detach().bfloat16() for name, tensor in tensors.items()}

    def _fc_weight(self) -> Tensor:
        return self.fc.weight * self.tap_scale

    def _rope(self, positions: Tensor) -> Rope:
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

    def forward(self, x: Tensor, context: Tensor, ropes: tuple[Rope, Rope], batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x).to(context.dtype), context, ropes, batch)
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

    def forward(self, x: Tensor, context: Tensor, ropes: tuple[Rope, Rope], batch: Batch) -> Tensor:
        context_rope, rope = ropes
        sizes = [group.rows for group in batch.groups]
        queries = _rotate(self.q_norm(self._heads(self.q_proj(x))), rope).to(x.dtype).split(sizes)
        before = [each.split(batch.lengths) for each in self._keys_values(context, context_rope)]
        own = [each.split(sizes) for each in self._keys_values(x, rope)]
        mixed = []
        for index, group in enumerate(batch.groups):
            rows, columns = group.mask.shape
            keys, values = (
                _padded(columns, old[group.sample][: group.context], new[index])
                for old, new in zip(before, own, strict=True)
            )
            padded = _attend(_padded(rows, queries[index]), keys, values, group.mask)
            mixed.append(padded[: group.rows])
        out: Tensor = self.o_proj(torch.cat(mixed).flatten(1))
        return out

    def _keys_values(self, x: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
        keys = _rotate(self.k_norm(self._heads(self.k_proj(x))), rope)
        return keys.to(x.dtype), self._heads(self.v_proj(x))

    def _heads(self, x: Tensor) -> Tensor:
        return x.view(len(x), -1, self._size)


def _padded(rows: int, *parts: Tensor) -> Tensor:
    zeros = parts[0].new_zeros(rows - sum(map(len, parts)), *parts[0].shape[1:])
    return torch.cat([*parts, zeros])


def _rotate(x: Tensor, rope: Rope) -> Tensor:
    return torch.addcmul(x * rope[0], x.roll(x.shape[-1] // 2, dims=-1), rope[1])


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """All are [rows, heads, head size]."""
    q, k, v = (each.transpose(0, 1) for each in (queries, keys, values))
    if q.device.type != "cpu" or q.dtype != torch.bfloat16:
        mixed = functional.scaled_dot_product_attention(
            q[None], k[None], v[None], mask, enable_gqa=True
        )
        return mixed[0].transpose(0, 1)
    # In bf16 on a CPU, the fused kernel takes over twice as long.
    heads, rows, size = q.shape
    scores = q.mul(size**-0.5).reshape(len(k), -1, size) @ k.mT
    hidden = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -torch.inf)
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


@torch.no_grad()
def init_weights(model: DraftModel, tap_scale: Tensor, target: Checkpoint) -> None:
    model.tap_scale.copy_(tap_scale)
    # The head expects these proportions. At full size, random states give it huge logits.
    gains = final_norm(ShardReader(target, 0, 1), "model.").gains
    model.norm.weight.copy_(gains * _NORM_GAIN)
    for name, parameter in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            parameter.mul_(_OUTPUT_GAIN)


@torch.no_grad()
def load_weights(model: DraftModel, tap_scale: Tensor, init: Checkpoint) -> None:
    """The model then computes what `init` does. A Markov head that `init` lacks adds zero."""
    for name, parameter in model.named_parameters():
        if name in init.tensors:
            parameter.copy_(read_weight(init, name))
    fc = model.fc.weight
    # Muon's updates have one size for all matrices, so `fc` must be about as large as a new one.
    size = (fc / tap_scale).square().sum(dim=1).mean().sqrt()
    model.tap_scale.copy_(tap_scale * (size if size > 0 else 1))
    fc.div_(model.tap_scale)


def read_weight(checkpoint: Checkpoint, name: str) -> Tensor:
    reader = ShardReader(checkpoint, 0, 1)
    module, _, part = name.rpartition(".")
    return reader.bias(module) if part == "bias" else reader.floats(module)
