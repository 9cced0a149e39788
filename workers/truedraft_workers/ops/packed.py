"""Weights in the layout that the kernels read. They have their own type, so that nothing can
mistake them for a dense matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import pad

from truedraft_workers.ops.memory import Arena
from truedraft_workers.sharding import PANEL_COLUMNS

BLOCK_DEPTH = 32
_ELEMENTS_PER_READ = 8 << 20


@dataclass(frozen=True)
class MatrixShard:
    """Some outputs of a linear layer, not yet read."""

    outputs: range
    depth: int
    dtype: torch.dtype
    read: Callable[[range], torch.Tensor]
    bias: torch.Tensor | None = None

    @property
    def panels(self) -> int:
        return -(-len(self.outputs) // PANEL_COLUMNS)


@dataclass(frozen=True)
class PackedMatrix:
    panels: torch.Tensor
    """[panels, depth / 2, 32, 2] in bf16, otherwise [panels, depth, 32, 1]. Padded with zeros."""
    bias: torch.Tensor | None
    """[panels, 32] in fp32."""
    depth: int

    @property
    def blocks(self) -> int:
        return -(-self.depth // BLOCK_DEPTH)

    @property
    def padded_outputs(self) -> int:
        return len(self.panels) * PANEL_COLUMNS

    def outputs(self, span: range) -> "PackedMatrix":
        """A view of the panels that hold `span`, which starts on a panel's edge."""
        panels = slice(span.start // PANEL_COLUMNS, -(-span.stop // PANEL_COLUMNS))
        bias = None if self.bias is None else self.bias[panels]
        return replace(self, panels=self.panels[panels], bias=bias)

    def unpack(self) -> torch.Tensor:
        """A dense copy, [padded outputs, depth]."""
        dense = self.panels.transpose(1, 2).reshape(self.padded_outputs, self.blocks * BLOCK_DEPTH)
        return dense[:, : self.depth].contiguous()


def pack(shards: Sequence[MatrixShard], arena: Arena, *, alternate: bool = False) -> PackedMatrix:
    """Joins shards, each padded to whole panels: one after another, or taking turns by panel."""
    dtypes = {shard.dtype for shard in shards}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    depth = shards[0].depth
    together = 2 if dtype == torch.bfloat16 else 1
    padded_depth = -(-depth // BLOCK_DEPTH) * BLOCK_DEPTH
    count = sum(shard.panels for shard in shards)
    panels = arena.zeros((count, padded_depth // together, PANEL_COLUMNS, together), dtype)
    bias = torch.zeros(count, PANEL_COLUMNS, dtype=torch.float32)
    first = 0
    for turn, shard in enumerate(shards):
        own = slice(turn, None, len(shards)) if alternate else slice(first, first + shard.panels)
        first += shard.panels
        _fill(panels[own], shard)
        if shard.bias is not None:
            bias[own] = pad(shard.bias, (0, -len(shard.bias) % PANEL_COLUMNS)).view_as(bias[own])
    has_bias = any(shard.bias is not None for shard in shards)
    return PackedMatrix(panels, bias if has_bias else None, depth)


def _fill(panels: torch.Tensor, shard: MatrixShard) -> None:
    at_once = max(1, _ELEMENTS_PER_READ // (PANEL_COLUMNS * shard.depth))
    for first in range(0, len(panels), at_once):
        outputs = shard.outputs[first * PANEL_COLUMNS : (first + at_once) * PANEL_COLUMNS]
        dense = shard.read(outputs).to(panels.dtype)
        padding = (0, -shard.depth % BLOCK_DEPTH, 0, -len(outputs) % PANEL_COLUMNS)
        if any(padding):
            dense = pad(dense, padding)
        into = panels[first : first + at_once]
        # A bf16 pair moves as one word.
        if panels.dtype == torch.bfloat16:
            dense, into = dense.view(torch.int32), into.view(torch.int32)
        into[..., 0] = dense.view(len(into), PANEL_COLUMNS, -1).transpose(1, 2)
