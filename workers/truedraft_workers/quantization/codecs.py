"""The tensor arithmetic of each weight format: how it is packed, dequantized and sent to a GPU.

The packed layouts are those that the kernels in `workers/csrc/kernels` read.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch.nn.functional import pad

from truedraft_workers.config.sharding import BLOCK_DEPTH, PANEL_COLUMNS

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class QuantizedRows:
    """Consecutive rows of a quantized matrix, as its checkpoint stores them."""

    codes: torch.Tensor
    """[rows, bytes]"""
    scales: torch.Tensor
    """The rows of the scale tensor that apply to them."""
    scale_block: tuple[int, int] = (1, BLOCK_DEPTH)
    """The outputs and inputs that share a scale."""
    skipped: int = 0
    """How many earlier rows of the matrix share the first row of scales."""


class Random(Protocol):
    def normal(self, *shape: int) -> torch.Tensor: ...

    def integers(self, low: int, high: int, /, *shape: int) -> torch.Tensor: ...


class Codec:
    """Only a quantized format that checkpoints store needs `dequantize`, `pack` and `example`."""

    dtype = torch.uint8
    """The dtype of the packed panels."""
    run = 1
    """A block interleaves its outputs, with this many consecutive elements of each."""
    gpu_code_dtype = torch.uint8
    gpu_scale_dtype = torch.uint8

    def dequantize(self, rows: QuantizedRows) -> torch.Tensor:
        """Returns fp32 [rows, depth]."""
        raise NotImplementedError

    def pack(self, rows: QuantizedRows) -> torch.Tensor:
        """Returns [panels, blocks, bytes], in which every code and scale keeps its value."""
        raise NotImplementedError

    def example(self, dense: torch.Tensor, random: Random) -> QuantizedRows:
        """Random rows of about the size of `dense`, for the self-test."""
        raise NotImplementedError

    def unpack(self, panels: torch.Tensor) -> torch.Tensor:
        """Returns the weights of packed panels, with the panel and the output as the first axes."""
        raise ValueError(f"a matrix in {type(self).__name__.lower()} cannot be unpacked")

    def for_gpu(self, codes: torch.Tensor) -> torch.Tensor:
        """Turns the codes of packed blocks into [panels, blocks, outputs, inputs in order]."""
        return self._by_output(codes).flatten(3)

    def _by_output(self, codes: torch.Tensor) -> torch.Tensor:
        """Returns [panels, blocks, outputs, runs, elements of a run]."""
        runs: torch.Tensor = codes.unflatten(2, (-1, PANEL_COLUMNS, self.run))
        return runs.transpose(2, 3)


class F32(Codec):
    dtype = gpu_code_dtype = torch.float32

    def unpack(self, panels: torch.Tensor) -> torch.Tensor:
        return panels.transpose(1, 2)


class F16(F32):
    dtype = gpu_code_dtype = torch.float16


class Bf16(F32):
    dtype = gpu_code_dtype = torch.bfloat16
    run = 2


class Int8(Codec):
    """A block is a bf16 scale for each output, and then codes with an offset of 128."""

    run = 4
    gpu_code_dtype, gpu_scale_dtype = torch.int8, torch.bfloat16

    def unpack(self, panels: torch.Tensor) -> torch.Tensor:
        scales = panels[..., : 2 * PANEL_COLUMNS].contiguous().view(torch.bfloat16).float()
        levels = self._levels(self._by_output(panels[..., 2 * PANEL_COLUMNS :]))
        return (levels * scales[..., None, None]).transpose(1, 2)

    def for_gpu(self, codes: torch.Tensor) -> torch.Tensor:
        return super().for_gpu(codes) ^ 0x80

    def _levels(self, runs: torch.Tensor) -> torch.Tensor:
        return runs.float() - 128


class Int4(Int8):
    """Like int8, with an offset of 8. A run's low nibbles come before its high ones."""

    gpu_code_dtype = torch.uint8

    def for_gpu(self, codes: torch.Tensor) -> torch.Tensor:
        return _pair_nibbles(self._by_output(codes))

    def _levels(self, runs: torch.Tensor) -> torch.Tensor:
        return _nibbles(runs).float() - 8


