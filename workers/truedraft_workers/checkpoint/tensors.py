"""Indexes weight files without reading their values, and checks the index against a config."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError, safe_open

from truedraft_workers.checkpoint.drafter_shapes import D2T, T2D
from truedraft_workers.checkpoint.pickled import index_pickle, is_pickled
from truedraft_workers.checkpoint.types import TensorInfo
from truedraft_workers.errors import SetupError
from truedraft_workers.parts.mlp import BY_TOKEN
from truedraft_workers.parts.shapes import Shapes

Tensors = dict[str, TensorInfo]

FP8, MXFP4 = "F8_E4M3", "MXFP4"

_ELEMENT_BITS = {"BF16": 16, "F16": 16, "F32": 32, "I64": 64, "I32": 32, MXFP4: 4, "F4": 4}
_INDICES = ("I64", "I32")
_FLOATS = ("BF16", "F16", "F32")
_OTHER_DTYPES = {D2T: _INDICES, T2D: ("BOOL", "U8")}
_ROPE_BUFFERS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_LFS_POINTER = b"version https://git-lfs"
_READ_BYTES = 1 << 20


def index_tensors(files: Iterable[Path]) -> Tensors:
    tensors: Tensors = {}
    for file in files:
        for name, tensor in _index_file(file).items():
            if name in tensors:
                raise SetupError(f"{name} is in both {tensors[name].file.name} and {file.name}")
            if not name.endswith(_ROPE_BUFFERS):
                tensors[name] = tensor
    return tensors


def check_tensors(tensors: Tensors, expected: Shapes) -> None:
    if missing := [name for name in expected if name not in tensors]:
        raise SetupError(f"the weights lack {_first_of(missing)}")
    if extra := [name for name in tensors if name not in expected]:
        stored = [tensors[name].stored_as or name for name in extra]
        raise SetupError(f"config.json does not account for {_first_of(stored)} in the weights")
    for name, shape in expected.items():
        tensor = tensors[name]
        dtypes = _INDICES if name.endswith(BY_TOKEN) else _OTHER_DTYPES.get(name, _FLOATS)
        if tensor.dtype not in dtypes and not tensor.scales:
            supported = ", ".join(dtypes)
            raise SetupError(f"{name} has dtype {tensor.dtype}; only {supported} are supported")
        if tensor.shape != shape:
            raise SetupError(
                f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}"
            )


def renamed(tensors: Tensors, expected: Shapes, published: Callable[[str], str]) -> Tensors:
    """Checks them under the names in their files, so that errors use those, and gives them ours."""
    check_tensors(tensors, {published(name): shape for name, shape in expected.items()})
    return {name: tensors[published(name)] for name in expected}


def same_values(first: TensorInfo, second: TensorInfo) -> bool:
    """False for an outline's tensors, which have none."""
    stored = first.stored_as and second.stored_as and first.dtype in _FLOATS
    if not stored or (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return all(a == b for a, b in zip(read_pieces(first), read_pieces(second), strict=True))


def tensor_digest(tensor: TensorInfo) -> bytes:
    digest = hashlib.sha256()
    for piece in read_pieces(tensor):
        digest.update(piece)
    if tensor.scales:
        digest.update(tensor_digest(tensor.scales.tensor))
    return digest.digest()


def read_pieces(tensor: TensorInfo) -> Iterator[bytes]:
    """Reads the bytes directly, since the library cannot return bf16 without torch."""
    size = stored_bytes(tensor)
    with tensor.file.open("rb") as stream:
        stream.seek(start_of(tensor))
        for done in range(0, size, _READ_BYTES):
            wanted = min(_READ_BYTES, size - done)
            if len(piece := stream.read(wanted)) < wanted:
                raise OSError(f"{tensor.file.name} ends within {tensor.stored_as}")
            yield piece


def total_bytes(tensors: Tensors) -> int:
    scales = [tensor.scales.tensor for tensor in tensors.values() if tensor.scales]
    return sum(map(stored_bytes, (*tensors.values(), *scales)))


def stored_bytes(tensor: TensorInfo) -> int:
    return math.prod(tensor.shape) * _ELEMENT_BITS.get(tensor.dtype, 8) // 8


def start_of(tensor: TensorInfo) -> int:
    """Found by name, as a rank would find it in a file that has been replaced."""
    if is_pickled(tensor.file):
        return tensor.offset
    status = tensor.file.stat()
    version = status.st_ino, status.st_size, status.st_ctime_ns
    return _starts(tensor.file, version)[tensor.stored_as] + tensor.offset


def _index_file(file: Path) -> Tensors:
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise SetupError(f"{file.name} is a Git LFS pointer, not weights; run `git lfs pull`")
    return index_pickle(file) if is_pickled(file) else _read_header(file)


def _read_header(file: Path) -> Tensors:
    try:
        with safe_open(file, framework="numpy") as weights:
            views = {name: weights.get_slice(name) for name in weights.offset_keys()}
            return {
                name: TensorInfo(file, view.get_dtype(), tuple(view.get_shape()), stored_as=name)
                for name, view in views.items()
            }
    except SafetensorError as error:
        raise SetupError(f"{file.name} is truncated or corrupt ({error})") from error


@lru_cache(maxsize=8)
def _starts(file: Path, version: object) -> dict[str, int]:
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: stream.tell() + int(each["data_offsets"][0]) for name, each in header.items()}


def _first_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
