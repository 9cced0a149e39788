"""A vision transformer and its projector, split over the ranks like the layers of a text model.

An image may have more patches than one pass has rows. So a layer comes in two halves: one caches
the keys and values of some patches, and the other goes on once all of them are there.
"""

import math
from dataclasses import dataclass
from functools import reduce

import torch

from truedraft_workers.config.model import MlpConfig, MoeConfig
from truedraft_workers.config.sharding import (
    columns_of,
    shifted,
    side_by_side,
    split,
    split_columns,
)
from truedraft_workers.config.vision import (
    GeluMlpConfig,
    NormConfig,
    PatchEmbedding,
    Projector,
    TowerConfig,
    VisionLayer,
)
from truedraft_workers.layers.attention import rope_frequencies
from truedraft_workers.layers.batch import Batch
from truedraft_workers.layers.linear import Linear, take_columns
from truedraft_workers.layers.mlp import GatedMlp, Moe
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import HeadNorms, KvPages, Placement, Rows


@dataclass(frozen=True)
class Norm:
    """A LayerNorm if it has a bias. Rows that are wider are normed a patch at a time."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    eps: float

    @staticmethod
    def read(reader: ShardReader, name: str, config: NormConfig) -> "Norm":
        weight = RmsNorm.read(reader, name, offset=config.offset).weight
        return Norm(weight, reader.bias(name) if config.kind == "layer" else None, config.eps)

    def forward(self, ops: Ops, x: Rows, out: Rows | None = None) -> Rows:
        out = out or ops.scratch("normed", x.count, x.width)
        ops.rms_norm(x, self.weight, self.eps, out, bias=self.bias)
        return out


class GeluMlp:
    def __init__(self, reader: ShardReader, name: str, config: GeluMlpConfig) -> None:
        self._activation = config.activation
        self.fc1, self.fc2 = Linear(reader, f"{name}.fc1"), Linear(reader, f"{name}.fc2")

    def forward(self, ops: Ops, batch: Batch, x: Rows, out: Rows, epilogue: Placement) -> None:
        inner = ops.scratch("activated", x.count, self.fc1.width)
        own = inner.columns(self.fc1.own)
        ops.matmul(x, self.fc1.weight, own)
        ops.activate(own, own, self._activation)
        ops.all_gather(inner, self.fc1.shards)
        self.fc2.forward(ops, inner, out, epilogue)


class EncoderLayer:
    def __init__(
        self, reader: ShardReader, name: str, tower: TowerConfig, config: VisionLayer
    ) -> None:
        self.windowed, attention = config.windowed, tower.attention
        self.norm1 = Norm.read(reader, f"{name}.norm1", tower.norm)
        self.norm2 = Norm.read(reader, f"{name}.norm2", tower.norm)
        head_shards = split(attention.heads, reader.ranks)
        self._heads = head_shards[reader.index]
        self._shards = [columns_of(each, attention.head_dim) for each in head_shards]
        own, hidden = self._shards[reader.index], tower.hidden_size
        self.qkv_proj = reader.matrix(
            [(f"{name}.attn.qkv_proj", shifted(own, part * hidden)) for part in range(3)]
            if attention.fused
            else [(f"{name}.attn.{part}_proj", own) for part in "qkv"]
        )
        self._norms = None
        if attention.qk_norm == "weighted":
            q, k = (reader.floats(f"{name}.attn.{part}_norm") for part in "qk")
            self._norms = HeadNorms(q, k, tower.norm.eps)
        self.o_proj = Linear(reader, f"{name}.attn.o_proj")
        self.mlp = _mlp(reader, f"{name}.mlp", config.mlp)

    def cache(self, ops: Ops, x: Rows, angles: Rows, batch: Batch, cache: KvPages, q: Rows) -> None:
        """Stores the rows' keys and values, and leaves this rank's queries in `q`."""
        qkv = ops.scratch("qkv", x.count, self.qkv_proj.padded_outputs)
        queries, k, v = map(qkv.columns, side_by_side(*[q.width] * 3))
        ops.matmul(self.norm1.forward(ops, x), self.qkv_proj, qkv)
        ops.rope_and_cache(queries, k, v, self._norms, angles, batch.layout, cache)
        ops.select_rows(queries, None, q)

    def forward(self, ops: Ops, x: Rows, q: Rows, batch: Batch, cache: KvPages) -> None:
        """Updates the residual stream `x` in place."""
        mixed = ops.scratch("mixed", x.count, x.width)
        own, scale = mixed.columns(self._shards[ops.comm.index]), 1 / math.sqrt(cache.head_dim)
        ops.attention(q, batch.layout, cache, self._heads, 1, scale, own)
        ops.all_gather(mixed, self._shards)
        self.o_proj.forward(ops, mixed, x, "add")
        self.mlp.forward(ops, batch, self.norm2.forward(ops, x), x, "add")


class Merger:
    def __init__(self, reader: ShardReader, config: Projector) -> None:
        self.config = config
        self.norm = Norm.read(reader, "projector.norm", config.norm) if config.norm else None
        self.layers = [Linear(reader, f"projector.{index}") for index in range(len(config.sizes))]

    def forward(self, ops: Ops, x: Rows) -> Rows:
        """A row of `x` has the patches of one token, one after another."""
        config, patches = self.config, self.config.merge**2
        if config.pooling == "mean":
            total = ops.scratch("pooled", x.count, x.width // patches)
            for patch, columns in enumerate(split(x.width, patches)):
                ops.activate(x.columns(columns), total, "identity", "add" if patch else "store")
            ops.soft_cap(total, 1 / patches, None)
            x = total
        if self.norm:
            self.norm.forward(ops, x, x)
        if config.pooling == "by_column":
            order = torch.arange(x.width, dtype=torch.int32).view(patches, -1).T.flatten()
            shuffled = ops.scratch("pooled", x.count, x.width)
            ops.select_columns(x, order, shuffled)
            x = shuffled
        for index, layer in enumerate(self.layers):
            if index:
                ops.activate(x, x, config.activation)
            x = layer.into(ops, x, f"projected {index}")
        if config.output_eps:
            RmsNorm.bare(x.width, config.output_eps).forward(ops, x, x)
        return x


class VisionTower:
    """The reader is of `Checkpoint.tower`."""

    def __init__(self, reader: ShardReader) -> None:
        assert reader.checkpoint.vision
        self.processing = reader.checkpoint.vision.processing
        self.config = config = reader.checkpoint.vision.tower
        self.heads = split(config.attention.heads, reader.ranks)[reader.index]
        self._shards = split_columns(config.hidden_size, reader.ranks)
        self.own = self._shards[reader.index]
        weights = _patch_weights(reader, config.patches)
        self.patch_embed = reader.computed("patch_embed", weights, self.own)
        self.position_embed = (
            reader.floats("position_embed")[:, self.own.start : self.own.stop].contiguous()
            if config.positions
            else None
        )
        """This rank's columns of it."""
        self.pre_norm = Norm.read(reader, "pre_norm", config.pre_norm) if config.pre_norm else None
        self.layers = [
            EncoderLayer(reader, f"layers.{index}", config, layer)
            for index, layer in enumerate(config.layers)
        ]
        self.post_norm = Norm.read(reader, "post_norm", config.post_norm)
        self.merger = Merger(reader, config.projector)

    def embed(self, ops: Ops, pixels: Rows, x: Rows) -> None:
        """With position embeddings, this rank's columns of `x` must hold them already."""
        epilogue: Placement = "add" if self.config.positions else "store"
        ops.matmul(pixels, self.patch_embed, x.columns(self.own), epilogue)
        ops.all_gather(x, self._shards)
        if self.pre_norm:
            self.pre_norm.forward(ops, x, x)

    def angles(self, ops: Ops, places: torch.Tensor, batch: Batch) -> Rows:
        """`places` is [axis, row]. Gives the cosines of both axes, and then their sines."""
        rotary = self.config.attention.rotary
        by_axis = ops.scratch("angles by axis", batch.rows, 2 * rotary.size)
        if not rotary.size:
            return by_axis
        for positions, columns in zip(places, split(by_axis.width, 2), strict=True):
            ops.rope_angles(positions, rope_frequencies(rotary), by_axis.columns(columns))
        quarters = split(by_axis.width, 4)
        return take_columns(ops, by_axis, quarters[::2] + quarters[1::2], "axial angles")

    def project(self, ops: Ops, x: Rows) -> Rows:
        """A row of `x` has the patches of one token."""
        return self.merger.forward(ops, self.post_norm.forward(ops, x))


def _mlp(
    reader: ShardReader, name: str, config: GeluMlpConfig | MlpConfig | MoeConfig
) -> GeluMlp | GatedMlp | Moe:
    match config:
        case GeluMlpConfig():
            return GeluMlp(reader, name, config)
        case MlpConfig():
            return GatedMlp(reader, name, config)
    return Moe(reader, name, config)


def _patch_weights(reader: ShardReader, config: PatchEmbedding) -> torch.Tensor:
    """[outputs, inputs] in fp32. All frames show the same image, so their weights are added up."""
    weights = reader.floats("patch_embed")
    if len(config.kernel) == 1:
        frames = weights.chunk(config.frames, dim=1)
    else:
        frames = weights.view(len(weights), 3, config.frames, -1).unbind(2)
    if config.second_frame:
        frames += (reader.tensor("patch_embed.weight.1").view_as(frames[0]),)
    return reduce(torch.add, frames).reshape(len(weights), -1).contiguous()
