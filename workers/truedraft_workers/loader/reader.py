"""Reads a rank's slices of a checkpoint, and packs them.

Reads some rows of a stored tensor, and nothing else of its file.
"""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from truedraft_workers.config.checkpoint import Checkpoint, TensorInfo
from truedraft_workers.loader.shapes import D2T
from truedraft_workers.loader.weight_files import (
    FP8,
    MXFP4,
    path_of,
    start_of,
    stored_bytes,
    total_bytes,
)
from truedraft_workers.quantization.packed import (
    CodedRows,
    Fp4Rows,
    Fp8Rows,
    MatrixShard,
    PackedMatrix,
    Quantizer,
    pack,
)
from truedraft_workers.utils.arena import Arena
from truedraft_workers.utils.startup import Progress, SetupError, no_progress

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "I64": torch.int64,
    "I32": torch.int32,
}


def read_rows(info: TensorInfo, rows: range) -> torch.Tensor:
    """Codes and powers of two come as bytes. A rank never unpickles anything."""
    dtype = DTYPES.get(info.dtype, torch.uint8)
    row_bytes = stored_bytes(replace(info, shape=info.shape[1:]))
    shape = (len(rows), *((row_bytes,) if info.dtype == MXFP4 else info.shape[1:]))
    if not (size := len(rows) * row_bytes):
        return torch.empty(shape, dtype=dtype)
    try:
        start = start_of(info) + rows.start * row_bytes
        skipped = start % mmap.ALLOCATIONGRANULARITY
        # The file is mapped anew for each read, so that its pages are never resident beside the
        # packed copy for long.
        with path_of(info).open("rb") as stream:
            region = mmap.mmap(
                stream.fileno(), skipped + size, offset=start - skipped, access=mmap.ACCESS_COPY
            )
    except (OSError, LookupError, ValueError) as error:
        raise SetupError(f"cannot read {info.stored_as} from {info.file}: {error}") from error
    values = torch.frombuffer(region, dtype=torch.uint8, offset=skipped)
    return (values.clone() if start % max(dtype.itemsize, 4) else values).view(dtype).view(shape)


def read_coded(info: TensorInfo, rows: range) -> CodedRows:
    assert info.scales
    outputs, inputs = info.scales.block
    scales = read_rows(info.scales.tensor, range(rows.start // outputs, -(-rows.stop // outputs)))
    if info.dtype == FP8:
        return Fp8Rows(read_rows(info, rows), scales, rows.start % outputs, outputs, inputs)
    return Fp4Rows(read_rows(info, rows), scales)


Part = tuple[str, range]
"""A linear layer and some of its outputs."""


class ShardReader:
    """Reads for rank `index` of `ranks`. Names are those of modules, without `.weight`."""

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
        """Of the matrices that one row goes through, which leaves out most experts."""
        self.matrices: list[PackedMatrix] = []
        self.checkpoint = checkpoint
        self._progress = progress
        self._quantizer = quantizer
        self._move = move
        self._passed_tensors: set[str] = set()
        self._bytes_passed = 0
        self._arena = Arena()

    def outputs_of(self, name: str) -> int:
        return self.checkpoint.tensors[f"{name}.weight"].shape[0]

    def floats(self, name: str) -> torch.Tensor:
        """A whole weight of any shape, in fp32."""
        return self.tensor(f"{name}.weight")

    def bias(self, name: str) -> torch.Tensor:
        return self.tensor(f"{name}.bias")

    def tensor(self, name: str, rows: range | None = None) -> torch.Tensor:
        """By its full name, in fp32 or, if it holds integers, in int64."""
        shape = self.checkpoint.tensors[name].shape
        values = self._read(name, range(shape[0]) if rows is None else rows)
        self._passed(name)
        return values.to(torch.float32 if values.is_floating_point() else torch.int64, copy=True)

    def draft_ids(self) -> torch.Tensor:
        """The target's id for each output of a reduced head, in int64. They rise strictly."""
        offsets = self.tensor(D2T)
        return offsets + torch.arange(len(offsets))

    def matrix(
        self,
        parts: Sequence[Part],
        *,
        alternate: bool = False,
        precise: bool = False,
        unquantized: bool = False,
        share: float = 1.0,
    ) -> PackedMatrix:
        """Some outputs of one or more linear layers, with their biases, packed as one.

        A precise matrix is never quantized below int8. A row goes through `share` of it.
        """
        quantizer = self._quantizer.with_int8() if self._quantizer and precise else self._quantizer
        shards = [self._shard(*part) for part in parts]
        return self._pack(parts, shards, alternate, None if unquantized else quantizer, share)

    def transposed(self, parts: Sequence[Part]) -> PackedMatrix:
        """Each part with its outputs as inputs. Codes cannot be turned, so they become fp32."""

        def turn(part: Part) -> MatrixShard:
            shard = self._shard(*part)
            return MatrixShard(
                range(shard.depth),
                len(shard.outputs),
                shard.dtype,
                lambda span: shard.read(shard.outputs).T[span.start : span.stop].contiguous(),
            )

        return self._pack(parts, [*map(turn, parts)], False, self._quantizer, 1.0)

    def _pack(
        self,
        parts: Sequence[Part],
        shards: Sequence[MatrixShard],
        alternate: bool,
        quantizer: Quantizer | None,
        share: float,
    ) -> PackedMatrix:
        packed = pack(shards, self._arena, alternate=alternate, quantizer=quantizer)
        self.packed_bytes += round(share * packed.panels.nbytes)
        packed = self._move(packed) if self._move else packed
        self.matrices.append(packed)
        for name, _ in parts:
            self._passed(f"{name}.weight")
        return packed

    def _shard(self, name: str, outputs: range) -> MatrixShard:
        tensors, weight = self.checkpoint.tensors, f"{name}.weight"
        info = tensors[weight]
        bias = self.tensor(f"{name}.bias", outputs) if f"{name}.bias" in tensors else None
        dtype = torch.float32 if info.scales else DTYPES[info.dtype]
        shard = MatrixShard(outputs, info.shape[1], dtype, partial(self._read, weight), bias)
        if not info.scales:
            return shard
        read_codes = partial(self._read_coded, weight)
        return replace(shard, coding="fp8" if info.dtype == FP8 else "mxfp4", read_codes=read_codes)

    def _read(self, tensor: str, rows: range) -> torch.Tensor:
        info = self.checkpoint.tensors[tensor]
        if info.scales:
            return self._read_coded(tensor, rows).decode()
        values = read_rows(info, rows)
        self.bytes_read += values.nbytes
        return values

    def _read_coded(self, tensor: str, rows: range) -> CodedRows:
        coded = read_coded(self.checkpoint.tensors[tensor], rows)
        self.bytes_read += coded.codes.nbytes + coded.scales.nbytes
        return coded

    def _passed(self, tensor: str) -> None:
        checkpoint = self.checkpoint
        if tensor not in self._passed_tensors:
            self._passed_tensors.add(tensor)
            self._bytes_passed += total_bytes({tensor: checkpoint.tensors[tensor]})
            self._progress(
                f"Loading {checkpoint.name}", self._bytes_passed, checkpoint.weight_bytes
            )
