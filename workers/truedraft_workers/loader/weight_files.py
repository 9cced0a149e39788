"""Indexes weight files without reading their values, and checks the index against a config.

From the tensors in a model's files to those that its parts call for.
"""

import hashlib
import json
import math
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError, safe_open

from truedraft_workers.config.checkpoint import OpenFile, Stamp, TensorInfo
from truedraft_workers.config.model import BY_TOKEN
from truedraft_workers.config.sharding import Shapes
from truedraft_workers.loader.hub import adapter_refusal
from truedraft_workers.loader.shapes import D2T, T2D
from truedraft_workers.loader.torch_files import index_pickle, is_pickled
from truedraft_workers.models.base import Family
from truedraft_workers.utils.startup import SetupError, WeightsChangedError

Tensors = dict[str, TensorInfo]

FP8, MXFP4 = "F8_E4M3", "MXFP4"

_ELEMENT_BITS = {"BF16": 16, "F16": 16, "F32": 32, "I64": 64, "I32": 32, MXFP4: 4, "F4": 4}
_INDICES = ("I64", "I32")
_FLOATS = ("BF16", "F16", "F32")
_OTHER_DTYPES = {D2T: _INDICES, T2D: ("BOOL", "U8")}
# What torch.compile, DDP, FSDP, activation checkpointing, PEFT and TRL add to a module's name.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|module|_\w+_wrapped_module|base_model\.model|pretrained_model)\."
)
# Rope's tables follow from the config, and only training reads a value head.
_UNUSED = re.compile(r"rotary_emb\.(\w*inv_freq|cos_cached|sin_cached)$|^v_head\.")
_ADAPTER = re.compile(r"\.(lora_\w+|base_layer|modules_to_save)(\.|$)")
_LFS_POINTER = b"version https://git-lfs"
_READ_BYTES = 1 << 20


def index_tensors(files: Iterable[Path]) -> Tensors:
    tensors: Tensors = {}
    for file in files:
        for stored_as, tensor in _index_file(file).items():
            name = _WRAPPERS.sub("", stored_as)
            if _ADAPTER.search(name):
                raise adapter_refusal(stored_as)
            if other := tensors.get(name):
                if other.file == file:
                    raise SetupError(f"{other.stored_as} and {stored_as} are the same weights")
                raise SetupError(f"{name} is in both {other.file.name} and {file.name}")
            if not _UNUSED.search(name):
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


def tensor_digest(tensor: TensorInfo) -> str:
    """Of its own bytes, without those of its scales."""
    digest = hashlib.sha256()
    for piece in read_pieces(tensor):
        digest.update(piece)
    return digest.hexdigest()


def read_pieces(tensor: TensorInfo) -> Iterator[bytes]:
    """Reads the bytes directly, since the library cannot return bf16 without torch."""
    size = stored_bytes(tensor)
    with path_of(tensor).open("rb") as stream:
        stream.seek(start_of(tensor))
        for done in range(0, size, _READ_BYTES):
            wanted = min(_READ_BYTES, size - done)
            if len(piece := stream.read(wanted)) < wanted:
                raise OSError(f"{tensor.file.name} ends within {tensor.stored_as}")
            yield piece


def total_bytes(tensors: Tensors) -> int:
    return sum(
        stored_bytes(each) for tensor in tensors.values() for each in codes_and_scales(tensor)
    )


def codes_and_scales(tensor: TensorInfo) -> tuple[TensorInfo, ...]:
    return (tensor, tensor.scales.tensor) if tensor.scales else (tensor,)


def stored_bytes(tensor: TensorInfo) -> int:
    return math.prod(tensor.shape) * _ELEMENT_BITS.get(tensor.dtype, 8) // 8


def start_of(tensor: TensorInfo) -> int:
    """Found by name, as a rank would find it in a file that has been replaced."""
    if is_pickled(tensor.file):
        return tensor.offset
    path = path_of(tensor)
    return _starts(path, stamp_of(path))[tensor.stored_as] + tensor.offset


def path_of(tensor: TensorInfo) -> Path:
    """The file that was opened, if its holder is within reach, or else the one with its name."""
    if opened := tensor.opened:
        with suppress(OSError):
            status = opened.link.stat()
            # In another container, the same link means another process.
            if (status.st_dev, status.st_ino) == (opened.device, opened.stamp.inode):
                return opened.link
    return tensor.file


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _keep_open(file: Path) -> OpenFile:
    """For as long as this process refers to the result."""
    descriptor = os.open(file, os.O_RDONLY)
    link = Path("/proc", os.readlink("/proc/self"), "fd", str(descriptor))
    opened = OpenFile(link, link.stat().st_dev, stamp_of(link))
    weakref.finalize(opened, os.close, descriptor)
    return opened


def _index_file(file: Path) -> Tensors:
    opened = _keep_open(file)
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise SetupError(f"{file.name} is a Git LFS pointer, not weights; run `git lfs pull`")
    tensors = index_pickle(file) if is_pickled(file) else _read_header(file)
    if stamp_of(file) != opened.stamp:
        raise WeightsChangedError(f"{file.name} changed while it was opened; try again")
    return {name: replace(tensor, opened=opened) for name, tensor in tensors.items()}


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
def _starts(file: Path, stamp: Stamp) -> dict[str, int]:
    with file.open("rb") as stream:
        header = json.loads(stream.read(min(int.from_bytes(stream.read(8), "little"), stamp.size)))
        header.pop("__metadata__", None)
        return {name: stream.tell() + int(each["data_offsets"][0]) for name, each in header.items()}


def _first_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


_OTHER_SENSES = re.compile(r"(model\.)?(visual|vision_\w+|audio_\w+)\.")
_TEXT_MODEL = (r"^model\.language_model\.", "model.")
_ALL_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale_inv)?")


def under_our_names(stored: Tensors, family: Family) -> Tensors:
    """Leaves out the towers for images and sound, and gives each expert tensors of its own."""
    rules = [(re.compile(pattern), new) for pattern, new in (_TEXT_MODEL, *family.renames)]
    tensors: Tensors = {}
    for name, tensor in stored.items():
        if _OTHER_SENSES.match(name):
            continue
        for pattern, new in rules:
            name = pattern.sub(new, name)
        for own_name, own in _by_expert(name, tensor).items():
            if other := tensors.get(own_name):
                raise SetupError(f"{other.stored_as} and {own.stored_as} are the same weights")
            tensors[own_name] = own
    return tensors


def _by_expert(name: str, tensor: TensorInfo) -> Tensors:
    fused = _ALL_EXPERTS.fullmatch(name)
    if not fused or len(tensor.shape) != 3:
        return {name: tensor}
    module, matrix, suffix = fused.groups("")
    kinds = ("gate_proj", "up_proj") if matrix == "gate_up_proj" else (matrix,)
    experts, rows, columns = tensor.shape
    if rows % len(kinds):
        raise SetupError(f"{tensor.stored_as} has {rows} rows an expert, which cannot be halved")
    piece = replace(tensor, shape=(rows // len(kinds), columns))
    names = [
        f"{module}.{index}.{kind}.weight{suffix}" for index in range(experts) for kind in kinds
    ]
    return {
        own: replace(piece, offset=tensor.offset + place * stored_bytes(piece))
        for place, own in enumerate(names)
    }
