"""Weights in the layout that the kernels read. They have their own type, so that nothing can
mistake them for a dense matrix.

FP8 and MXFP4 weights as they are stored, and as `csrc/kernels/published.h` reads them.

Turns packed weights into int8 or int4. `csrc/kernels/quantized.h` describes the layout.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch.nn.functional import pad

from truedraft_workers import _native
from truedraft_workers.config.sharding import PANEL_COLUMNS
from truedraft_workers.protocol.rank_config import Cores, Quantization
from truedraft_workers.utils.arena import Arena

BLOCK_DEPTH = 32
FLOAT_FORMATS = {
    torch.bfloat16: _native.Format.bf16,
    torch.float16: _native.Format.f16,
    torch.float32: _native.Format.f32,
}
_CODE_BITS = {"int8": 8, "int4": 4}


def block_bytes(quantization: Quantization) -> int:
    return PANEL_COLUMNS * (2 + BLOCK_DEPTH * _CODE_BITS[quantization] // 8)


class Quantizer:
    """Every kernel set and thread count gives the same codes."""

    def __init__(self, quantization: Quantization, cores: Cores, kernel_set: str) -> None:
        self.quantization = quantization
        self._cores = cores
        self._kernel_set = kernel_set

    def with_int8(self) -> "Quantizer":
        return Quantizer("int8", self._cores, self._kernel_set)

    def quantize(self, panels: torch.Tensor) -> torch.Tensor:
        """From whole panels of floats to [panels, blocks, bytes of a block]."""
        count, blocks = len(panels), panels.shape[1] * panels.shape[3] // BLOCK_DEPTH
        out = torch.empty(count, blocks, block_bytes(self.quantization), dtype=torch.uint8)
        source = _native.Packed(panels.data_ptr(), FLOAT_FORMATS[panels.dtype], count, blocks)
        program = _native.Program(_native.ThreadPool(self._cores.pins, False), self._kernel_set)
        program.quantize(source, _native.Format[self.quantization], out.data_ptr())
        program.run()
        return out


def dequantize(panels: torch.Tensor, quantization: Quantization) -> torch.Tensor:
    """The fp32 weights that the codes stand for, as [panels, 32 columns, padded depth]."""
    scales = panels[..., : 2 * PANEL_COLUMNS].contiguous().view(torch.bfloat16).float()
    codes = panels[..., 2 * PANEL_COLUMNS :].unflatten(2, (-1, PANEL_COLUMNS, 4))
    if quantization == "int4":
        codes = torch.cat([codes & 15, codes >> 4], dim=-1)
    levels = codes.float() - (1 << _CODE_BITS[quantization] - 1)
    weights: torch.Tensor = levels * scales[:, :, None, :, None]
    return weights.permute(0, 3, 1, 2, 4).flatten(2)


Coding = Literal["fp8", "mxfp4"]

BLOCK_BYTES: dict[Coding, int] = {
    "fp8": 16 + PANEL_COLUMNS * BLOCK_DEPTH,
    "mxfp4": PANEL_COLUMNS + PANEL_COLUMNS * BLOCK_DEPTH // 2,
}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Fp8Rows:
    codes: torch.Tensor
    scales: torch.Tensor
    """Of the blocks that these rows meet."""
    skipped: int
    """Rows of the first block that come before these."""
    block_outputs: int
    block_inputs: int

    def decode(self) -> torch.Tensor:
        rows, depth = self.codes.shape
        scales = _factors(self.scales)[(torch.arange(rows) + self.skipped) // self.block_outputs]
        values = self.codes.view(torch.float8_e4m3fn).float()
        return values * scales.repeat_interleave(self.block_inputs, dim=1)[:, :depth]

    def blocks(self) -> torch.Tensor:
        """[panels, blocks, bytes]"""
        codes = _in_blocks(self.codes, BLOCK_DEPTH).transpose(2, 3).flatten(2)
        panels, blocks, _ = codes.shape
        firsts = torch.arange(panels) * PANEL_COLUMNS + self.skipped
        low = firsts // self.block_outputs
        high = (low + 1).clamp(max=len(self.scales) - 1)
        scales = _factors(self.scales)[:, torch.arange(blocks) * BLOCK_DEPTH // self.block_inputs]
        header = torch.zeros(panels, blocks, 4, dtype=torch.float32)
        header[..., 0], header[..., 1] = scales[low], scales[high]
        # The kernels would read a NaN code as a number.
        header[(codes & 0x7F).amax(dim=2) == 0x7F] = torch.nan
        header.view(torch.int32)[..., 2] = ((low + 1) * self.block_outputs - firsts)[:, None]
        return torch.cat([header.view(torch.uint8), codes], dim=2)


@dataclass(frozen=True)
class Fp4Rows:
    codes: torch.Tensor
    """Two in each byte, the earlier in the low half."""
    scales: torch.Tensor

    def decode(self) -> torch.Tensor:
        levels = torch.tensor([*_E2M1, *(-level for level in _E2M1)])
        codes = torch.stack([self.codes & 15, self.codes >> 4], dim=2).flatten(1)
        scales = _factors(self.scales).repeat_interleave(BLOCK_DEPTH, dim=1)
        return levels[codes.int()] * scales[:, : codes.shape[1]]

    def blocks(self) -> torch.Tensor:
        """[panels, blocks, bytes]"""
        words = _in_blocks(self.codes, BLOCK_DEPTH // 2).view(torch.int32).transpose(2, 3)
        # Nibbles 0 to 7 of a word go to the order 0 4 1 5 2 6 3 7.
        for shift, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
            swapped = (words ^ words >> shift) & mask
            words = words ^ swapped ^ swapped << shift
        codes = words.flatten(2).view(torch.uint8)
        return torch.cat([_in_blocks(self.scales, 1).flatten(2), codes], dim=2)


CodedRows = Fp8Rows | Fp4Rows


def _factors(scales: torch.Tensor) -> torch.Tensor:
    """Bytes are powers of two."""
    return (
        (scales.int() << 23).view(torch.float32) if scales.dtype == torch.uint8 else scales.float()
    )


def _in_blocks(matrix: torch.Tensor, block_bytes: int) -> torch.Tensor:
    """[panels, blocks, 32 outputs, bytes], padded with zeros."""
    matrix = pad(matrix, (0, -matrix.shape[1] % block_bytes, 0, -len(matrix) % PANEL_COLUMNS))
    return matrix.view(len(matrix) // PANEL_COLUMNS, PANEL_COLUMNS, -1, block_bytes).transpose(1, 2)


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