class Fp8(Codec):
    """A panel may straddle two rows of scales, so a block holds both and the output between."""

    gpu_code_dtype, gpu_scale_dtype = torch.int8, torch.float32

    def dequantize(self, rows: QuantizedRows) -> torch.Tensor:
        (count, depth), (outputs, inputs) = rows.codes.shape, rows.scale_block
        scales = _as_floats(rows.scales)[(torch.arange(count) + rows.skipped) // outputs]
        values = rows.codes.view(torch.float8_e4m3fn).float()
        return values * scales.repeat_interleave(inputs, dim=1)[:, :depth]

    def pack(self, rows: QuantizedRows) -> torch.Tensor:
        codes = _in_blocks(rows.codes, BLOCK_DEPTH).transpose(2, 3).flatten(2)
        (panels, blocks, _), (outputs, inputs) = codes.shape, rows.scale_block
        firsts = torch.arange(panels) * PANEL_COLUMNS + rows.skipped
        low = firsts // outputs
        high = (low + 1).clamp(max=len(rows.scales) - 1)
        scales = _as_floats(rows.scales)[:, torch.arange(blocks) * BLOCK_DEPTH // inputs]
        header = torch.zeros(panels, blocks, 4, dtype=torch.float32)
        header[..., 0], header[..., 1] = scales[low], scales[high]
        # The kernels would read a NaN code as a number, so its block gets NaN scales.
        header[(codes & 0x7F).amax(dim=2) == 0x7F] = torch.nan
        header.view(torch.int32)[..., 2] = ((low + 1) * outputs - firsts)[:, None]
        return torch.cat([header.view(torch.uint8), codes], dim=2)

    def example(self, dense: torch.Tensor, random: Random) -> QuantizedRows:
        codes = (dense * 1000).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        scales = (3 + random.normal(2, -(-dense.shape[1] // 128)).abs()) / 4000
        return QuantizedRows(codes, scales, (128, 128), skipped=120)


class Mxfp4(Codec):
    """A checkpoint holds two e2m1 codes in each byte, with the earlier one in the low nibble."""

    run = 4

    def dequantize(self, rows: QuantizedRows) -> torch.Tensor:
        levels = torch.tensor([*_E2M1, *(-level for level in _E2M1)])
        codes = _nibbles(rows.codes[..., None]).flatten(1)
        scales = _as_floats(rows.scales).repeat_interleave(BLOCK_DEPTH, dim=1)
        return levels[codes.int()] * scales[:, : codes.shape[1]]

    def pack(self, rows: QuantizedRows) -> torch.Tensor:
        words = _in_blocks(rows.codes, BLOCK_DEPTH // 2).view(torch.int32).transpose(2, 3)
        # Nibbles 0 to 7 of a word go to the order 0 4 1 5 2 6 3 7, which is that of int4.
        for shift, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
            swapped = (words ^ words >> shift) & mask
            words = words ^ swapped ^ swapped << shift
        codes = words.flatten(2).view(torch.uint8)
        return torch.cat([_in_blocks(rows.scales, 1).flatten(2), codes], dim=2)

    def example(self, dense: torch.Tensor, random: Random) -> QuantizedRows:
        outputs, depth = dense.shape
        scales = random.integers(119, 122, outputs, -(-depth // BLOCK_DEPTH)).to(torch.uint8)
        return QuantizedRows(random.integers(0, 256, outputs, depth // 2).to(torch.uint8), scales)

    def for_gpu(self, codes: torch.Tensor) -> torch.Tensor:
        return _pair_nibbles(self._by_output(codes))


def _nibbles(runs: torch.Tensor) -> torch.Tensor:
    return torch.cat([runs & 15, runs >> 4], dim=-1)


def _pair_nibbles(runs: torch.Tensor) -> torch.Tensor:
    """Puts the codes of two consecutive inputs in each byte."""
    nibbles = _nibbles(runs).flatten(3)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def _as_floats(scales: torch.Tensor) -> torch.Tensor:
    """A scale of one byte is e8m0: the exponent of an fp32 number."""
    is_e8m0 = scales.dtype == torch.uint8
    return (scales.int() << 23).view(torch.float32) if is_e8m0 else scales.float()


def _in_blocks(matrix: torch.Tensor, block_bytes: int) -> torch.Tensor:
    """Returns [panels, blocks, outputs, bytes], padded with zeros."""
    matrix = pad(matrix, (0, -matrix.shape[1] % block_bytes, 0, -len(matrix) % PANEL_COLUMNS))
    return matrix.view(len(matrix) // PANEL_COLUMNS, PANEL_COLUMNS, -1, block_bytes).transpose(1, 2)
