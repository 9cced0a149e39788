"""RMSNorm, and the residual connections through which a sublayer reads and writes the stream."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from truedraft_workers.config.model import Streams
from truedraft_workers.config.sharding import side_by_side, split
from truedraft_workers.layers.linear import LocalLinear
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Count, Placement, Rows


@dataclass(frozen=True)
class RmsNorm:
    """Rows that are wider than its weight are normed a head at a time."""

    weight: torch.Tensor
    eps: float

    @staticmethod
    def read(
        reader: ShardReader,
        name: str,
        *,
        eps: float | None = None,
        offset: float | None = None,
        scale: float = 1.0,
    ) -> "RmsNorm":
        """It scales by `offset` plus the stored weight. The defaults are the checkpoint's."""
        config, weight = reader.checkpoint.config, reader.floats(name)
        if reader.checkpoint.tensors[f"{name}.weight"].converted_values == "gains":
            offset, scale = 0.0, 1.0
        offset = config.stack.norm_offset if offset is None else offset
        return RmsNorm((weight + offset if offset else weight) * scale, eps or config.rms_norm_eps)

    @staticmethod
    def bare(size: int, eps: float, scale: float = 1.0) -> "RmsNorm":
        return RmsNorm(torch.full((size,), scale, dtype=torch.float32), eps)

    def forward(
        self, ops: Ops, x: Rows, out: Rows | None = None, epilogue: Placement = "store"
    ) -> Rows:
        """Without `out`, the result lasts until the next norm."""
        out = out or ops.scratch("normed", x.count, x.width)
        ops.rms_norm(x, self.weight, self.eps, out, epilogue)
        return out


Sublayer = Callable[[Rows, Rows, Placement], None]
"""Takes its input, its output's buffer, and whether to store or to add there."""


class PreNorm:
    """The usual connection: x + sublayer(norm(x))."""

    def __init__(self, norm: RmsNorm) -> None:
        self.norm = norm

    def read(self, ops: Ops, x: Rows) -> Rows:
        return self.norm.forward(ops, x)

    def around(self, ops: Ops, x: Rows, sublayer: Sublayer) -> None:
        """Updates `x` in place."""
        sublayer(self.read(ops, x), x, "add")


class SandwichNorm(PreNorm):
    """x + after(sublayer(norm(x)))."""

    def __init__(self, norm: RmsNorm, after: RmsNorm) -> None:
        super().__init__(norm)
        self.after = after

    def around(self, ops: Ops, x: Rows, sublayer: Sublayer) -> None:
        update = ops.scratch("update", x.count, x.width)
        sublayer(self.read(ops, x), update, "store")
        self.after.forward(ops, update, x, "add")


class ScaledResidual(PreNorm):
    """x + multiplier * sublayer(norm(x))."""

    def __init__(self, norm: RmsNorm, multiplier: float) -> None:
        super().__init__(norm)
        self.multiplier = multiplier

    def around(self, ops: Ops, x: Rows, sublayer: Sublayer) -> None:
        update = ops.scratch("update", x.count, x.width)
        sublayer(self.read(ops, x), update, "store")
        kept, gain = (_constant(ops, x.count, 1, each) for each in (1.0, self.multiplier))
        ops.blend_streams(x, 1, kept, x, (update, gain))


class StreamWeights:
    """The weights with which a row mixes its residual streams, computed from those streams."""

    def __init__(self, reader: ShardReader, name: str, streams: Streams) -> None:
        config = reader.checkpoint.config
        self.streams = streams
        self._norm = RmsNorm.bare(streams.count * config.hidden_size, config.rms_norm_eps)
        self.fn = LocalLinear(reader, f"{name}.fn", small=True)
        self._scales, self._base = reader.tensor(f"{name}.scale"), reader.tensor(f"{name}.base")

    def collapse(self, ops: Ops, x: Rows) -> tuple[Rows, Rows]:
        """Returns the blend of streams that a sublayer reads, and all the weights."""
        count = self.streams.count
        weights = self.fn.into(ops, self._norm.forward(ops, x), "stream weights")
        ops.stream_weights(weights, self._scales, self._base, self.streams)
        blend = ops.scratch("collapsed", x.count, x.width // count)
        ops.blend_streams(x, count, weights.columns(range(count)), blend)
        return blend, weights


class HyperConnection(PreNorm):
    """The connection of a model with several residual streams, which each sublayer remixes."""

    def __init__(self, norm: RmsNorm, weights: StreamWeights) -> None:
        super().__init__(norm)
        self.weights = weights

    def read(self, ops: Ops, x: Rows) -> Rows:
        return self.norm.forward(ops, self.weights.collapse(ops, x)[0])

    def around(self, ops: Ops, x: Rows, sublayer: Sublayer) -> None:
        count = self.weights.streams.count
        blend, weights = self.weights.collapse(ops, x)
        _, gains, mix = map(weights.columns, side_by_side(count, count, count * count, unit=1))
        update = ops.scratch("update", x.count, blend.width)
        sublayer(self.norm.forward(ops, blend), update, "store")
        ops.blend_streams(x, count, mix, x, (update, gains))


def in_every_stream(ops: Ops, x: Rows, count: int) -> Rows:
    if count == 1:
        return x
    streams = ops.scratch("streams", x.count, count * x.width)
    for stream in split(streams.width, count):
        ops.select_rows(x, None, streams.columns(stream))
    return streams


def mean_of_streams(ops: Ops, x: Rows, count: int, out: Rows) -> None:
    ops.blend_streams(x, count, _constant(ops, x.count, count, 1 / count), out)


def _constant(ops: Ops, count: Count, width: int, value: float) -> Rows:
    row = ops.memory.place(torch.full((1, width), value, dtype=torch.float32))
    return Rows(row.expand(count.capacity, width), count)
