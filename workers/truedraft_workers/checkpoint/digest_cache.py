"""Hashes the tensors of a file, and remembers the digests while the file stays as it is."""

import fcntl
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from truedraft_workers.checkpoint.tensors import path_of, stamp_of, stored_bytes, tensor_digest
from truedraft_workers.checkpoint.types import Stamp, TensorInfo

_FOLDER = "truedraft/digests-v1"
_LARGE_BYTES = 8 << 20
"""A smaller file is hashed too soon for the cache or a progress bar to help."""
_MAX_THREADS = 16
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def file_digests(tensors: Sequence[TensorInfo], report: Callable[[int], None]) -> list[str]:
    """Of tensors in one file. `report` gets the size of each that had to be read."""
    path = path_of(tensors[0])
    stamp = stamp_of(path)
    _wait_for_next_tick(stamp)
    places = [f"{each.stored_as} {each.offset} {stored_bytes(each)}" for each in tensors]
    with _remembered(tensors[0].file, path, stamp) as known:
        new = {at: each for at, each in zip(places, tensors, strict=True) if at not in known}
        pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS))
        try:
            for place, digest in zip(new, pool.map(tensor_digest, new.values()), strict=True):
                known[place] = digest
                if stamp.size >= _LARGE_BYTES:
                    report(stored_bytes(new[place]))
        finally:
            pool.shutdown(cancel_futures=True)
        return [known[place] for place in places]


def _wait_for_next_tick(stamp: Stamp) -> None:
    """A write in the same tick of the file system's clock as the last leaves the stamp as it is."""
    tick = 0.02 if stamp.ctime_ns % 10**9 else 2.0
    time.sleep(min(tick, max(0.0, stamp.ctime_ns / 1e9 + tick - time.time())))


@contextmanager
def _remembered(name: Path, path: Path, stamp: Stamp) -> Iterator[dict[str, str]]:
    """Keeps what the block adds. An entry is a checksum of its key and content, then the content.

    Its lock makes other processes that want the same file wait, and then find the digests.
    """
    with ExitStack() as stack:
        entry, known = None, {}
        with suppress(OSError, RuntimeError):
            if stamp.size >= _LARGE_BYTES and not _is_on_tmpfs(path):
                key = _key(path, stamp)
                entry = stack.enter_context(open(_entry(name), "a+b", 0, opener=_open_private))
                fcntl.flock(entry, fcntl.LOCK_EX)
                entry.seek(0)
                checksum, _, content = entry.read().partition(b"\n")
                if checksum == _checksum(key, content):
                    known = json.loads(content)
        count = len(known)
        yield known
        with suppress(OSError):
            if entry and len(known) > count and stamp_of(path) == stamp:
                content = json.dumps(known).encode()
                entry.truncate(0)
                entry.write(b"%s\n%s" % (_checksum(key, content), content))


def _is_on_tmpfs(path: Path) -> bool:
    """There, a write through a memory map can leave the file's times as they are."""
    device = path.stat().st_dev
    mount = rb"^\d+ \d+ %d:%d .* - tmpfs " % (os.major(device), os.minor(device))
    return bool(re.search(mount, Path("/proc/self/mountinfo").read_bytes(), re.MULTILINE))


def _key(path: Path, stamp: Stamp) -> bytes:
    """With some of the bytes, since the files of a read-only image can have fixed times."""
    key = b"%d %d %d %d " % (stamp.inode, stamp.size, stamp.mtime_ns, stamp.ctime_ns)
    with path.open("rb") as stream:
        starts = range(0, stamp.size, stamp.size // _SAMPLES + 1)
        return key + b"".join(os.pread(stream.fileno(), _SAMPLE_BYTES, at) for at in starts)


def _checksum(key: bytes, content: bytes) -> bytes:
    return hashlib.sha256(key + content).hexdigest().encode()


def _entry(name: Path) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", _FOLDER)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder / hashlib.sha256(os.fsencode(os.path.realpath(name))).hexdigest()


def _open_private(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise PermissionError(f"{path} is another user's")
    return descriptor
