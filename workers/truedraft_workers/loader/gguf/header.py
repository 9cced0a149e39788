"""Reads a GGUF file's metadata and its table of tensors. Also the `TensorSource` for such files.

Every count, length and offset is checked against the file's size and a limit before it is used.
"""

import os
import reprlib
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy

from truedraft_workers.config.checkpoint import TensorInfo, Tensors
from truedraft_workers.quantization.formats import STORAGES, size_in_file
from truedraft_workers.utils.startup import SetupError

MAGIC = b"GGUF"
SOURCE = "gguf"

# A vocabulary of 260,000 tokens, with its merges, takes 16 MB and 1.3 million values.
_MAX_HEADER_BYTES = 128 << 20
_MAX_VALUES = 1 << 23
_MAX_ENTRIES = 1 << 17
_MAX_NAME_BYTES = 1024
_MAX_DIMENSIONS = 4
_READ_BYTES = 2 << 20

_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")

_DTYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K",
    11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS",
    19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 26: "I32", 27: "I64",
    29: "IQ1_M", 30: "BF16", 39: "GGML_MXFP4", 40: "GGML_NVFP4",
}  # fmt: skip
_OTHER_TYPES = {
    9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 28: "F64", 31: "Q4_0_4_4", 32: "Q4_0_4_8",
    33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3",
}  # fmt: skip

ReadAt = Callable[[int, int], bytes]
"""Takes a position in a file and a number of bytes."""


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    """Numbers, flags, strings and lists of those.

    A single fp32 number is the shortest decimal that rounds to it, so 1e-5 stays 1e-5. Bytes that
    are not UTF-8 are replaced in a single string, and become surrogates in a list of strings.
    """
    tensors: Tensors
    """By their names in the file. Shapes are outermost first, and offsets count from byte 0."""


def recognises(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(MAGIC)) == MAGIC


def index(file: Path) -> Tensors:
    return read_header(file).tensors


def start_of(tensor: TensorInfo, path: Path) -> int:
    return tensor.offset


def read_header(file: Path) -> Header:
    with file.open("rb") as stream:
        descriptor = stream.fileno()
        size = os.fstat(descriptor).st_size
        return parse_header(file, size, lambda start, count: os.pread(descriptor, count, start))


