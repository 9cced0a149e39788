"""What a checkpoint holds, wherever it lies and however it is spread over files."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

from truedraft_workers.checkpoint.digest_cache import file_digests
from truedraft_workers.checkpoint.generation import GENERATION_FILE
from truedraft_workers.checkpoint.source import (
    CONFIG_FILE,
    OPTIONAL_TOKENIZER_FILES,
    TOKENIZER_FILE,
)
from truedraft_workers.checkpoint.tensors import codes_and_scales, path_of, stamp_of
from truedraft_workers.checkpoint.types import Checkpoint, Stamp, TensorInfo
from truedraft_workers.errors import SetupError, WeightsChangedError
from truedraft_workers.progress import Progress, no_progress

_TOKENIZER_FILES = (TOKENIZER_FILE, *OPTIONAL_TOKENIZER_FILES)


def with_digests(checkpoint: Checkpoint, progress: Progress = no_progress) -> Checkpoint:
    """They travel with it, so that the ranks that load it need not hash it again."""
    if checkpoint.digests:
        return checkpoint
    settings = {
        CONFIG_FILE: digest_of([checkpoint.config, checkpoint.drafter]),
        GENERATION_FILE: digest_of(checkpoint.generation),
    }
    tensors = _tensor_digests(checkpoint, progress)
    _refuse_if_written(checkpoint, _stamps_at_opening(checkpoint))
    return replace(checkpoint, digests=settings | _tokenizer_digests(checkpoint) | tensors)


def digest_of(value: object) -> str:
    """Of JSON data, in which a dataclass stands for its fields that are not at their defaults.

    So classes may be renamed, and fields reordered or added. Renaming a field of a config, or
    changing its default, changes fingerprints and needs a new version of training runs.
    """
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), default=_as_json)
    return hashlib.sha256(text.encode()).hexdigest()


def difference(found: Mapping[str, str], wanted: Mapping[str, str]) -> str | None:
    parts = [part for part in {**wanted, **found} if found.get(part) != wanted.get(part)]
    more = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
    return f"it differs in {parts[0]}{more}" if parts else None


@contextmanager
def unchanged(checkpoint: Checkpoint, progress: Progress = no_progress) -> Iterator[Checkpoint]:
    """Raises `WeightsChangedError` unless all that the block reads is what the digests describe."""
    checkpoint, before = with_digests(checkpoint, progress), _stamps(checkpoint)
    if _stamps_at_opening(checkpoint).items() - before.items():
        check_weights(checkpoint, progress)
    try:
        yield checkpoint
    except SetupError:
        _refuse_if_written(checkpoint, before)
        raise
    _refuse_if_written(checkpoint, before)
    if _stamps(checkpoint) != before:
        check_weights(checkpoint, progress)


def check_weights(checkpoint: Checkpoint, progress: Progress = no_progress) -> None:
    """Hashes the files that the cache does not vouch for."""
    wanted = {name: checkpoint.digests[name] for name in sorted(checkpoint.tensors)}
    if how := difference(_tensor_digests(checkpoint, progress), wanted):
        raise _changed(checkpoint, how)


def check_tokenizer(checkpoint: Checkpoint) -> None:
    """For the end of a start, in which it is read several times."""
    wanted = {name: each for name, each in checkpoint.digests.items() if name in _TOKENIZER_FILES}
    if how := difference(_tokenizer_digests(checkpoint), wanted):
        raise _changed(checkpoint, how)


def _as_json(value: object) -> object:
    if isinstance(value, frozenset):
        return sorted(value)
    assert is_dataclass(value)
    pairs = ((field, getattr(value, field.name)) for field in fields(value))
    return {field.name: each for field, each in pairs if each != field.default}


def _tokenizer_digests(checkpoint: Checkpoint) -> dict[str, str]:
    digests = {}
    for name in () if checkpoint.drafter else _TOKENIZER_FILES:
        if (path := checkpoint.folder / name).is_file():
            try:
                digests[name] = hashlib.sha256(path.read_bytes()).hexdigest()
            except OSError as error:
                raise SetupError(f"cannot read {path}: {error.strerror}") from error
    return digests


def _tensor_digests(checkpoint: Checkpoint, progress: Progress) -> dict[str, str]:
    done, total = 0, checkpoint.weight_bytes
    found: dict[TensorInfo, str] = {}

    def report(size: int) -> None:
        nonlocal done
        done += size
        progress(f"Hashing {checkpoint.name}", done, total)

    for file, tensors in _by_file(checkpoint).items():
        try:
            found.update(zip(tensors, file_digests(tensors, report), strict=True))
        except (OSError, LookupError, ValueError, TypeError) as error:
            raise _changed(checkpoint, f"{file.name} cannot be read ({error})") from error
    if 0 < done < total:  # The rest was cached, or in small files.
        report(total - done)
    return {
        name: digest_of(
            [[each.dtype, each.shape, found[each]] for each in codes_and_scales(tensor)]
            + ([tensor.scales.block] if tensor.scales else [])
        )
        for name, tensor in sorted(checkpoint.tensors.items())
    }


def _refuse_if_written(checkpoint: Checkpoint, before: Mapping[Path, Stamp]) -> None:
    """The time of change alone says little: it also moves when another file takes the name."""
    for file, now in _stamps(checkpoint).items():
        if file in before and now._replace(ctime_ns=0) != before[file]._replace(ctime_ns=0):
            raise _changed(checkpoint, f"{file.name} was written to while it was read")


def _stamps(checkpoint: Checkpoint) -> dict[Path, Stamp]:
    try:
        return {file: stamp_of(path_of(each[0])) for file, each in _by_file(checkpoint).items()}
    except OSError as error:
        raise _changed(checkpoint, f"{error.filename} cannot be read ({error.strerror})") from error


def _stamps_at_opening(checkpoint: Checkpoint) -> dict[Path, Stamp]:
    files = _by_file(checkpoint).items()
    return {file: each[0].opened.stamp for file, each in files if each[0].opened}


def _by_file(checkpoint: Checkpoint) -> dict[Path, list[TensorInfo]]:
    files = defaultdict(list)
    for tensor in checkpoint.tensors.values():
        for each in codes_and_scales(tensor):
            files[each.file].append(each)
    return files


def _changed(checkpoint: Checkpoint, how: str) -> WeightsChangedError:
    return WeightsChangedError(f"{checkpoint.name} has changed since it was opened: {how}")
