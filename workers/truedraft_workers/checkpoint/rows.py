"""Reads some rows of a stored tensor, and nothing else of its file."""

import mmap
from dataclasses import replace

import torch

from truedraft_workers.checkpoint.tensors import FP8, MXFP4, path_of, start_of, stored_bytes
from truedraft_workers.checkpoint.types import TensorInfo
from truedraft_workers.errors import SetupError
from truedraft_workers.ops.published import CodedRows, Fp4Rows, Fp8Rows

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