def parse_header(file: Path, size: int, read_at: ReadAt) -> Header:
    """Reads little more than the header, so the file may be on a server."""
    reader = _Reader(file.name, size, read_at)
    _check_version(reader)
    tensor_count = reader.count("tensors", 24, _MAX_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(reader.count("metadata keys", 13, _MAX_ENTRIES)):
        if (key := reader.name("a metadata key")) in metadata:
            raise reader.damaged(f"it has the key {key} twice")
        metadata[key] = reader.value(key)
    tensors: Tensors = {}
    for _ in range(tensor_count):
        tensor = _tensor(reader, file)
        if tensors.setdefault(tensor.stored_as, tensor) is not tensor:
            raise reader.damaged(f"it has the tensor {tensor.stored_as} twice")
    return Header(metadata, _placed(reader, tensors, metadata.get("general.alignment", 32)))


class _Reader:
    def __init__(self, filename: str, size: int, read_at: ReadAt) -> None:
        self.filename, self.size, self.position = filename, size, 0
        self._read_at = read_at
        self._buffer = bytearray()
        self._values_left = _MAX_VALUES

    def damaged(self, cause: str) -> SetupError:
        return SetupError(f"{self.filename} is damaged: {cause}")

    def truncated(self, cause: str) -> SetupError:
        return SetupError(f"{self.filename} is truncated or damaged: {cause}")

    def oversized(self, cause: str) -> SetupError:
        return SetupError(f"the header of {self.filename} is too large: {cause}")

    def take(self, count: int, what: str) -> bytearray:
        start, self.position = self.position, self.position + count
        self._fill(self.position, what)
        return self._buffer[start : self.position]

    def number(self, code: str, what: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}"), what))[0]

    def count(self, what: str, least_bytes_each: int, limit: int) -> int:
        count: int = self.number("Q", f"the number of {what}")
        if self.position + count * least_bytes_each > self.size:
            raise self.truncated(f"{count} {what} cannot fit in its {self.size} bytes")
        if count > limit:
            raise self.oversized(f"it lists {count} {what}, and the limit is {limit}")
        return count

    def name(self, what: str) -> str:
        raw = self.take(self.count(f"bytes in {what}", 1, _MAX_NAME_BYTES), what)
        name = raw.decode(errors="replace")
        if not name or not name.isprintable():
            raise self.damaged(f"{what} is {reprlib.repr(bytes(raw))}")
        return name

    def value(self, key: str) -> Any:
        kind = self.number("I", key)
        if kind == _ARRAY:
            return self._list(key)
        if kind == _STRING:
            return self.take(self.number("Q", key), key).decode(errors="replace")
        code = self._code(kind, key)
        number = self.number(code, key)
        return float(str(numpy.float32(number))) if code == "f" else number

    def _code(self, kind: int, key: str) -> str:
        if kind not in _NUMBERS:
            raise self.damaged(f"{key} has the unknown value type {kind}")
        return _NUMBERS[kind]

    def _list(self, key: str) -> list[Any]:
        kind = self.number("I", key)
        if kind == _ARRAY:
            raise self.damaged(f"{key} holds nested arrays")
        code = "Q" if kind == _STRING else self._code(kind, key)
        width = struct.calcsize(f"<{code}")
        count = self.count(f"values in {key}", width, self._values_left)
        self._values_left -= count
        if kind == _STRING:
            return self._strings(count, key)
        return list(struct.unpack(f"<{count}{code}", self.take(count * width, key)))

    def _strings(self, count: int, key: str) -> list[str]:
        """A vocabulary has so many that this loop avoids calling `take`."""
        strings, buffer, end, unpack = [], self._buffer, self.position, _LENGTH.unpack_from
        for _ in range(count):
            if (start := end + _LENGTH.size) > len(buffer):
                self._fill(start, key)
            if (end := start + unpack(buffer, end)[0]) > len(buffer):
                self._fill(end, key)
            strings.append(buffer[start:end].decode("utf-8", "surrogateescape"))
        self.position = end
        return strings

    def _fill(self, end: int, what: str) -> None:
        if end > self.size:
            raise self.truncated(f"it ends at byte {self.size}, within {what}")
        if end > _MAX_HEADER_BYTES:
            raise self.oversized(f"{what} ends past the limit of {_MAX_HEADER_BYTES >> 20} MiB")
        if end > (start := len(self._buffer)):
            self._buffer += self._read_at(
                start, min(max(end, start + _READ_BYTES), self.size) - start
            )
            if end > len(self._buffer):
                raise self.truncated(f"it ends at byte {len(self._buffer)}, within {what}")


def _check_version(reader: _Reader) -> None:
    if (magic := bytes(reader.take(len(MAGIC), "its magic number"))) != MAGIC:
        raise SetupError(f"{reader.filename} is not a GGUF file: it starts with {magic!r}")
    version = reader.take(4, "its version")
    if int.from_bytes(version, "big") in (1, 2, 3):
        raise SetupError(f"{reader.filename} is a big-endian GGUF file, which is not supported")
    if (number := int.from_bytes(version, "little")) not in (2, 3):
        raise SetupError(
            f"{reader.filename} has GGUF version {number}, and only versions 2 and 3 are supported"
        )


def _tensor(reader: _Reader, file: Path) -> TensorInfo:
    name = reader.name("a tensor's name")
    entry = f"the entry of {name}"
    if (dimensions := reader.number("I", entry)) > _MAX_DIMENSIONS:
        raise reader.damaged(f"{name} has {dimensions} dimensions")
    shape = tuple(reversed([reader.number("Q", entry) for _ in range(dimensions)]))
    kind, offset = reader.number("I", entry), reader.number("Q", entry)
    dtype = _DTYPES.get(kind, "")
    if dtype not in (*STORAGES, "I32", "I64"):
        found = dtype or _OTHER_TYPES.get(kind, f"number {kind}")
        raise SetupError(f"{name} in {file.name} has the GGML type {found}, which is not supported")
    if 0 in shape:
        raise reader.damaged(f"{name} has the empty shape {list(shape)}")
    row = shape[-1] if shape else 1
    if (storage := STORAGES.get(dtype)) and row % storage.block_size:
        raise reader.damaged(
            f"{name} has rows of {row} weights, and a block of {dtype} holds {storage.block_size}"
        )
    return TensorInfo(file, dtype, shape, stored_as=name, offset=offset, source=SOURCE)


def _placed(reader: _Reader, tensors: Tensors, alignment: Any) -> Tensors:
    """Checks that each tensor has bytes of its own, and counts offsets from the file's start."""
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise reader.damaged(f"general.alignment is {reprlib.repr(alignment)}, not a power of 2")
    start = reader.position + -reader.position % alignment
    end, previous = 0, ""
    for name, tensor in sorted(tensors.items(), key=lambda pair: pair[1].offset):
        if tensor.offset % alignment:
            raise reader.damaged(f"{name} does not start at a multiple of {alignment} bytes")
        if tensor.offset < end:
            raise reader.damaged(f"{name} overlaps {previous}")
        end, previous = tensor.offset + size_in_file(tensor.dtype, tensor.shape), name
        if start + end > reader.size:
            raise reader.truncated(
                f"it has {reader.size} bytes, and {name} ends at byte {start + end}"
            )
    return {name: replace(each, offset=start + each.offset) for name, each in tensors.items()}
