"""The `TensorSource` for safetensors files."""

import json
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError, safe_open

from truedraft_workers.config.checkpoint import Stamp, TensorInfo, Tensors
from truedraft_workers.utils.startup import SetupError


def recognises(file: Path) -> bool:
    """The format has no magic number, so it takes every file that no other source has taken."""
    return True


def index(file: Path) -> Tensors:
    try:
        with safe_open(file, framework="numpy") as weights:
            views = {name: weights.get_slice(name) for name in weights.offset_keys()}
            return {
                name: TensorInfo(file, view.get_dtype(), tuple(view.get_shape()), stored_as=name)
                for name, view in views.items()
            }
    except SafetensorError as error:
        raise SetupError(f"{file.name} is truncated or corrupt ({error})") from error


def start_of(tensor: TensorInfo, path: Path) -> int:
    """Looks the tensor up by name, so that a rank also finds it in a file that was saved again."""
    return _starts(path, Stamp.of(path))[tensor.stored_as] + tensor.offset


@lru_cache(maxsize=8)
def _starts(file: Path, stamp: Stamp) -> dict[str, int]:
    with file.open("rb") as stream:
        header = json.loads(stream.read(min(int.from_bytes(stream.read(8), "little"), stamp.size)))
        header.pop("__metadata__", None)
        return {name: stream.tell() + int(each["data_offsets"][0]) for name, each in header.items()}
