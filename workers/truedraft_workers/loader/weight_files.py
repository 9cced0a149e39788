"""Indexes the tensors in weight files and reads their bytes, whatever the kind of file.

Each kind of file is a module that implements `TensorSource`. Nothing here imports torch.
"""

import hashlib
import mmap
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from truedraft_workers.config.checkpoint import OpenFile, Stamp, TensorInfo, Tensors
from truedraft_workers.loader import safetensors_files, torch_files
from truedraft_workers.loader.gguf import header as gguf_header
from truedraft_workers.quantization.formats import FLOAT_DTYPES, size_in_file
from truedraft_workers.utils.startup import SetupError, WeightsChangedError

# What torch.compile, DDP, FSDP, activation checkpointing, PEFT and TRL add to a module's name.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|module|_\w+_wrapped_module|base_model\.model|pretrained_model)\."
)
# Rope's tables follow from the config, and only training reads a value head.
_UNUSED = re.compile(r"rotary_emb\.(\w*inv_freq|cos_cached|sin_cached)$|^v_head\.")
_ADAPTER = re.compile(r"\.(lora_\w+|base_layer|modules_to_save)(\.|$)")
_LFS_POINTER = b"version https://git-lfs"
_READ_BYTES = 1 << 20
_HELD: set[Path] = set()
"""The links of the files that this process keeps open."""


class TensorSource(Protocol):
    """A kind of weight file. It must store each tensor in one piece, row after row."""

    def recognises(self, file: Path) -> bool: ...

    def index(self, file: Path) -> Tensors:
        """Lists the tensors by their names in the file, without reading their values."""

    def start_of(self, tensor: TensorInfo, path: Path) -> int:
        """The position of the tensor's first row in its file, which can be opened at `path`."""


_SOURCES: dict[str, TensorSource] = {
    gguf_header.SOURCE: gguf_header,
    "torch": torch_files,
    "safetensors": safetensors_files,
}
"""By `TensorInfo.source`. The first that recognises a file reads it."""


class NotDownloadedError(Exception):
    """The values of a tensor were asked for, and only the header of its file has been read."""


def index_tensors(files: Iterable[Path], index: Callable[[Path], Tensors] | None = None) -> Tensors:
    tensors: Tensors = {}
    for file in files:
        for stored_as, tensor in (index or _index_file)(file).items():
            name = _WRAPPERS.sub("", stored_as)
            if _ADAPTER.search(name):
                raise SetupError(
                    f"its weights have a PEFT adapter among them ({stored_as}); save that alone "
                    "with save_pretrained() for --lora, or merge it with merge_and_unload()"
                )
            if other := tensors.get(name):
                if other.file == file:
                    raise SetupError(f"{other.stored_as} and {stored_as} are the same weights")
                raise SetupError(f"{name} is in both {other.file.name} and {file.name}")
            if not _UNUSED.search(name):
                tensors[name] = tensor
    return tensors


def index_adapter(file: Path) -> Tensors:
    return {_WRAPPERS.sub("", name): tensor for name, tensor in _index_file(file).items()}


def index_gguf(file: Path) -> gguf_header.Header:
    """Leaves the tensors under their names in the file."""
    with _opening(file) as opened:
        header = gguf_header.read_header(file)
    tensors = {name: replace(each, opened=opened) for name, each in header.tensors.items()}
    return replace(header, tensors=tensors)


def map_rows(tensor: TensorInfo, rows: range) -> memoryview:
    """Maps some rows into memory, and nothing else of the file.

    Each read has its own mapping, so that the file's pages do not stay beside the packed copy.
    """
    row_bytes = size_in_file(tensor.dtype, tensor.shape[1:])
    try:
        start = start_of(tensor) + rows.start * row_bytes
        skipped = start % mmap.ALLOCATIONGRANULARITY
        size = skipped + len(rows) * row_bytes
        with path_of(tensor).open("rb") as stream:
            mapped = mmap.mmap(
                stream.fileno(), size, offset=start - skipped, access=mmap.ACCESS_COPY
            )
    except (OSError, LookupError, ValueError) as error:
        raise SetupError(f"cannot read {tensor.stored_as} from {tensor.file}: {error}") from error
    return memoryview(mapped)[skipped:]


