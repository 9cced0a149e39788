"""The block types of GGUF files. Each function takes a type's blocks apart, and changes no value.

An argument is one member of a row's blocks, as bytes. `d` is the scale and `m` the minimum.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from importlib.resources import files

import torch
from torch import Tensor

from truedraft_workers.config.sharding import BLOCK_DEPTH
from truedraft_workers.quantization.codecs import QuantizedRows
from truedraft_workers.quantization.coded import Coded, Fields


def _q4_0(d: Tensor, codes: Tensor) -> Fields:
    return Fields(_split(codes, 4, 16), _half(d))


def _q4_1(d: Tensor, m: Tensor, codes: Tensor) -> Fields:
    return Fields(_split(codes, 4, 16), _half(d), _half(m))


def _q5_0(d: Tensor, high: Tensor, low: Tensor) -> Fields:
    return Fields(_split(low, 4, 16) | _split(high, 1, to=4), _half(d))


def _q5_1(d: Tensor, m: Tensor, high: Tensor, low: Tensor) -> Fields:
    return replace(_q5_0(d, high, low), offsets=_half(m))


def _q8_0(d: Tensor, levels: Tensor) -> Fields:
    return Fields(levels ^ 0x80, _half(d))


def _q2_k(subscales: Tensor, codes: Tensor, d: Tensor, m: Tensor) -> Fields:
    return Fields(_split(codes, 2, 32), _half(d), -_half(m), _split(subscales, 4))


def _q3_k(high: Tensor, low: Tensor, sub_low: Tensor, sub_high: Tensor, d: Tensor) -> Fields:
    subscales = _split(sub_low, 4, 8) | _split(sub_high, 2, 4, to=4)
    return Fields(_split(low, 2, 32) | _split(high, 1, 32, to=2), _half(d), None, subscales - 32)


def _q4_k(d: Tensor, m: Tensor, first: Tensor, last: Tensor, codes: Tensor) -> Fields:
    """`first` is four subscales and four of the minimum. Its top bits complete `last`'s nibbles."""
    six_bits = torch.stack([first & 63, _split(last, 4, 4) | first >> 6 << 4])
    subscales = six_bits.view(2, len(d), -1, 2, 4).permute(1, 2, 0, 4, 3).flatten(1)
    return Fields(_split(codes, 4, 32), _half(d), -_half(m), subscales)


def _q5_k(d: Tensor, m: Tensor, first: Tensor, last: Tensor, high: Tensor, low: Tensor) -> Fields:
    fields = _q4_k(d, m, first, last, low)
    return replace(fields, codes=fields.codes | _split(high, 1, 32, to=4))


def _q6_k(low: Tensor, high: Tensor, subscales: Tensor, d: Tensor) -> Fields:
    return Fields(_split(low, 4, 64) | _split(high, 2, 32, to=4), _half(d), None, subscales)


def _iq4_xs(d: Tensor, sub_high: Tensor, sub_low: Tensor, codes: Tensor) -> Fields:
    subscales = _split(sub_low, 4) | _split(sub_high, 2, to=4)
    return Fields(_split(codes, 4, 16), _half(d), None, subscales - 32)


def _mxfp4(powers: Tensor, codes: Tensor) -> Fields:
    return Fields(_split(codes, 4, 16), powers)


