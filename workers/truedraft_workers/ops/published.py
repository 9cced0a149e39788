"""FP8 and MXFP4 weights as they are stored, and as `csrc/kernels/published.h` reads them."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch.nn.functional import pad

from truedraft_workers.ops.quantizer import BLOCK_DEPTH
from truedraft_workers.sharding import PANEL_COLUMNS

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
