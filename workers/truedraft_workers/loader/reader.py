"""Reads a rank's slices of a checkpoint's tensors, and packs them for the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from truedraft_workers.config.checkpoint import Checkpoint, LowRank, Merge, TensorInfo
from truedraft_workers.loader.conversions import (
    input_places,
    original_dtype,
    original_values,
    stored_places,
)
from truedraft_workers.loader.lora_merge import add_product
from truedraft_workers.loader.shapes import D2T
from truedraft_workers.loader.weight_files import map_rows, total_bytes
from truedraft_workers.quantization.codecs import QuantizedRows
from truedraft_workers.quantization.formats import FORMAT_OF_DTYPE, size_in_file
from truedraft_workers.quantization.packed import MatrixShard, PackedMatrix, Quantizer, pack
from truedraft_workers.quantization.scaled import IntegerMatrix, Integers, order_of
from truedraft_workers.utils.arena import Arena
from truedraft_workers.utils.startup import Progress, SetupError, no_progress

_TORCH_DTYPES = {dtype: each.codec.dtype for dtype, each in FORMAT_OF_DTYPE.items()}
_TORCH_DTYPES |= {"I64": torch.int64, "I32": torch.int32}

_Slice = tuple[str, range]
"""The name of a linear layer, and some of its outputs."""


def read_rows(info: TensorInfo, rows: range) -> torch.Tensor:
    """Some rows of a tensor as they are stored. Quantized codes and e8m0 scales come as bytes."""
    if info.conversion and info.conversion.transposed:
        stored = _whole(replace(info, shape=info.shape[::-1], conversion=None))
        return stored[:, rows.start : rows.stop].T.contiguous()
    dtype, shape = _TORCH_DTYPES.get(info.dtype, torch.uint8), (len(rows), *info.shape[1:])
    if dtype == torch.uint8 and len(shape) == 2:
        shape = (len(rows), size_in_file(info.dtype, shape[1:]))
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    values = torch.frombuffer(map_rows(info, rows), dtype=torch.uint8)
    # Packing moves whole words, which a file need not have aligned.
    is_aligned = values.data_ptr() % max(dtype.itemsize, 4) == 0
    return (values if is_aligned else values.clone()).view(dtype).view(shape)


def _whole(info: TensorInfo) -> torch.Tensor:
    return read_rows(info, range(info.shape[0]))


def _group_order(info: TensorInfo) -> torch.Tensor | None:
    groups = info.scales.groups if info.scales else None
    return order_of(info, _whole(groups)) if groups else None


def _merged(info: TensorInfo, merge: Merge, rows: range, values: torch.Tensor) -> torch.Tensor:
    dtype = _TORCH_DTYPES[merge.dtype]
    if info.converted_values == "widened":
        dtype = original_dtype(_whole(info)).dtype
    if not (merge.low_rank and rows):
        return values.to(dtype)
    return add_product(values, *_factors(merge.low_rank, rows), merge.low_rank.scale, dtype)


def _factors(low_rank: LowRank, rows: range) -> tuple[torch.Tensor, torch.Tensor]:
    """[rows, rank] and [rank, inputs]."""
    a, b, expert, experts = low_rank.a, low_rank.b, low_rank.expert, low_rank.experts
    if low_rank.transposed:
        left, right = _whole(a).T[rows.start : rows.stop], _whole(b).T
    else:
        rank, first = a.shape[0] // experts, low_rank.first_row
        left = read_rows(b, range(first + rows.start, first + rows.stop))[:, expert::experts]
        right = read_rows(a, range(expert * rank, (expert + 1) * rank))
    if not (left.isfinite().all() and right.isfinite().all()):
        raise SetupError(f"{a.stored_as} or its lora_B in {a.file} holds a NaN or an infinity")
    return left, right


class ShardReader:
    """Reads for rank `index` of `ranks`. Most methods take the name of a module, not a tensor."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        index: int,
        ranks: int,
        progress: Progress = no_progress,
        quantizer: Quantizer | None = None,
        move: Callable[[PackedMatrix], PackedMatrix] | None = None,
    ) -> None:
        """`move` takes each matrix to a GPU once it is packed, so the host never holds them all."""
        self.index = index
        self.ranks = ranks
        self.bytes_read = 0
        self.packed_bytes = 0
        """The bytes of the matrices that one token goes through, without its unused experts."""
        self.matrices: list[PackedMatrix] = []
        self.checkpoint = checkpoint
        self._progress = progress
        self._quantizer = quantizer
        self._move = move
        self._reported: set[str] = set()
        self._bytes_reported = 0
        self._arena = Arena()
        self._mapped: IntegerMatrix | None = None

    def outputs_of(self, name: str) -> int:
        return self.checkpoint.tensors[f"{name}.weight"].shape[0]

    def floats(self, name: str) -> torch.Tensor:
        """A whole weight of any shape, in fp32."""
        return self.tensor(f"{name}.weight")

    def bias(self, name: str) -> torch.Tensor:
        return self.tensor(f"{name}.bias")

    def tensor(self, name: str, rows: range | None = None) -> torch.Tensor:
        """A tensor by its full name, in fp32 or, if it holds integers, in int64."""
        shape = self.checkpoint.tensors[name].shape
        values = self._read(name, range(shape[0]) if rows is None else rows)
        self._mapped = None
        self._report_progress(name)
        return values.to(torch.float32 if values.is_floating_point() else torch.int64, copy=True)

    def draft_ids(self) -> torch.Tensor:
        """The target's id for each output of a reduced head, in int64. They rise strictly."""
        offsets = self.tensor(D2T)
        return offsets + torch.arange(len(offsets))

    def matrix(
        self,
        slices: Sequence[_Slice],
        *,
        alternate: bool = False,
        precise: bool = False,
        unquantized: bool = False,
        experts: int = 1,
        share: float = 1.0,
    ) -> PackedMatrix:
        """Packs some outputs of one or more linear layers, with their biases, as one matrix.

        A `precise` matrix is never quantized below int8. A token goes through `share` of it.
        """
        quantizer = None if unquantized else self._quantizer
        if quantizer and precise:
            quantizer = replace(quantizer, quantization="int8")
        shards = [self._shard(*each) for each in slices]
        return self._pack(slices, shards, alternate, quantizer, experts, share)

    def transposed(self, slices: Sequence[_Slice]) -> PackedMatrix:
        """Packs the transpose of each slice. Quantized weights are widened to fp32 for that."""

        def transpose(name: str, outputs: range) -> MatrixShard:
            shard, in_order = self._shard(name, outputs), partial(self._read, f"{name}.weight")
            read = shard.read if shard.input_order is None else in_order
            return MatrixShard(
                range(shard.depth),
                len(shard.outputs),
                shard.dtype,
                lambda span: read(shard.outputs).T[span.start : span.stop].contiguous(),
            )

        return self._pack(slices, [transpose(*each) for each in slices], False, self._quantizer)

    def computed(self, name: str, weights: torch.Tensor, outputs: range) -> PackedMatrix:
        """Packs some outputs of a layer whose `weights` the caller has made of the stored ones."""
        has_bias = f"{name}.bias" in self.checkpoint.tensors
        shard = MatrixShard(
            outputs,
            weights.shape[1],
            weights.dtype,
            lambda rows: weights[rows.start : rows.stop],
            self.tensor(f"{name}.bias", outputs) if has_bias else None,
        )
        return self._pack([(name, outputs)], [shard], False, None)

    def _pack(
        self,
        slices: Sequence[_Slice],
        shards: Sequence[MatrixShard],
        alternate: bool,
        quantizer: Quantizer | None,
        experts: int = 1,
        share: float = 1.0,
    ) -> PackedMatrix:
        packed = pack(shards, self._arena, alternate=alternate, groups=experts, quantizer=quantizer)
        self._mapped = None
        self.packed_bytes += round(share * sum(part.panels.nbytes for part in packed.parts))
        packed = self._move(packed) if self._move else packed
        self.matrices += packed.parts
        for name, _ in slices:
            self._report_progress(f"{name}.weight")
        return packed

    def _shard(self, name: str, outputs: range) -> MatrixShard:
        tensors, weight = self.checkpoint.tensors, f"{name}.weight"
        info = tensors[weight]
        bias = self.tensor(f"{name}.bias", outputs) if f"{name}.bias" in tensors else None
        format, read = FORMAT_OF_DTYPE[info.as_loaded.dtype], partial(self._read, weight)
        if info.converted_values == "widened":
            # The products of a bf16 matrix round their activations, so its first dtype matters.
            whole = original_dtype(read(range(info.shape[0])))
            return MatrixShard(
                outputs,
                info.shape[1],
                whole.dtype,
                lambda rows: whole[rows.start : rows.stop],
                bias,
            )
        if not format.is_quantized:
            return MatrixShard(outputs, info.shape[1], format.codec.dtype, read, bias)
        # Inputs cannot leave their blocks, so the kernels reorder the activations instead.
        order = _group_order(info) if (places := input_places(info)) is None else places.argsort()
        if order is not None and name.endswith("embed_tokens"):
            raise SetupError(
                f"{info.stored_as} is an embedding in act-order, which is not supported"
            )
        return MatrixShard(
            outputs,
            info.shape[1],
            torch.float32,
            partial(self._read_values, info),
            bias,
            (format, partial(self._read_quantized, info)),
            order,
        )

    def _read(self, tensor: str, rows: range) -> torch.Tensor:
        info = self.checkpoint.tensors[tensor]
        values = self._read_values(info, rows)
        if (order := _group_order(info)) is not None:
            return values.index_select(1, order.argsort())
        values = original_values(info, rows, values)
        return _merged(info, info.merge, rows, values) if info.merge else values

    def _read_values(self, info: TensorInfo, rows: range) -> torch.Tensor:
        if (format := FORMAT_OF_DTYPE.get(info.dtype)) and format.is_quantized:
            return format.codec.dequantize(self._read_quantized(info, rows))
        return self._read_stored(info, rows)

    def _read_quantized(self, info: TensorInfo, rows: range) -> QuantizedRows:
        if not info.scales:
            return QuantizedRows(self._read_stored(info, rows))
        if isinstance(codec := FORMAT_OF_DTYPE[info.dtype].codec, Integers):
            self.bytes_read += total_bytes({"": info}) * len(rows) // info.shape[0]
            return self._integers(info, codec.coding.bits).rows(rows)
        outputs, _ = block = info.scales.block
        scale_rows = range(rows.start // outputs, -(-rows.stop // outputs))
        scales = self._read_stored(info.scales.tensor, scale_rows)
        factor = _whole(info.scales.factor).float() if info.scales.factor else None
        if factor is not None and info.scales.packing == "divided":
            factor = 1 / factor
        codes = self._read_stored(info, rows)
        return QuantizedRows(codes, scales, block, rows.start % outputs, factor=factor)

    def _integers(self, info: TensorInfo, bits: int) -> IntegerMatrix:
        """A transposed matrix has each output on every page, so it stays mapped between reads."""
        scales = info.scales
        assert scales
        if self._mapped is None or self._mapped.info is not info:
            zeros = _whole(scales.zeros) if scales.zeros else None
            stored = _whole(info), _whole(scales.tensor), zeros
            self._mapped = IntegerMatrix(info, bits, *stored, _group_order(info))
        return self._mapped

    def _read_stored(self, info: TensorInfo, rows: range) -> torch.Tensor:
        if info.conversion and info.conversion.rows and rows:
            # The rows between the wanted ones are mapped, but never touched.
            places = stored_places(info.conversion.rows, rows)
            span = range(int(places.min()), int(places.max()) + 1)
            values = read_rows(info, span).index_select(0, places - span.start)
        else:
            values = read_rows(info, rows)
        self.bytes_read += values.nbytes
        return values

    def _report_progress(self, tensor: str) -> None:
        checkpoint = self.checkpoint
        if tensor not in self._reported:
            self._reported.add(tensor)
            self._bytes_reported += total_bytes({tensor: checkpoint.tensors[tensor]})
            self._progress(
                f"Loading {checkpoint.name}", self._bytes_reported, checkpoint.weight_bytes
            )
