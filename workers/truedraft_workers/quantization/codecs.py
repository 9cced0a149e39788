"""How a weight format is packed and dequantized, and the codecs of floats and block-scaled FP8.

The packed layouts are those that the kernels in `workers/csrc/kernels` read.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch.nn.functional import pad

from truedraft_workers import _native
from truedraft_workers.config.sharding import BLOCK_DEPTH, PANEL_COLUMNS


@dataclass(frozen=True)
class QuantizedRows:
    """Consecutive rows of a quantized matrix, as its checkpoint stores them."""

    codes: torch.Tensor
    """[rows, bytes]"""
    scales: torch.Tensor | None = None
    """The rows of the scale tensor that apply to them, if the scales are not among the codes."""
    scale_block: tuple[int, int] = (1, BLOCK_DEPTH)
    """The outputs and inputs that share a scale."""
    skipped: int = 0
    """How many earlier rows of the matrix share the first row of scales."""
    zeros: torch.Tensor | None = None
    """The code that stands for zero, beside each scale."""
    factor: torch.Tensor | None = None
    """One more scale, for the whole matrix."""


class Random(Protocol):
    def normal(self, *shape: int) -> torch.Tensor: ...

    def integers(self, low: int, high: int, /, *shape: int) -> torch.Tensor: ...


@dataclass(frozen=True)
class Codec:
    """Only a quantized format needs `example`, and `dequantize` and `pack` if files store it."""

    name: str
    layout: _native.Format

    dtype = torch.uint8
    """The dtype of the packed panels."""
    run = 1
    """A block of floats interleaves its outputs, with this many consecutive elements of each."""

    @property
    def grid(self) -> torch.Tensor | None:
        """The table that the kernels need for a format whose codes are indices into a grid."""
        return None

    def dequantize(self, rows: QuantizedRows) -> torch.Tensor:
        """Returns fp32 [rows, depth]."""
        raise NotImplementedError

    def pack(self, rows: QuantizedRows) -> torch.Tensor:
        """Returns [panels, bytes], in which every code and scale keeps its value."""
        raise NotImplementedError

    def example(self, outputs: int, depth: int, random: Random) -> torch.Tensor:
        """Random packed panels, for the self-test. Their products are about as large as inputs."""
        raise NotImplementedError


class F32(Codec):
    dtype = torch.float32


class F16(Codec):
    dtype = torch.float16


class Bf16(Codec):
    dtype = torch.bfloat16
    run = 2


class Fp8(Codec):
    """A panel may straddle two rows of scales, so a block holds both and the output between."""

    def dequantize(self, rows: QuantizedRows) -> torch.Tensor:
        assert rows.scales is not None
        (count, depth), (outputs, inputs) = rows.codes.shape, rows.scale_block
        scales = as_floats(rows.scales)[(torch.arange(count) + rows.skipped) // outputs]
        values = rows.codes.view(torch.float8_e4m3fn).float()
        return values * scales.repeat_interleave(inputs, dim=1)[:, :depth]

    def pack(self, rows: QuantizedRows) -> torch.Tensor:
        assert rows.scales is not None
        count, depth = rows.codes.shape
        codes = pad(rows.codes, (0, -depth % BLOCK_DEPTH, 0, -count % PANEL_COLUMNS))
        codes = codes.unflatten(0, (-1, PANEL_COLUMNS)).transpose(1, 2)
        codes = codes.reshape(len(codes), -1, BLOCK_DEPTH * PANEL_COLUMNS)
        (panels, blocks, _), (outputs, inputs) = codes.shape, rows.scale_block
        firsts = torch.arange(panels) * PANEL_COLUMNS + rows.skipped
        low = firsts // outputs
        high = (low + 1).clamp(max=len(rows.scales) - 1)
        scales = as_floats(rows.scales)[:, torch.arange(blocks) * BLOCK_DEPTH // inputs]
        header = torch.zeros(panels, blocks, 4, dtype=torch.float32)
        header[..., 0], header[..., 1] = scales[low], scales[high]
        # The kernels would read a NaN code as a number, so its block gets NaN scales.
        header[(codes & 0x7F).amax(dim=2) == 0x7F] = torch.nan
        header.view(torch.int32)[..., 2] = ((low + 1) * outputs - firsts)[:, None]
        return torch.cat([header.view(torch.uint8), codes], dim=2).flatten(1)

    def example(self, outputs: int, depth: int, random: Random) -> torch.Tensor:
        levels = (random.normal(outputs, depth) * 1000 / depth**0.5).clamp(-448, 448)
        scales = (3 + random.normal(outputs // 128 + 2, -(-depth // 128)).abs()) / 4000
        codes = levels.to(torch.float8_e4m3fn).view(torch.uint8)
        return self.pack(QuantizedRows(codes, scales, (128, 128), skipped=120))


def as_floats(scales: torch.Tensor) -> torch.Tensor:
    """A scale of one byte is e8m0: the exponent of an fp32 number."""
    is_e8m0 = scales.dtype == torch.uint8
    return (scales.int() << 23).view(torch.float32) if is_e8m0 else scales.float()
