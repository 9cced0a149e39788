"""Lists the tensors of safetensors files that are still on the hub, from their headers alone."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from truedraft_workers.config.checkpoint import TensorInfo, Tensors
from truedraft_workers.loader.hub import HubError, HubSource
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import SetupError

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""
_PARALLEL_REQUESTS = 8


def preview_safetensors(
    hub: HubSource, filenames: Sequence[str]
) -> Callable[[Path], Tensors] | None:
    """Returns what lists a file's tensors by its name, or None if the headers cannot be had."""
    if hub.is_cache_only or not all(name.endswith(".safetensors") for name in filenames):
        return None
    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
    try:
        headers = list(pool.map(lambda filename: _preview(hub, filename), filenames))
    finally:
        pool.shutdown(cancel_futures=True)
    found = {
        Path(name): each for name, each in zip(filenames, headers, strict=True) if each is not None
    }
    return found.__getitem__ if len(found) == len(filenames) else None


def _preview(hub: HubSource, filename: str) -> Tensors | None:
    try:
        size = hub.size_of(filename)
    except HubError:  # The download itself tries harder.
        return None
    try:
        length = int.from_bytes(hub.read_at(filename, 0, _LENGTH_BYTES), "little")
        fits = 0 < length <= min(size - _LENGTH_BYTES, _MAX_HEADER_BYTES)
        text = hub.read_at(filename, _LENGTH_BYTES, length) if fits else b""
    except SetupError:  # A mirror that refuses ranges may still send the whole file.
        return None
    if fits and len(text) < length:  # A server may send less of a range than was asked for.
        return None
    try:
        tensors, data_bytes = _parse(filename, text)
        if (wanted := _LENGTH_BYTES + length + data_bytes) != size:
            raise ValueError(f"its header accounts for {wanted} bytes, and it has {size}")
    except (ValueError, RecursionError, SetupError) as error:
        cause = error if text else "it has no header"
        raise SetupError(f"{filename} is truncated or corrupt ({cause})") from error
    return tensors


def _parse(filename: str, text: bytes) -> tuple[Tensors, int]:
    if not isinstance(values := json.loads(text), dict):
        raise ValueError("its header is not a JSON object")
    header, tensors, end = Fields(filename, values), {}, 0
    for name in (name for name in values if name != "__metadata__"):
        entry = header.section(name)
        tensors[name] = TensorInfo(Path(), entry.text("dtype"), entry.ids("shape"), stored_as=name)
        end = max((end, *entry.ids("data_offsets")))
    return tensors, end
