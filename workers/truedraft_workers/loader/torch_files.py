"""The `TensorSource` for files that `torch.save` wrote, which are zip archives.

Only torch's `weights_only` reader sees the pickle, and it loads no values. It runs in a child
process, with limits on time and memory, unless this process has imported torch anyway.
"""

import contextlib
import importlib
import json
import os
import resource
import struct
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Any

from truedraft_workers.config.checkpoint import TensorInfo, Tensors
from truedraft_workers.utils.startup import SetupError

_Entry = tuple[str, str, list[int], int]
_DTYPES = {
    "torch.bfloat16": "BF16",
    "torch.float16": "F16",
    "torch.float32": "F32",
    "torch.int64": "I64",
    "torch.int32": "I32",
    "torch.bool": "BOOL",
    "torch.uint8": "U8",
}
_MAX_PICKLE_BYTES = 32 << 20
_MAX_MEMORY_BYTES = 1 << 30
_MAX_SECONDS = 300
_LOCAL_HEADER = struct.Struct("<26xHH")


def recognises(file: Path) -> bool:
    return file.suffix in (".bin", ".pt")


def index(file: Path) -> Tensors:
    entries = _describe(file) if "torch" in sys.modules else _describe_in_child(file)
    return {
        name: TensorInfo(file, dtype, tuple(shape), name, offset)
        for name, dtype, shape, offset in entries
    }


def start_of(tensor: TensorInfo, path: Path) -> int:
    return tensor.offset


def _describe_in_child(file: Path) -> list[_Entry]:
    command = [sys.executable, "-P", "-m", __name__, str(file)]
    try:
        child = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_MAX_SECONDS, check=True
        )
        answer: list[_Entry] | str = json.loads(child.stdout)
    except (subprocess.SubprocessError, ValueError) as error:
        raise SetupError(f"torch failed to read {file.name} ({type(error).__name__})") from error
    if isinstance(answer, str):
        raise SetupError(answer)
    return answer


def _describe(file: Path) -> list[_Entry]:
    import torch

    records = _records(file)
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(file, map_location="meta", weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        raise SetupError(
            f"{file.name} is corrupt, or holds more than tensors, which are all that is loaded "
            f"from a pickle ({type(error).__name__}); use a safetensors checkpoint"
        ) from error
    if isinstance(content, torch.Tensor):
        content = {"tensor": content}
    if not isinstance(content, dict):
        raise SetupError(f"{file.name} holds a {type(content).__name__}, not named tensors")
    return [
        _entry(f"{name}", value, file, records)
        for name, value in content.items()
        if isinstance(value, torch.Tensor)
    ]


def _entry(name: str, tensor: Any, file: Path, records: dict[int, int]) -> _Entry:
    if str(tensor.layout) != "torch.strided" or not tensor.is_contiguous() or tensor.is_neg():
        raise SetupError(f"{name} in {file.name} is not contiguous; convert it to safetensors")
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None) or 0
    skipped = tensor.storage_offset() * tensor.element_size()
    if skipped + tensor.nbytes > records.get(start, 0):
        raise SetupError(f"{file.name} lacks the values of {name}")
    dtype = str(tensor.dtype)
    return name, _DTYPES.get(dtype, dtype), list(tensor.shape), start + skipped


def _records(file: Path) -> dict[int, int]:
    """The size of each of the archive's members, by where its bytes start."""
    records = {}
    try:
        with zipfile.ZipFile(file) as archive, file.open("rb") as stream:
            for member in archive.infolist():
                _check_member(file, archive, member)
                stream.seek(member.header_offset)
                lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
                start = stream.tell() + sum(lengths)
                records[start] = min(member.file_size, os.fstat(stream.fileno()).st_size - start)
    except (zipfile.BadZipFile, struct.error, ValueError, RuntimeError) as error:
        raise SetupError(
            f"{file.name} is truncated, corrupt or from before torch 1.6 ({error})"
        ) from error
    return records


def _check_member(file: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    if member.compress_type != zipfile.ZIP_STORED:
        raise SetupError(f"{file.name} has been compressed; convert it to safetensors")
    if "/data/" not in member.filename and member.file_size > _MAX_PICKLE_BYTES:
        raise SetupError(f"{member.filename} in {file.name} is too large to be a list of tensors")
    if member.filename.endswith("/byteorder") and archive.read(member) != b"little":
        raise SetupError(f"{file.name} is not little-endian; convert it to safetensors")


def _limit_memory() -> None:
    """Even with `weights_only`, a few bytes of pickle can ask for any amount of memory."""
    importlib.import_module("torch")
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + _MAX_MEMORY_BYTES,) * 2)


if __name__ == "__main__":
    _limit_memory()
    try:
        json.dump(_describe(Path(sys.argv[1])), sys.stdout)
    except (SetupError, OSError) as refusal:
        json.dump(str(refusal), sys.stdout)
