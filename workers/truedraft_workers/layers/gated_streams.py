"""Residual streams that each sublayer reads through a gate of low rank, as in Qwen4."""

import torch

from truedraft_workers.config.model import GatedStreams
from truedraft_workers.config.sharding import split
from truedraft_workers.layers.linear import LocalLinear, PreciseLinear
from truedraft_workers.layers.norm import PreNorm, RmsNorm, Sublayer, mean_of_streams
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Count, Rows


class StreamNorm:
    """An RMSNorm for each stream, with their weights stored one after another, or one for all."""

    def __init__(self, reader: ShardReader, name: str) -> None:
        config, whole = reader.checkpoint.config, RmsNorm.read(reader, name)
        weights = whole.weight.view(-1, config.hidden_size).expand(config.stack.stream_count, -1)
        self.norms = [RmsNorm(weight, whole.eps) for weight in weights]

    def forward(self, ops: Ops, x: Rows, out: Rows | None = None) -> Rows:
        """Without `out`, the result lasts until the next norm."""
        out = out or ops.scratch("normed", x.count, x.width)
        for norm, stream in zip(self.norms, split(x.width, len(self.norms)), strict=True):
            norm.forward(ops, x.columns(stream), out.columns(stream))
        return out


class StreamMixer:
    """The mean of the normed streams, after a sigmoid gate on each of their elements."""

    def __init__(self, reader: ShardReader, name: str, streams: GatedStreams) -> None:
        self._count = streams.count
        self.hc_norm = StreamNorm(reader, f"{name}.hc_norm")
        self.down = PreciseLinear(reader, f"{name}.input_mix_weight_down")
        self.up = PreciseLinear(reader, f"{name}.input_mix_weight_up")

    @property
    def gains(self) -> torch.Tensor:
        """The size of each output, if every gate is half open."""
        return torch.stack([norm.weight for norm in self.hc_norm.norms]).mean(dim=0) / 2

    def forward(self, ops: Ops, x: Rows) -> Rows:
        return self.mix(ops, self.hc_norm.forward(ops, x))

    def mix(self, ops: Ops, normed: Rows) -> Rows:
        low = self.down.into(ops, normed, "low rank of streams")
        ops.soft_cap(low, 1 / self._count, None)
        ops.activate(low, low, "silu")
        gates = self.up.into(ops, low, "stream gates")
        ops.gate(normed, gates, gates)
        mixed = ops.scratch("collapsed", normed.count, normed.width // self._count)
        mean_of_streams(ops, gates, self._count, mixed)
        return mixed


class GatedResidual(PreNorm):
    """Adds a sublayer's output to every stream, each with a gain from 0 to 2."""

    def __init__(self, reader: ShardReader, name: str, streams: GatedStreams) -> None:
        self._count = streams.count
        self.mixer = StreamMixer(reader, name, streams)
        self.inject = LocalLinear(reader, f"{name}.block_inject_weight", small=True)

    def read(self, ops: Ops, x: Rows) -> Rows:
        return self.mixer.forward(ops, x)

    def around(self, ops: Ops, x: Rows, sublayer: Sublayer) -> None:
        count, normed = self._count, self.mixer.hc_norm.forward(ops, x)
        gains = self.inject.into(ops, normed, "stream weights")
        ops.soft_cap(gains, 1 / count, None)
        ops.activate(gains, gains, "sigmoid")
        ops.soft_cap(gains, 2.0, None)
        update = ops.scratch("update", x.count, x.width // count)
        sublayer(self.mixer.mix(ops, normed), update, "store")
        kept = in_every_row(ops, x.count, torch.eye(count, dtype=torch.float32))
        ops.blend_streams(x, count, kept, x, (update, gains))


def in_every_row(ops: Ops, count: Count, values: torch.Tensor) -> Rows:
    return Rows(ops.memory.place(values.view(1, -1)).expand(count.capacity, -1), count)
