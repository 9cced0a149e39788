"""Hashes a checkpoint's contents, and notices when its files change while they are in use.

The digests do not depend on where the checkpoint lies or how it is sharded. Those of large files
are cached on disk for as long as the file stays as it is.
"""

import fcntl
import hashlib
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, is_dataclass, replace
from functools import partial
from pathlib import Path

from truedraft_workers.config.checkpoint import (
    Checkpoint,
    GenerationConfig,
    Merge,
    Stamp,
    TensorInfo,
    Tensors,
)
from truedraft_workers.loader.filenames import (
    CONFIG_FILE,
    GENERATION_FILE,
    OPTIONAL_TOKENIZER_FILES,
    TOKENIZER_FILE,
)
from truedraft_workers.loader.weight_files import (
    path_of,
    stored_bytes,
    stored_parts,
    tensor_digest,
)
from truedraft_workers.utils.files import user_cache
from truedraft_workers.utils.startup import Progress, SetupError, WeightsChangedError, no_progress

_TOKENIZER_FILES = (TOKENIZER_FILE, *OPTIONAL_TOKENIZER_FILES)
_CACHE_FOLDER = "digests-v1"
_LARGE_BYTES = 8 << 20
"""A smaller file is hashed so quickly that it needs neither the cache nor a progress bar."""
_MAX_THREADS = 16
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def with_digests(checkpoint: Checkpoint, progress: Progress = no_progress) -> Checkpoint:
    """The digests travel with the checkpoint, so that the ranks need not hash it again."""
    if checkpoint.digests:
        return checkpoint
    settings = {
        CONFIG_FILE: digest_of([checkpoint.config, checkpoint.drafter]),
        GENERATION_FILE: _generation_digest(checkpoint.generation),
    }
    if vision := checkpoint.vision:
        settings["its vision tower"] = digest_of(replace(vision, tensors={}, weight_bytes=0))
    tensors = _tensor_digests(checkpoint, progress)
    _refuse_if_written(checkpoint, _stamps_at_opening(checkpoint))
    return replace(checkpoint, digests=settings | _tokenizer_digests(checkpoint) | tensors)


def digest_of(value: object) -> str:
    """Hashes JSON data. A dataclass counts as those of its fields that differ from their defaults.

    So classes may be renamed, and fields reordered or added. Renaming a field of a config, or
    changing its default, changes fingerprints and needs a new version of training runs.
    """
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), default=_as_json)
    return hashlib.sha256(text.encode()).hexdigest()


def difference(found: Mapping[str, str], wanted: Mapping[str, str]) -> str | None:
    names = [name for name in {**wanted, **found} if found.get(name) != wanted.get(name)]
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return f"it differs in {names[0]}{more}" if names else None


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
    """Compares the files with the digests, and hashes them again unless they are cached."""
    wanted = {name: checkpoint.digests[name] for name in sorted(_all_tensors(checkpoint))}
    if how := difference(_tensor_digests(checkpoint, progress), wanted):
        raise _changed(checkpoint, how)


def check_tokenizer(checkpoint: Checkpoint) -> None:
    """Call this when start-up ends, since the tokenizer's files are read several times before."""
    wanted = {name: each for name, each in checkpoint.digests.items() if name in _TOKENIZER_FILES}
    if how := difference(_tokenizer_digests(checkpoint), wanted):
        raise _changed(checkpoint, how)


def _generation_digest(generation: GenerationConfig) -> str:
    """Each sampling option counts as a field of its own."""
    settings = _changed_fields(generation)
    del settings["sampling"]
    return digest_of({**settings, **generation.sampling})


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, frozenset) else _changed_fields(value)


def _changed_fields(value: object) -> dict[str, object]:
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


def _all_tensors(checkpoint: Checkpoint) -> Tensors:
    tower = checkpoint.vision.tensors if checkpoint.vision else {}
    return checkpoint.tensors | {f"vision.{name}": each for name, each in tower.items()}


def _tensor_digests(checkpoint: Checkpoint, progress: Progress) -> dict[str, str]:
    tower_bytes = checkpoint.vision.weight_bytes if checkpoint.vision else 0
    done, total = 0, checkpoint.weight_bytes + tower_bytes
    found: dict[TensorInfo, str] = {}

    def report(size: int) -> None:
        nonlocal done
        done = min(done + size, total)  # An adapter's factors are not in the total.
        progress(f"Hashing {checkpoint.name}", done, total)

    for file, tensors in _by_file(checkpoint).items():
        try:
            found.update(zip(tensors, _file_digests(tensors, report), strict=True))
        except (OSError, LookupError, ValueError, TypeError) as error:
            raise _changed(checkpoint, f"{file.name} cannot be read ({error})") from error
    if 0 < done < total:  # The rest was cached, or in small files.
        report(total - done)
    return {
        name: digest_of(
            [[each.dtype, each.shape, found[each]] for each in stored_parts(tensor)]
            + ([tensor.scales.block] if tensor.scales else [])
            + ([tensor.scales.packing] if tensor.scales and tensor.scales.packing else [])
            + ([tensor.conversion] if tensor.conversion else [])
            + (_merge_settings(tensor.merge) if tensor.merge else [])
        )
        for name, tensor in sorted(_all_tensors(checkpoint).items())
    }