def read_pieces(tensor: TensorInfo) -> Iterator[bytes]:
    """Yields all the bytes of a tensor, a few at a time."""
    if not has_values(tensor):
        raise NotDownloadedError(tensor.stored_as)
    size = stored_bytes(tensor)
    with path_of(tensor).open("rb") as stream:
        stream.seek(start_of(tensor))
        for done in range(0, size, _READ_BYTES):
            wanted = min(_READ_BYTES, size - done)
            if len(piece := stream.read(wanted)) < wanted:
                raise OSError(f"{tensor.file.name} ends within {tensor.stored_as}")
            yield piece


def has_values(tensor: TensorInfo) -> bool:
    """False for the tensors of an outline, which are in no file."""
    return tensor.file != Path()


def same_values(first: TensorInfo, second: TensorInfo) -> bool:
    """False for the tensors of an outline, which are in no file, and for those with a LoRA."""
    if _factors(first) or _factors(second):
        return False
    stored = has_values(first) and has_values(second) and first.dtype in FLOAT_DTYPES
    if not stored or (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return all(a == b for a, b in zip(read_pieces(first), read_pieces(second), strict=True))


def tensor_digest(tensor: TensorInfo) -> str:
    """Hashes the tensor's own bytes, without those of its scales."""
    digest = hashlib.sha256()
    for piece in read_pieces(tensor):
        digest.update(piece)
    return digest.hexdigest()


def total_bytes(tensors: Tensors) -> int:
    return sum(
        stored_bytes(each) for tensor in tensors.values() for each in codes_and_scales(tensor)
    )


def codes_and_scales(tensor: TensorInfo) -> tuple[TensorInfo, ...]:
    """With any zero points and group indices."""
    if not (scales := tensor.scales):
        return (tensor,)
    return tensor, scales.tensor, *filter(None, (scales.zeros, scales.groups, scales.factor))


def stored_parts(tensor: TensorInfo) -> tuple[TensorInfo, ...]:
    """All that its values are computed from."""
    return *codes_and_scales(tensor), *_factors(tensor)


def _factors(tensor: TensorInfo) -> tuple[TensorInfo, ...]:
    low_rank = tensor.merge.low_rank if tensor.merge else None
    return (low_rank.a, low_rank.b) if low_rank else ()


def stored_bytes(tensor: TensorInfo) -> int:
    return size_in_file(tensor.dtype, tensor.shape)


def start_of(tensor: TensorInfo) -> int:
    return _SOURCES[tensor.source].start_of(tensor, path_of(tensor))


def path_of(tensor: TensorInfo) -> Path:
    """The file that was indexed, if this process can reach it, or else the one with its name."""
    if opened := tensor.opened:
        # Its number may have passed to a thread that has the same file open for only a moment.
        if opened.link.parent == _own_descriptors() and opened.link not in _HELD:
            return tensor.file
        with suppress(OSError):
            status = opened.link.stat()
            # In another container, the same link means another process.
            if (status.st_dev, status.st_ino) == (opened.device, opened.stamp.inode):
                return opened.link
    return tensor.file


def _keep_open(file: Path) -> OpenFile:
    """The file stays open for as long as this process refers to the result."""
    descriptor = os.open(file, os.O_RDONLY)
    link = _own_descriptors() / str(descriptor)
    opened = OpenFile(link, link.stat().st_dev, Stamp.of(link))
    _HELD.add(link)
    weakref.finalize(opened, _release, link)
    return opened


def _release(link: Path) -> None:
    _HELD.discard(link)
    os.close(int(link.name))


def _own_descriptors() -> Path:
    return Path("/proc", os.readlink("/proc/self"), "fd")


def _index_file(file: Path) -> Tensors:
    with _opening(file) as opened:
        source = next(name for name, each in _SOURCES.items() if each.recognises(file))
        tensors = _SOURCES[source].index(file)
    return {name: replace(each, source=source, opened=opened) for name, each in tensors.items()}


@contextmanager
def _opening(file: Path) -> Iterator[OpenFile]:
    opened = _keep_open(file)
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise SetupError(f"{file.name} is a Git LFS pointer, not weights; run `git lfs pull`")
    yield opened
    if Stamp.of(file) != opened.stamp:
        raise WeightsChangedError(f"{file.name} changed while it was opened; try again")
