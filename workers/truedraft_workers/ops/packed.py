"""Weights in the layout that the kernels read. They have their own type, so that nothing can
mistake them for a dense matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import pad

from truedraft_workers.ops.memory import Arena
from truedraft_workers.ops.published import BLOCK_BYTES, CodedRows, Coding
from truedraft_workers.ops.quantizer import BLOCK_DEPTH, Quantizer, block_bytes, dequantize
from truedraft_workers.sharding import PANEL_COLUMNS
from truedraft_workers.spec import Quantization

_ELEMENTS_PER_READ = 8 << 20


@dataclass(frozen=True)
class MatrixShard:
    """Some outputs of a linear layer, not yet read."""

    outputs: range
    depth: int
    dtype: torch.dtype
    read: Callable[[range], torch.Tensor]
    bias: torch.Tensor | None = None
    coding: Coding | None = None
    """If it is stored as codes and scales, which `read` would decode."""
    read_codes: Callable[[range], CodedRows] | None = None

    @property
    def panels(self) -> int:
        return -(-len(self.outputs) // PANEL_COLUMNS)


@dataclass(frozen=True)
class PackedMatrix:
    panels: torch.Tensor
    """[panels, depth / 2, 32, 2] in bf16, [panels, depth, 32, 1] in other floats, and
    [panels, blocks, bytes] if quantized. Padded with zeros."""
    bias: torch.Tensor | None
    """[panels, 32] in fp32."""
    depth: int
    quantization: Quantization | Coding | None = None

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
        if self.quantization == "fp8" or self.quantization == "mxfp4":
            raise ValueError(f"a matrix in {self.quantization} cannot be unpacked")
        if self.quantization:
            dense = dequantize(self.panels, self.quantization)
        else:
            dense = self.panels.transpose(1, 2)
        dense = dense.reshape(self.padded_outputs, self.blocks * BLOCK_DEPTH)
        return dense[:, : self.depth].contiguous()


def pack(
    shards: Sequence[MatrixShard],
    arena: Arena,
    *,
    alternate: bool = False,
    quantizer: Quantizer | None = None,
) -> PackedMatrix:
    """Joins shards, each padded to whole panels: one after another, or pairs taking turns by panel.

    Published codes are kept as they are, unless they are FP8 and there is a quantizer.
    """
    dtypes = {shard.dtype for shard in shards}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    depth = shards[0].depth
    count = sum(shard.panels for shard in shards)
    codings = {shard.coding for shard in shards}
    coding = codings.pop() if len(codings) == 1 and not (quantizer and "fp8" in codings) else None
    quantization = coding or (quantizer.quantization if quantizer else None)
    if coding:
        panels = arena.zeros((count, -(-depth // BLOCK_DEPTH), BLOCK_BYTES[coding]), torch.uint8)
    elif quantizer:
        shape = (count, -(-depth // BLOCK_DEPTH), block_bytes(quantizer.quantization))
        panels = arena.zeros(shape, torch.uint8)
    else:
        panels = arena.zeros((count, *_panel_shape(depth, dtype)), dtype)
    bias = torch.zeros(count, PANEL_COLUMNS, dtype=torch.float32)
    first, together = 0, min(2, len(shards)) if alternate else 1
    for index, shard in enumerate(shards):
        end = first + together * shard.panels
        own = slice(first + index % together, end, together)
        first = end if (index + 1) % together == 0 else first
        _fill(panels[own], shard if coding else replace(shard, read_codes=None), quantizer)
        if shard.bias is not None:
            bias[own] = pad(shard.bias, (0, -len(shard.bias) % PANEL_COLUMNS)).view_as(bias[own])
    has_bias = any(shard.bias is not None for shard in shards)
    return PackedMatrix(panels, bias if has_bias else None, depth, quantization)


def _panel_shape(depth: int, dtype: torch.dtype) -> tuple[int, int, int]:
    together = 2 if dtype == torch.bfloat16 else 1
    return -(-depth // BLOCK_DEPTH) * BLOCK_DEPTH // together, PANEL_COLUMNS, together


def _fill(panels: torch.Tensor, shard: MatrixShard, quantizer: Quantizer | None) -> None:
    at_once = max(1, _ELEMENTS_PER_READ // (PANEL_COLUMNS * shard.depth))
    for first in range(0, len(panels), at_once):
        outputs = shard.outputs[first * PANEL_COLUMNS : (first + at_once) * PANEL_COLUMNS]
        into = panels[first : first + at_once]
        if shard.read_codes:
            into.copy_(shard.read_codes(outputs).blocks())
        elif quantizer:
            dense = shard.read(outputs)
            floats = dense.new_empty((len(into), *_panel_shape(shard.depth, dense.dtype)))
            _lay_out(dense, floats)
            into.copy_(quantizer.quantize(floats))
        else:
            _lay_out(shard.read(outputs).to(panels.dtype), into)


def _lay_out(dense: torch.Tensor, panels: torch.Tensor) -> None:
    padding = (0, -dense.shape[1] % BLOCK_DEPTH, 0, -len(dense) % PANEL_COLUMNS)
    if any(padding):
        dense = pad(dense, padding)
    # A bf16 pair moves as one word.
    if panels.dtype == torch.bfloat16:
        dense, panels = dense.view(torch.int32), panels.view(torch.int32)
    panels[..., 0] = dense.view(len(panels), PANEL_COLUMNS, -1).transpose(1, 2)
