"""Weights as codes and scales, which `workers/csrc/ops/formats.h` lays out in panels."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch.nn.functional import pad

from truedraft_workers import _native
from truedraft_workers.config.sharding import BLOCK_DEPTH, PANEL_COLUMNS
from truedraft_workers.quantization.codecs import Codec, QuantizedRows, Random, as_floats

_SCALE_DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "e8m0": torch.uint8,
}


@dataclass(frozen=True)
class Fields:
    """Some rows of a matrix, with every code and scale in an element of its own.

    Each tensor has a row for each output, and its elements follow the inputs.
    """

    codes: torch.Tensor
    """uint8, one for each weight."""
    scales: torch.Tensor
    """One for each group of blocks, in a dtype whose values the format's scales can hold."""
    offsets: torch.Tensor | None = None
    """Each group's minimum, or its zero point as an int8 counted from the format's zero."""
    subscales: torch.Tensor | None = None
    """uint8, one for each part of a block. With a minimum, its subscale follows each."""
    grid_indices: torch.Tensor | None = None
    """uint8, one for eight weights."""


class Coded(Codec):
    """A subclass reads the `fields` from the way in which one kind of checkpoint stores them."""

    @cached_property
    def coding(self) -> _native.Coding:
        coding = _native.coding(self.layout)
        assert coding
        return coding

    def fields(self, rows: QuantizedRows) -> Fields:
        raise NotImplementedError

    def dequantize(self, rows: QuantizedRows) -> torch.Tensor:
        fields, coding = self.fields(rows), self.coding
        count, depth = fields.codes.shape
        scales, offsets = as_floats(fields.scales) * coding.unit, fields.offsets
        if offsets is not None:
            offsets = -scales * offsets if coding.offset == "zero_point" else offsets.float()
        span = coding.group * BLOCK_DEPTH
        if fields.subscales is not None:
            parts, span = coding.group * coding.parts, BLOCK_DEPTH // coding.parts
            own = self._subscales(fields.subscales).view(count, -1, 1 if offsets is None else 2)
            scales = scales.repeat_interleave(parts, 1)[:, : own.shape[1]] * own[..., 0]
            if offsets is not None:
                offsets = offsets.repeat_interleave(parts, 1) * own[..., 1]
        weights = _padded(self._levels(fields.codes), span).view(count, -1, span)
        weights = weights * scales[..., None]
        return (weights if offsets is None else weights + offsets[..., None]).flatten(1)[:, :depth]

    def pack(self, rows: QuantizedRows) -> torch.Tensor:
        return self.pack_fields(self.fields(rows))

    def example(self, outputs: int, depth: int, random: Random) -> torch.Tensor:
        coding, depth = self.coding, -(-depth // BLOCK_DEPTH) * BLOCK_DEPTH
        groups = -(-depth // (coding.group * BLOCK_DEPTH))

        def below(limit: int, count: int) -> torch.Tensor:
            return random.integers(0, limit, outputs, count).to(torch.uint8)

        codes, subscales = below(1 << coding.bits, depth), None
        if coding.levels == "floating":
            codes &= 0xFE  # Not NaN.
        size = float(self._levels(codes).abs().max()) * coding.unit * depth**0.5
        if coding.subscale != "none":
            count = groups * coding.group * coding.parts * (2 if coding.offset == "minimum" else 1)
            subscales = below({"byte": 256, "e4m3": 127}.get(coding.subscale, 16), count)
            size *= float(self._subscales(subscales).abs().max())
        scales = random.normal(outputs, groups) / size
        offsets = None
        if coding.offset == "minimum":
            offsets = -scales * (1 << coding.bits - 1)
        elif coding.offset == "zero_point":
            offsets = (below(16, groups) - 8).view(torch.int8)
        if coding.scale == "e8m0":
            scales = (scales.abs().view(torch.int32) >> 23).to(torch.uint8)
        return self.pack_fields(Fields(codes, scales, offsets, subscales, below(256, depth // 8)))

    def _levels(self, codes: torch.Tensor) -> torch.Tensor:
        if self.coding.levels == "floating":
            return codes.view(torch.float8_e4m3fn).float() / 256
        if self.coding.levels == "linear":
            return codes.float() - self.coding.zero
        return torch.tensor(self.coding.values, dtype=torch.float32)[codes.int()]

    def _subscales(self, stored: torch.Tensor) -> torch.Tensor:
        if self.coding.subscale == "e4m3":
            return (stored.to(torch.int16) << 7).view(torch.float16).float()
        values = stored.view(torch.int8).float()
        return 2 * values + 1 if self.coding.subscale == "odd" else values

    def pack_fields(self, fields: Fields) -> torch.Tensor:
        coding, dtype = self.coding, _SCALE_DTYPES[self.coding.scale]
        groups, blocks = fields.scales.shape[1], -(-fields.codes.shape[1] // BLOCK_DEPTH)
        header = [fields.scales.to(dtype)]
        if fields.offsets is not None:
            header.append(fields.offsets.to(dtype if coding.offset == "minimum" else torch.int8))
        if (subscales := fields.subscales) is not None:
            subscales = _padded(subscales, coding.group * coding.parts)
            if coding.subscale in ("nibble", "odd"):
                subscales = subscales[:, 0::2] | subscales[:, 1::2] << 4
            header.append(subscales)
        codes = _padded(fields.codes, coding.group * BLOCK_DEPTH).view(torch.int32)
        if coding.levels == "grid":
            assert fields.grid_indices is not None
            indices = _padded(fields.grid_indices, coding.group * BLOCK_DEPTH // 8)
            planes = [indices, _plane(codes, 2, 1)]
        else:
            widths = [width for width in (8, 4, 2, 1) if coding.bits & width]
            planes = [_plane(codes, sum(widths[:i]), width) for i, width in enumerate(widths)]
        all_blocks = torch.cat([_in_panels(each, groups * coding.group) for each in planes], dim=2)
        pieces = [_in_panels(each, groups) for each in header]
        panels = torch.cat([*pieces, all_blocks.view(len(all_blocks), groups, -1)], dim=2)
        return panels.flatten(1)[:, : coding.panel_bytes(blocks)]


class Mxfp4(Coded):
    def fields(self, rows: QuantizedRows) -> Fields:
        assert rows.scales is not None
        return Fields(nibbles(rows.codes), rows.scales)


def nibbles(pairs: torch.Tensor) -> torch.Tensor:
    """Gives a byte to each 4-bit code. The earlier of a pair is in the low nibble."""
    wide = pairs.to(torch.int16)
    return ((wide | wide << 4) & 0x0F0F).view(torch.uint8)


def _plane(quads: torch.Tensor, low: int, width: int) -> torch.Tensor:
    """Packs `width` bits of each code, from bit `low` on. A quad is four codes in an int32."""
    if width == 8:
        return quads
    fields = quads >> low & ((1 << width) - 1) * 0x01010101
    words = fields[:, 0::2] | fields[:, 1::2] << 4
    while width < 4:
        words, width = words[:, 0::2] | words[:, 1::2] << width, 2 * width
    return words


def _padded(matrix: torch.Tensor, unit: int) -> torch.Tensor:
    """Pads the rows with zeros to a multiple of `unit`."""
    missing = -matrix.shape[1] % unit
    return (pad(matrix, (0, missing)) if missing else matrix).contiguous()


def _in_panels(matrix: torch.Tensor, pieces: int) -> torch.Tensor:
    """Returns [panels, pieces, bytes], in which each element is beside those of the other rows."""
    if missing := -len(matrix) % PANEL_COLUMNS:
        matrix = pad(matrix, (0, 0, 0, missing))
    columns = matrix.view(-1, PANEL_COLUMNS, matrix.shape[1]).transpose(1, 2).contiguous()
    return columns.view(torch.uint8).view(len(columns), pieces, -1)
