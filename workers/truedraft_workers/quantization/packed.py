"""Packs weights into the layout that the kernels read, and quantizes them on the way if asked.

Packed weights have a type of their own, so that nothing can mistake them for a dense matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import pad

from truedraft_workers import _native
from truedraft_workers.config.model import Quantization
from truedraft_workers.config.sharding import BLOCK_DEPTH, PANEL_COLUMNS
from truedraft_workers.quantization.codecs import QuantizedRows
from truedraft_workers.quantization.formats import FORMATS, WeightFormat
from truedraft_workers.utils.arena import Arena

_FLOATS = {each.codec.dtype: each for each in FORMATS.values() if not each.is_quantized}
_ELEMENTS_PER_READ = 8 << 20


@dataclass(frozen=True)
class Quantizer:
    """Implements `--quantize`. Every kernel set and thread count gives the same codes."""

    quantization: Quantization
    pins: Sequence[int]
    """The CPU of each thread, as `Cores.pins` gives them."""
    kernel_set: str

    def quantize(self, panels: torch.Tensor) -> torch.Tensor:
        """Turns packed panels of floats into [panels, blocks, bytes]."""
        format = FORMATS[self.quantization]
        count, blocks = len(panels), panels.shape[1] * panels.shape[3] // BLOCK_DEPTH
        out = torch.empty(count, blocks, format.packed_block_bytes, dtype=torch.uint8)
        source = _native.Packed(panels.data_ptr(), _FLOATS[panels.dtype].native, count, blocks)
        program = _native.Program(_native.ThreadPool(self.pins, False), self.kernel_set)
        program.quantize(source, format.native, out.data_ptr())
        program.run()
        return out


@dataclass(frozen=True)
class MatrixShard:
    """Some outputs of a linear layer, which have not been read yet."""

    outputs: range
    depth: int
    dtype: torch.dtype
    read: Callable[[range], torch.Tensor]
    """Reads some outputs as floats of `dtype`, and dequantizes them if need be."""
    bias: torch.Tensor | None = None
    quantized: tuple[WeightFormat, Callable[[range], QuantizedRows]] | None = None
    """If the checkpoint is quantized, its format and a function that reads the codes."""

    @property
    def format(self) -> WeightFormat:
        return self.quantized[0] if self.quantized else _FLOATS[self.dtype]

    @property
    def panels(self) -> int:
        return -(-len(self.outputs) // PANEL_COLUMNS)


@dataclass(frozen=True)
class PackedMatrix:
    panels: torch.Tensor
    """[panels, blocks, bytes] if quantized, or else [panels, depth / run, 32, run]. Zero-padded."""
    bias: torch.Tensor | None
    """[panels, 32] in fp32."""
    depth: int
    format: WeightFormat

    @property
    def blocks(self) -> int:
        return -(-self.depth // BLOCK_DEPTH)

    @property
    def padded_outputs(self) -> int:
        return len(self.panels) * PANEL_COLUMNS

    def outputs(self, span: range) -> "PackedMatrix":
        """A view of the panels that hold `span`, which must start on a panel's edge."""
        panels = slice(span.start // PANEL_COLUMNS, -(-span.stop // PANEL_COLUMNS))
        bias = None if self.bias is None else self.bias[panels]
        return replace(self, panels=self.panels[panels], bias=bias)

    def unpack(self) -> torch.Tensor:
        """A dense copy, [padded outputs, depth]."""
        dense = self.format.codec.unpack(self.panels)
        dense = dense.reshape(self.padded_outputs, self.blocks * BLOCK_DEPTH)
        return dense[:, : self.depth].contiguous()


def pack(
    shards: Sequence[MatrixShard],
    arena: Arena,
    *,
    alternate: bool = False,
    quantizer: Quantizer | None = None,
) -> PackedMatrix:
    """Joins shards into one matrix, in which each starts on a new panel.

    With `alternate`, each pair of shards is interleaved by panel, as SwiGLU needs its gate and up
    projections. Shards of different formats are widened to fp32, which holds them all exactly.
    """
    formats = {shard.format for shard in shards}
    format = formats.pop() if len(formats) == 1 else _FLOATS[torch.float32]
    if quantizer and format.requantized:
        format = FORMATS[quantizer.quantization]
    depth, count = shards[0].depth, sum(shard.panels for shard in shards)
    panels = arena.zeros((count, *_panel_shape(format, depth)), format.codec.dtype)
    bias = torch.zeros(count, PANEL_COLUMNS, dtype=torch.float32)
    first, together = 0, min(2, len(shards)) if alternate else 1
    for index, shard in enumerate(shards):
        end = first + together * shard.panels
        own = slice(first + index % together, end, together)
        first = end if (index + 1) % together == 0 else first
        _fill(panels[own], format, shard, quantizer)
        if shard.bias is not None:
            bias[own] = pad(shard.bias, (0, -len(shard.bias) % PANEL_COLUMNS)).view_as(bias[own])
    has_bias = any(shard.bias is not None for shard in shards)
    return PackedMatrix(panels, bias if has_bias else None, depth, format)


def _panel_shape(format: WeightFormat, depth: int) -> tuple[int, ...]:
    blocks, run = -(-depth // BLOCK_DEPTH), format.codec.run
    if format.is_quantized:
        return blocks, format.packed_block_bytes
    return blocks * BLOCK_DEPTH // run, PANEL_COLUMNS, run


def _fill(
    panels: torch.Tensor, format: WeightFormat, shard: MatrixShard, quantizer: Quantizer | None
) -> None:
    """Reads a few panels at a time, so that no dense copy of a large matrix is ever held."""
    at_once = max(1, _ELEMENTS_PER_READ // (PANEL_COLUMNS * shard.depth))
    for first in range(0, len(panels), at_once):
        outputs = shard.outputs[first * PANEL_COLUMNS : (first + at_once) * PANEL_COLUMNS]
        into = panels[first : first + at_once]
        if shard.quantized and shard.format is format:
            into.copy_(format.codec.pack(shard.quantized[1](outputs)))
        elif quantizer:
            dense = shard.read(outputs)
            floats = dense.new_empty((len(into), *_panel_shape(_FLOATS[dense.dtype], shard.depth)))
            _pack_floats(dense, floats)
            into.copy_(quantizer.quantize(floats))
        else:
            _pack_floats(shard.read(outputs).to(panels.dtype), into)


def _pack_floats(dense: torch.Tensor, panels: torch.Tensor) -> None:
    padding = (0, -dense.shape[1] % BLOCK_DEPTH, 0, -len(dense) % PANEL_COLUMNS)
    if any(padding):
        dense = pad(dense, padding)
    # A run of two 16-bit weights moves as one word.
    if panels.shape[-1] == 2:
        dense, panels = dense.view(torch.int32), panels.view(torch.int32)
    panels[..., 0] = dense.view(len(panels), PANEL_COLUMNS, -1).transpose(1, 2)