def _nvfp4(subscales: Tensor, codes: Tensor) -> Fields:
    """llama.cpp ignores a subscale's sign bit, and takes 0x7F for zero."""
    groups = -(-2 * codes.shape[1] // (8 * BLOCK_DEPTH))
    subscales = subscales.masked_fill(subscales == 0x7F, 0) & 0x7F
    return Fields(_split(codes, 4, 8), torch.ones(len(codes), groups), None, subscales)


def _iq1_s(d: Tensor, low: Tensor, rest: Tensor) -> Fields:
    """16 bits for 32 weights hold the top of four indices, a subscale, and the shift's sign."""
    words = rest.view(torch.int16).int()
    signs = (words < 0).repeat_interleave(4, 1)
    subscales = (words >> 12 & 7).to(torch.uint8).repeat_interleave(2, 1)
    return Fields(_iq1_codes(low, _bit_fields(words, 3, 4), signs), _half(d), None, subscales)


def _iq1_m(low: Tensor, high: Tensor, rest: Tensor) -> Fields:
    """Each 16 bits of `rest` hold four subscales and a quarter of the scale."""
    words, nibbles = rest.view(torch.int16).int(), _split(high, 4).int()
    quarters = (words >> 12 & 15).view(len(words), -1, 4) << torch.tensor([0, 4, 8, 12])
    scales = quarters.sum(2).to(torch.int16).view(torch.float16)
    subscales = _bit_fields(words, 3, 4).to(torch.uint8)
    return Fields(_iq1_codes(low, nibbles & 7, nibbles > 7), scales, None, subscales)


def _iq1_codes(low: Tensor, high: Tensor, shifted_down: Tensor) -> Tensor:
    signs = shifted_down.to(torch.uint8).repeat_interleave(8, 1)
    return _look_up("iq1", low.int() | high << 8) | signs << 2


def _iq2_xxs(d: Tensor, blocks: Tensor) -> Fields:
    indices, rest = (each.flatten(1) for each in blocks.view(len(d), -1, 2, 4).unbind(2))
    signs, subscales = _signs_and_subscales(rest.contiguous(), 2)
    return Fields(_look_up("iq2_xxs", indices.int()) | signs, _half(d), None, subscales, indices)


def _iq2_xs(d: Tensor, pairs: Tensor, subscales: Tensor) -> Fields:
    words = pairs.view(torch.int16).int()
    codes = _look_up("iq2_xs", words & 511) | _even_signs(words >> 9 & 127, 2)
    return Fields(codes, _half(d), None, _split(subscales, 4))


def _iq2_s(d: Tensor, low: Tensor, signs: Tensor, high: Tensor, subscales: Tensor) -> Fields:
    codes = _look_up("iq2_s", low.int() | _split(high, 2).int() << 8) | _split(signs, 1, to=2)
    return Fields(codes, _half(d), None, _split(subscales, 4))


def _iq3_xxs(d: Tensor, indices: Tensor, rest: Tensor) -> Fields:
    signs, subscales = _signs_and_subscales(rest, 3)
    return Fields(_look_up("iq3_xxs", indices.int()) | signs, _half(d), None, subscales)


def _iq3_s(d: Tensor, low: Tensor, high: Tensor, signs: Tensor, subscales: Tensor) -> Fields:
    codes = _look_up("iq3_s", low.int() | _split(high, 1).int() << 8) | _split(signs, 1, to=3)
    return Fields(codes, _half(d), None, _split(subscales, 4))


_BLOCKS: dict[str, tuple[Callable[..., Fields], tuple[int, ...]]] = {
    "Q4_0": (_q4_0, (2, 16)),
    "Q4_1": (_q4_1, (2, 2, 16)),
    "Q5_0": (_q5_0, (2, 4, 16)),
    "Q5_1": (_q5_1, (2, 2, 4, 16)),
    "Q8_0": (_q8_0, (2, 32)),
    "Q2_K": (_q2_k, (16, 64, 2, 2)),
    "Q3_K": (_q3_k, (32, 64, 8, 4, 2)),
    "Q4_K": (_q4_k, (2, 2, 8, 4, 128)),
    "Q5_K": (_q5_k, (2, 2, 8, 4, 32, 128)),
    "Q6_K": (_q6_k, (128, 64, 16, 2)),
    "IQ4_NL": (_q4_0, (2, 16)),
    "IQ4_XS": (_iq4_xs, (2, 2, 4, 128)),
    "GGML_MXFP4": (_mxfp4, (1, 16)),
    "GGML_NVFP4": (_nvfp4, (4, 32)),
    "IQ1_S": (_iq1_s, (2, 32, 16)),
    "IQ1_M": (_iq1_m, (32, 16, 8)),
    "IQ2_XXS": (_iq2_xxs, (2, 64)),
    "IQ2_XS": (_iq2_xs, (2, 64, 8)),
    "IQ2_S": (_iq2_s, (2, 32, 32, 8, 8)),
    "IQ3_XXS": (_iq3_xxs, (2, 64, 32)),
    "IQ3_S": (_iq3_s, (2, 64, 8, 32, 4)),
}
"""Each type's function, and the bytes of its block's members."""


class Ggml(Coded):
    def fields(self, rows: QuantizedRows) -> Fields:
        """NVFP4 can come with one more scale, for the whole tensor."""
        take_apart, sizes = _BLOCKS[self.name.upper()]
        members = rows.codes.view(len(rows.codes), -1, sum(sizes)).split(sizes, dim=2)
        dense = (each.clone(memory_format=torch.contiguous_format) for each in members)
        fields = take_apart(*(each.flatten(1) for each in dense))
        if rows.scales is None:
            return fields
        return replace(fields, scales=fields.scales * rows.scales.float().reshape(()))

    @cached_property
    def grid(self) -> Tensor | None:
        if self.coding.levels != "grid":
            return None
        entries = _grid(self.name).view(torch.int32)
        return entries[:, 0] | entries[:, 1] << 4


def _half(stored: Tensor) -> Tensor:
    return stored.view(torch.float16)


def _split(packed: Tensor, width: int, run: int = 1, to: int = 0) -> Tensor:
    """Gives each field of `width` bits a byte, in which it starts at bit `to`.

    The lowest fields of a run of bytes come first, then their next fields, and so on.
    """
    shifts, mask = range(0, 8, width), (1 << width) - 1
    if run == 1:
        table = (torch.arange(256)[:, None] >> torch.tensor(shifts) & mask) << to
        return _take(table.to(torch.uint8), packed.int())
    # Whole words move several bytes at a time.
    words = packed.view(torch.int64 if run % 8 == 0 else torch.int32).flatten()
    ones = int.from_bytes(b"\1" * words.element_size())
    runs = words.view(-1, run // words.element_size())
    fields = torch.stack([(runs >> shift & mask * ones) << to for shift in shifts], dim=1)
    return fields.view(torch.uint8).view(len(packed), -1)


def _bit_fields(words: Tensor, width: int, count: int) -> Tensor:
    shifts = torch.arange(0, count * width, width, dtype=torch.int32)
    return (words[..., None] >> shifts & (1 << width) - 1).flatten(1)


def _signs_and_subscales(stored: Tensor, to: int) -> tuple[Tensor, Tensor]:
    """A word holds seven signs for each eight of 32 weights, and then a subscale."""
    words = stored.view(torch.int32)
    return _even_signs(_bit_fields(words, 7, 4), to), (words >> 28 & 15).to(torch.uint8)


def _even_signs(sevens: Tensor, to: int) -> Tensor:
    """Eight weights have an even number of minus signs, so the last follows from the others."""
    table = torch.arange(128)[:, None] >> torch.arange(8) & 1
    table[:, 7] = table.sum(1) % 2
    return _take((table << to).to(torch.uint8), sevens)


def _look_up(grid: str, indices: Tensor) -> Tensor:
    return _take(_grid(grid), indices)


def _take(table: Tensor, indices: Tensor) -> Tensor:
    """Puts a row of the table's bytes in place of each index."""
    words = table.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[table.shape[1]])
    return words[:, 0].index_select(0, indices.flatten()).view(torch.uint8).view(len(indices), -1)


@cache
def _grid(name: str) -> Tensor:
    """[entries, weights]"""
    lines = files(__package__).joinpath("iq_grids.txt").read_text().splitlines()
    _, *entries = next(line for line in lines if line.startswith(f"{name} ")).split()
    return torch.tensor([list(map(int, entry)) for entry in entries], dtype=torch.uint8)
