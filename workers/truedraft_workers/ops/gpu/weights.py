"""Moves packed weights to a GPU, and describes their layout to the kernels."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import torch

from truedraft_workers.config.sharding import BLOCK_DEPTH, PANEL_COLUMNS
from truedraft_workers.ops.gpu.device import Gpu
from truedraft_workers.quantization.formats import WeightFormat
from truedraft_workers.quantization.packed import PackedMatrix

_BYTES_AT_ONCE = 16 << 20


@dataclass(frozen=True)
class Coding:
    """A row of `csrc/ops/formats.h` as a kernel's constant, which Triton knows by its `repr`."""

    bits: int
    zero: int
    group: int
    parts: int
    scale: str
    unit: float
    subscale: str
    offset: str
    levels: str
    low_values: int
    high_values: int
    """The 16 bytes of a table, as two signed 64-bit words."""
    header_bytes: int
    code_bytes: int


@cache
def coding_of(format: WeightFormat) -> Coding | None:
    if not (row := format.coding):
        return None
    low_values, high_values = np.array(row.values, np.int8).view(np.int64).tolist()
    return Coding(
        bits=row.bits,
        zero=row.zero,
        group=row.group,
        parts=row.parts,
        scale=row.scale,
        unit=row.unit,
        subscale=row.subscale,
        offset=row.offset,
        levels=row.levels,
        low_values=low_values,
        high_values=high_values,
        header_bytes=row.header_bytes,
        code_bytes=row.panel_bytes(1) - row.header_bytes,
    )


@dataclass(frozen=True, kw_only=True)
class DeviceMatrix(PackedMatrix):
    """With a coding, `panels` are the CPU's bytes. Others are [panels, blocks, outputs, inputs]."""

    scales: torch.Tensor | None
    """For block-scaled FP8, the header of each block: [panels, blocks, 4]."""
    grid: torch.Tensor | None
    sample: PackedMatrix
    """The first panel as the CPU reads it, for the start-up check."""

    def outputs(self, span: range) -> Self:
        view = super().outputs(span)
        if self.scales is None:
            return view
        return replace(view, scales=self.scales[span.start // PANEL_COLUMNS :][: len(view.panels)])

    def unpack(self) -> torch.Tensor:
        raise ValueError("a matrix on a GPU cannot be unpacked")


def to_device(gpu: Gpu, matrix: PackedMatrix) -> DeviceMatrix:
    if isinstance(matrix, DeviceMatrix):
        return matrix
    format = matrix.format
    panels, scales = (gpu.place(matrix.panels), None) if format.coding else _by_output(gpu, matrix)
    bias, order, grid = (
        None if each is None else gpu.place(each)
        for each in (matrix.bias, matrix.input_order, format.codec.grid)
    )
    sample = matrix.parts[0].outputs(range(PANEL_COLUMNS))
    return DeviceMatrix(
        panels,
        bias,
        matrix.depth,
        format,
        order,
        matrix.rest and to_device(gpu, matrix.rest),
        scales=scales,
        grid=grid,
        sample=replace(sample, panels=sample.panels.clone()),
    )


def _by_output(gpu: Gpu, matrix: PackedMatrix) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Puts each output's inputs side by side in a block, and any headers in a tensor of theirs."""
    source, format = matrix.panels, matrix.format
    header_bytes = format.block_bytes - PANEL_COLUMNS * BLOCK_DEPTH * source.itemsize
    panels = gpu.empty((len(source), matrix.blocks, PANEL_COLUMNS, BLOCK_DEPTH), source.dtype)
    headers = gpu.empty((len(source), matrix.blocks, header_bytes), torch.uint8)
    at_once = max(1, _BYTES_AT_ONCE // max(1, source[:1].nbytes))
    for first in range(0, len(source), at_once):
        some = slice(first, first + at_once)
        blocks = gpu.place(source[some])
        blocks = blocks.view(len(blocks), matrix.blocks, -1)
        if header_bytes:
            headers[some] = blocks[..., :header_bytes]
        runs = blocks[..., header_bytes:].unflatten(2, (-1, PANEL_COLUMNS, format.codec.run))
        panels[some] = runs.transpose(2, 3).flatten(3)
    return panels, headers.view(torch.float32) if header_bytes else None
