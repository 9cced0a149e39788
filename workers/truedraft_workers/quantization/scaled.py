"""The codecs of AWQ, GPTQ, compressed-tensors and their kin, whose scales are tensors of their own.

A weight is scale * (code - zero point). The codes of a 32-bit word fill it from its low bits.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from truedraft_workers.config.checkpoint import Packing, TensorInfo
from truedraft_workers.config.sharding import BLOCK_DEPTH
from truedraft_workers.quantization.codecs import QuantizedRows
from truedraft_workers.quantization.coded import Coded, Fields, nibbles
from truedraft_workers.utils.startup import SetupError

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
"""Where a word has each of its eight outputs."""


class _Scaled(Coded):
    def _by_group(self, values: Tensor, rows: QuantizedRows, depth: int) -> Tensor:
        """Repeats the stored scales or zero points, for each row and each group of the layout."""
        starts = torch.arange(0, depth, self.coding.group * BLOCK_DEPTH)
        return values[:, starts // rows.scale_block[1]].expand(len(rows.codes), -1)


class Integers(_Scaled):
    """Takes the rows of an `IntegerMatrix`."""

    def fields(self, rows: QuantizedRows) -> Fields:
        assert rows.scales is not None
        depth = rows.codes.shape[1]
        scales = self._by_group(rows.scales, rows, depth)
        if self.coding.offset != "zero_point":
            return Fields(rows.codes, scales)
        if rows.zeros is None:
            return Fields(rows.codes, scales, torch.zeros(scales.shape, dtype=torch.int8))
        offsets = (rows.zeros - self.coding.zero).view(torch.int8)
        return Fields(rows.codes, scales, self._by_group(offsets, rows, depth))


class Fp8Channel(_Scaled):
    def fields(self, rows: QuantizedRows) -> Fields:
        assert rows.scales is not None
        scales = self._by_group(rows.scales.float(), rows, rows.codes.shape[1])
        # The kernels would read a NaN code as a number, so its row gets NaN scales.
        has_nan = (rows.codes & 0x7F).amax(dim=1, keepdim=True) == 0x7F
        return Fields(rows.codes, scales.masked_fill(has_nan, torch.nan))


class Nvfp4(_Scaled):
    def fields(self, rows: QuantizedRows) -> Fields:
        assert rows.scales is not None
        assert rows.factor is not None
        codes = nibbles(rows.codes)
        groups = -(-codes.shape[1] // (self.coding.group * BLOCK_DEPTH))
        # The kernels would misread a scale that is NaN or negative, as no quantizer writes it.
        is_damaged = rows.scales.amax(dim=1, keepdim=True) >= 0x7F
        scales = rows.factor.expand(len(codes), groups).masked_fill(is_damaged, torch.nan)
        return Fields(codes, scales, None, rows.scales)


@dataclass(frozen=True)
class IntegerMatrix:
    """The whole tensors of a matrix, as they are mapped from its file."""

    info: TensorInfo
    bits: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None

    def rows(self, rows: range) -> QuantizedRows:
        """Gives each code and zero point an unsigned byte, and sorts the inputs by group."""
        assert self.info.scales
        packing, block = self.info.scales.packing, self.info.scales.block
        own, words = slice(rows.start, rows.stop), self.codes.flatten()
        if packing in (None, "signed"):
            codes = self.codes[own] ^ 0x80 if packing else self._unpacked(self.codes[own])
            own = own if block[0] == 1 else slice(None)
            scales, zeros = self.scales[own], self.zeros
            if zeros is not None:
                is_packed = zeros.dtype == torch.int32
                zeros = self._outputs(zeros.T, rows) if is_packed else zeros[own] + self._middle
        else:
            (outputs, depth), words = self.info.shape, words.view(torch.int32)
            if packing == "awq":
                codes = self._outputs(words.view(depth, -1), rows, packing)
            else:
                codes = self._unpacked(words.view(-1, outputs)[:, own].T)
            scales, zeros = self.scales[:, own].T, self._zeros(rows, packing)
        codes = codes if self.order is None else codes.index_select(1, self.order)
        return QuantizedRows(codes, scales, block, zeros=zeros)

    @property
    def _middle(self) -> int:
        return 1 << self.bits - 1

    def _zeros(self, rows: range, packing: Packing) -> Tensor | None:
        assert self.zeros is not None
        zeros = self._outputs(self.zeros, rows, packing)
        if packing == "gptq_symmetric":
            # Published files that say they are version 1 hold either of these.
            if not ((zeros == self._middle) | (zeros == self._middle - 1)).all():
                raise SetupError(
                    f"{self.info.stored_as} has zero points off the middle, "
                    "but quantization_config says sym: true"
                )
            return None
        return zeros + 1 & (1 << self.bits) - 1 if packing == "gptq" else zeros

    def _outputs(self, words: Tensor, rows: range, packing: Packing | None = None) -> Tensor:
        """Takes some outputs from words that hold consecutive ones, as [outputs, len(words)]."""
        each = 32 // self.bits
        words = words[:, rows.start // each : -(-rows.stop // each)].T.contiguous()
        if packing == "gptq_words":
            words = words + 0xFFFFFFFF // ((1 << self.bits) - 1)
        places = torch.tensor(_AWQ_NIBBLES if packing == "awq" else range(each), dtype=torch.int32)
        codes = (words[:, None] >> self.bits * places[:, None]).to(torch.uint8).flatten(0, 1)
        return codes[rows.start % each :][: len(rows)] & (1 << self.bits) - 1

    def _unpacked(self, packed: Tensor) -> Tensor:
        stored = packed.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return nibbles(stored) if self.bits == 4 else stored


def order_of(info: TensorInfo, groups: Tensor) -> Tensor | None:
    """The inputs sorted by their group indices, or None if they already are."""
    assert info.scales
    size, ranked = info.scales.block[1], groups.long().sort(stable=True)
    if not torch.equal(ranked.values, torch.arange(len(groups)) // size):
        raise SetupError(f"the g_idx of {info.stored_as} does not give each group {size} inputs")
    return None if torch.equal(ranked.values, groups.long()) else ranked.indices