def _merge_settings(merge: Merge) -> list[object]:
    settings = _changed_fields(merge.low_rank) if merge.low_rank else {}
    return [merge.dtype, {key: each for key, each in settings.items() if key not in ("a", "b")}]


def _refuse_if_written(checkpoint: Checkpoint, before: Mapping[Path, Stamp]) -> None:
    """Ignores ctime, which also moves when another file takes this one's name."""
    for file, now in _stamps(checkpoint).items():
        if file in before and now._replace(ctime_ns=0) != before[file]._replace(ctime_ns=0):
            raise _changed(checkpoint, f"{file.name} was written to while it was read")


def _stamps(checkpoint: Checkpoint) -> dict[Path, Stamp]:
    try:
        return {file: Stamp.of(path_of(each[0])) for file, each in _by_file(checkpoint).items()}
    except OSError as error:
        raise _changed(checkpoint, f"{error.filename} cannot be read ({error.strerror})") from error


def _stamps_at_opening(checkpoint: Checkpoint) -> dict[Path, Stamp]:
    files = _by_file(checkpoint).items()
    return {file: each[0].opened.stamp for file, each in files if each[0].opened}


def _by_file(checkpoint: Checkpoint) -> dict[Path, list[TensorInfo]]:
    files = defaultdict(list)
    for tensor in _all_tensors(checkpoint).values():
        for each in stored_parts(tensor):
            files[each.file].append(each)
    return files


def _changed(checkpoint: Checkpoint, how: str) -> WeightsChangedError:
    adapter = f" or its adapter {checkpoint.adapter.name}" if checkpoint.adapter else ""
    return WeightsChangedError(f"{checkpoint.name}{adapter} has changed since it was opened: {how}")


def _file_digests(tensors: Sequence[TensorInfo], report: Callable[[int], None]) -> list[str]:
    """Hashes tensors of one file. `report` gets the size of each that was not cached."""
    path = path_of(tensors[0])
    stamp = Stamp.of(path)
    _wait_for_next_tick(stamp)
    keys = [f"{each.stored_as} {each.offset} {stored_bytes(each)}" for each in tensors]
    with _cached_digests(tensors[0].file, path, stamp, partial(report, 0)) as known:
        new = {at: each for at, each in zip(keys, tensors, strict=True) if at not in known}
        pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS))
        try:
            for key, digest in zip(new, pool.map(tensor_digest, new.values()), strict=True):
                known[key] = digest
                if stamp.size >= _LARGE_BYTES:
                    report(stored_bytes(new[key]))
        finally:
            pool.shutdown(cancel_futures=True)
        return [known[key] for key in keys]


def _wait_for_next_tick(stamp: Stamp) -> None:
    """A write in the same tick of the file system's clock as the last leaves the stamp as it is."""
    tick = 0.02 if stamp.ctime_ns % 10**9 else 2.0
    time.sleep(min(tick, max(0.0, stamp.ctime_ns / 1e9 + tick - time.time())))


@contextmanager
def _cached_digests(
    name: Path, path: Path, stamp: Stamp, before_waiting: Callable[[], None]
) -> Iterator[dict[str, str]]:
    """Yields a file's cached digests, and saves those that the caller adds.

    The cache file is locked meanwhile, so that other processes wait instead of hashing too.
    """
    with ExitStack() as stack:
        entry, known = None, {}
        with suppress(OSError, RuntimeError):
            if stamp.size >= _LARGE_BYTES and not _is_on_tmpfs(path):
                key = _cache_key(path, stamp)
                entry = stack.enter_context(open(_cache_file(name), "a+b", 0, opener=_open_private))
                try:
                    fcntl.flock(entry, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    before_waiting()
                    fcntl.flock(entry, fcntl.LOCK_EX)
                entry.seek(0)
                checksum, _, content = entry.read().partition(b"\n")
                if checksum == _checksum(key, content):
                    known = json.loads(content)
        count = len(known)
        yield known
        with suppress(OSError):
            if entry and len(known) > count and Stamp.of(path) == stamp:
                content = json.dumps(known).encode()
                entry.truncate(0)
                entry.write(b"%s\n%s" % (_checksum(key, content), content))


def _is_on_tmpfs(path: Path) -> bool:
    """On tmpfs, a write through a memory map can leave the file's times as they are."""
    device = path.stat().st_dev
    mount = rb"^\d+ \d+ %d:%d .* - tmpfs " % (os.major(device), os.minor(device))
    return bool(re.search(mount, Path("/proc/self/mountinfo").read_bytes(), re.MULTILINE))


def _cache_key(path: Path, stamp: Stamp) -> bytes:
    """Includes some of the bytes, since the files of a read-only image can have fixed times."""
    key = b"%d %d %d %d " % (stamp.inode, stamp.size, stamp.mtime_ns, stamp.ctime_ns)
    with path.open("rb") as stream:
        starts = range(0, stamp.size, stamp.size // _SAMPLES + 1)
        return key + b"".join(os.pread(stream.fileno(), _SAMPLE_BYTES, at) for at in starts)


def _checksum(key: bytes, content: bytes) -> bytes:
    return hashlib.sha256(key + content).hexdigest().encode()


def _cache_file(name: Path) -> Path:
    folder = user_cache() / _CACHE_FOLDER
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder / hashlib.sha256(os.fsencode(os.path.realpath(name))).hexdigest()


def _open_private(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise PermissionError(f"{path} is another user's")
    return descriptor
