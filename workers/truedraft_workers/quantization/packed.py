"""Packs weights into the layout that the kernels read, and quantizes them on the way if asked.

Packed weights have a type of their own, so that nothing can mistake them for a dense matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, cast

import torch
from torch.nn.functional import channel_shuffle, pad

from truedraft_workers import _native
from truedraft_workers.config.model import Quantization
from truedraft_workers.config.sharding import BLOCK_DEPTH, PANEL_COLUMNS
from truedraft_workers.quantization.codecs import QuantizedRows
from truedraft_workers.quantization.formats import FORMATS, WeightFormat
from truedraft_workers.utils.arena import Arena
from truedraft_workers.utils.startup import SetupError

_FLOATS = {each.codec.dtype: each for each in FORMATS.values() if not each.is_quantized}
_ELEMENTS_PER_READ = 8 << 20
_CODES_PER_READ = 1 << 20
"""Repacking takes several passes, so it is fastest on what fits in the cache."""
_TRANSPOSED_BYTES = 2 << 20
"""For each thread at a time. It stays in the cache, and threads seldom wait for one new page."""


@dataclass(frozen=True)
class Quantizer:
    """Implements `--quantize`. Every kernel set and thread count gives the same codes."""

    quantization: Quantization
    pins: Sequence[int]
    """The CPU of each thread, as `Cores.pins` gives them."""
    kernel_set: str

    def quantize(self, panels: torch.Tensor) -> torch.Tensor:
        """Turns packed panels of floats into [panels, bytes]."""
        format = FORMATS[self.quantization]
        count, blocks = len(panels), panels.shape[1] * panels.shape[3] // BLOCK_DEPTH
        out = torch.empty(count, format.panel_bytes(blocks * BLOCK_DEPTH), dtype=torch.uint8)
        source = _native.Packed(
            panels.data_ptr(), _FLOATS[panels.dtype].native, count, blocks, 0, 0
        )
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
    input_order: torch.Tensor | None = None
    """If what is read has its inputs in another order, the layer's input for each of them."""

    @property
    def format(self) -> WeightFormat:
        return self.quantized[0] if self.quantized else _FLOATS[self.dtype]

    @property
    def panels(self) -> int:
        return -(-len(self.outputs) // PANEL_COLUMNS)


@dataclass(frozen=True)
class PackedMatrix:
    panels: torch.Tensor
    """[panels, bytes] if quantized, or else [panels, depth / run, 32, run]. Zero-padded."""
    bias: torch.Tensor | None
    """[panels, 32] in fp32."""
    depth: int
    format: WeightFormat
    input_order: torch.Tensor | None = None
    """[1 or groups, depth] in int32: the column of the activations that each depth multiplies."""
    rest: "PackedMatrix | None" = None
    """What could not be joined to it: the outputs that follow, or a gate's up projection."""

    @property
    def blocks(self) -> int:
        return -(-self.depth // BLOCK_DEPTH)

    @property
    def parts(self) -> list[Self]:
        """Itself and the rest, each on its own."""
        return [replace(self, rest=None), *cast(Self, self.rest).parts] if self.rest else [self]

    @property
    def padded_outputs(self) -> int:
        return sum(len(part.panels) for part in self.parts) * PANEL_COLUMNS

    def outputs(self, span: range) -> Self:
        """A view of the panels that hold `span`, which must start on a panel's edge."""
        own = len(self.panels) * PANEL_COLUMNS
        rest = None
        if self.rest and span.stop > own:
            rest = self.rest.outputs(range(max(0, span.start - own), span.stop - own))
        panels = slice(span.start // PANEL_COLUMNS, -(-span.stop // PANEL_COLUMNS))
        bias = None if self.bias is None else self.bias[panels]
        return replace(self, panels=self.panels[panels], bias=bias, rest=rest)

    def unpack(self) -> torch.Tensor:
        """A dense copy of a matrix of floats, [padded outputs, depth]."""
        dense = self.panels.transpose(1, 2).reshape(self.padded_outputs, self.blocks * BLOCK_DEPTH)
        return dense[:, : self.depth].contiguous()


def pack(
    shards: Sequence[MatrixShard],
    arena: Arena,
    *,
    alternate: bool = False,
    groups: int = 1,
    quantizer: Quantizer | None = None,
) -> PackedMatrix:
    """Joins shards into one matrix, in which each starts on a new panel.

    With `alternate`, each pair of shards is interleaved by panel, as SwiGLU needs its gate and up
    projections. The shards are those of `groups` matrices, such as experts, one after another.
    Shards that differ in their codes or their order of inputs become parts of their own. Floats of
    different formats are widened to fp32, which holds them all exactly.
    """
    join = partial(pack, arena=arena, groups=groups, quantizer=quantizer)
    quantization = quantizer.quantization if quantizer else None
    formats = [shard.format.under(quantization) for shard in shards]
    each, has_codes = len(shards) // groups, any(format.coding for format in formats)
    for index, shard in enumerate(shards):
        is_other = has_codes and formats[index] is not formats[0]
        if is_other and each == 1:
            raise SetupError(
                f"the experts of one layer are in both {formats[0].name} and "
                f"{formats[index].name}, and they need one format"
            )
        if is_other or not _same_order(shard, shards[index - index % each]):
            if alternate:
                return replace(join(shards[0::2]), rest=join(shards[1::2]))
            return replace(join(shards[:index]), rest=join(shards[index:]))

    format = formats[0] if len(set(formats)) == 1 else _FLOATS[torch.float32]
    depth, count = shards[0].depth, sum(shard.panels for shard in shards)
    panels = arena.zeros((count, *_panel_shape(format, depth)), format.codec.dtype)
    bias = torch.zeros(count, PANEL_COLUMNS, dtype=torch.float32)
    start, together = 0, min(2, len(shards)) if alternate else 1
    for index, shard in enumerate(shards):
        end = start + together * shard.panels
        own = slice(start + index % together, end, together)
        start = end if (index + 1) % together == 0 else start
        _fill(panels[own], format, shard, quantizer)
        if shard.bias is not None:
            bias[own] = pad(shard.bias, (0, -len(shard.bias) % PANEL_COLUMNS)).view_as(bias[own])
    has_bias = any(shard.bias is not None for shard in shards)
    return PackedMatrix(panels, bias if has_bias else None, depth, format, _orders(shards[::each]))


def _same_order(first: MatrixShard, second: MatrixShard) -> bool:
    if first.input_order is None or second.input_order is None:
        return first.input_order is second.input_order
    return torch.equal(first.input_order, second.input_order)


def _orders(groups: Sequence[MatrixShard]) -> torch.Tensor | None:
    if all(shard.input_order is None for shard in groups):
        return None
    plain = torch.arange(groups[0].depth)
    orders = [plain if shard.input_order is None else shard.input_order for shard in groups]
    return torch.stack([order.to(torch.int32) for order in orders])


def _panel_shape(format: WeightFormat, depth: int) -> tuple[int, ...]:
    if format.is_quantized:
        return (format.panel_bytes(depth),)
    run = format.codec.run
    return -(-depth // BLOCK_DEPTH) * BLOCK_DEPTH // run, PANEL_COLUMNS, run


def _fill(
    panels: torch.Tensor, format: WeightFormat, shard: MatrixShard, quantizer: Quantizer | None
) -> None:
    """Reads a few panels at a time, so that no dense copy of a large matrix is ever held."""
    elements = _CODES_PER_READ if shard.quantized else _ELEMENTS_PER_READ
    if shard.format.codec.grid is not None:
        elements //= 2  # Its lookups take more memory, beside weights that take less.
    at_once = max(1, elements // (PANEL_COLUMNS * shard.depth))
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
        dense, panels = dense.view(torch.float32), panels.view(torch.float32)
    # Shuffling a pixel's channels transposes them with vector instructions, four times as fast as a
    # strided copy. So each panel passes for a pixel.
    pixels = dense.reshape(1, len(panels), 1, -1).permute(0, 3, 1, 2)
    at_once = torch.get_num_threads() * max(1, _TRANSPOSED_BYTES // panels[0].nbytes)
    for some, into in zip(pixels.split(at_once, dim=2), panels.split(at_once), strict=True):
        into.copy_(channel_shuffle(some, PANEL_COLUMNS).permute(0, 2, 3, 1).reshape(into.shape))
