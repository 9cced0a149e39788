"""Weights in the layout that the GPU's kernels read. Codes and scales keep their values."""

from dataclasses import dataclass, replace

import torch

from truedraft_workers.ops.gpu.device import Gpu
from truedraft_workers.ops.packed import PackedMatrix
from truedraft_workers.ops.quantizer import BLOCK_DEPTH
from truedraft_workers.sharding import PANEL_COLUMNS

_BYTES_AT_ONCE = 16 << 20
_SCALES: dict[str | None, tuple[int, torch.dtype]] = {
    "int8": (2 * PANEL_COLUMNS, torch.bfloat16),
    "int4": (2 * PANEL_COLUMNS, torch.bfloat16),
    "mxfp4": (PANEL_COLUMNS, torch.uint8),
    "fp8": (16, torch.float32),
}
"""The bytes with which a block starts on the CPU, and what they hold."""


@dataclass(frozen=True, kw_only=True)
class DeviceMatrix(PackedMatrix):
    """`panels` is [panels, blocks, 32 outputs, 32 depths]. Two 4-bit depths share a byte."""

    scales: torch.Tensor | None
    """[panels, blocks, the start of the CPU's block]."""
    sample: PackedMatrix
    """The first panel as the CPU reads it, for the start-up check."""

    def outputs(self, span: range) -> "DeviceMatrix":
        panels = slice(span.start // PANEL_COLUMNS, -(-span.stop // PANEL_COLUMNS))
        bias, scales = (None if x is None else x[panels] for x in (self.bias, self.scales))
        return replace(self, panels=self.panels[panels], bias=bias, scales=scales)

    def unpack(self) -> torch.Tensor:
        raise ValueError("a matrix on a GPU cannot be unpacked")


def to_device(gpu: Gpu, matrix: PackedMatrix) -> DeviceMatrix:
    if isinstance(matrix, DeviceMatrix):
        return matrix
    source, coding = matrix.panels, matrix.quantization
    depths = BLOCK_DEPTH // 2 if coding in ("int4", "mxfp4") else BLOCK_DEPTH
    dtype = torch.int8 if coding in ("int8", "fp8") else source.dtype
    panels = gpu.empty((len(source), matrix.blocks, PANEL_COLUMNS, depths), dtype)
    scale_bytes, scale_dtype = _SCALES.get(coding, (0, torch.uint8))
    scales = gpu.empty((len(source), matrix.blocks, scale_bytes), torch.uint8)
    at_once = max(1, _BYTES_AT_ONCE // max(1, source[:1].nbytes))
    for first in range(0, len(source), at_once):
        some = slice(first, first + at_once)
        blocks = gpu.place(source[some])
        blocks = blocks.view(len(blocks), matrix.blocks, -1)
        if coding:
            scales[some] = blocks[..., :scale_bytes]
        panels[some] = _lay_out(blocks[..., scale_bytes:], coding).view(dtype)
    sample = matrix.outputs(range(PANEL_COLUMNS))
    return DeviceMatrix(
        panels,
        None if matrix.bias is None else gpu.place(matrix.bias),
        matrix.depth,
        coding,
        scales=scales.view(scale_dtype) if coding else None,
        sample=replace(sample, panels=sample.panels.clone()),
    )


def _lay_out(codes: torch.Tensor, coding: str | None) -> torch.Tensor:
    """From [panels, blocks, runs of depths for each output in turn]."""
    together = 4 if coding in ("int8", "int4", "mxfp4") else 1 + (codes.dtype == torch.bfloat16)
    runs: torch.Tensor = codes.unflatten(2, (-1, PANEL_COLUMNS, together)).transpose(2, 3)
    if coding in ("int4", "mxfp4"):
        nibbles = torch.cat([runs & 15, runs >> 4], dim=4).flatten(3)
        return nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return runs.flatten(3) ^ 0x80 if coding == "int8" else runs.flatten(3)
