"""A private folder of checksummed files, of bounded size, which several processes may share.

A file is a SHA-256 of its name and content, and then the content. Nothing is synced to the disk,
since a file that a power cut has torn fails its checksum. Its time of modification is its last use.
"""

import errno
import fcntl
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedIOBase
from pathlib import Path

from truedraft_workers.utils.startup import SetupError

_ENTRY_NAME = re.compile("[0-9a-f]{64}")
_LEDGER = "size"
"""It holds the size of all entries, or more. Whoever has its lock may add and evict entries."""
_PARTIAL = "partial"
"""Only the lock's holder writes it, so what a killed writer left is overwritten by the next."""
_CHECKSUM_BYTES = 32
_BLOCK_BYTES = 4096
_EVICT_TO = 0.9
"""Evicting lists the whole folder, so it makes room for many files at once."""
_SPARE_SHARE, _MOST_SPARE_BYTES = 0.05, 1 << 30
"""So much of the file system is left to other programs."""


class CacheFolder:
    def __init__(self, parent: Path, most_bytes: float) -> None:
        """`parent` may be anyone's, as a volume's root often is. Entries go in a folder within."""
        self.path = parent / f"prefixes-{os.geteuid()}"
        self.used_bytes = 0
        """As of this process's last write."""
        self._most_bytes = most_bytes

    def check(self) -> list[str]:
        """Returns warnings, or raises `SetupError` if the folder can never be used."""
        try:
            with self.opened() as folder, self._room_for(folder, 0):
                return []
        except OSError as error:
            problem = f"--cache-dir cannot use {self.path}: {error.strerror}"
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                return [f"{problem}. Prefixes are saved once there is room"]
            raise SetupError(problem) from error

    @contextmanager
    def opened(self) -> Iterator[int]:
        """Files are reached through this descriptor, so nobody can swap the folder once checked.

        It is opened for each use, since its owner may delete it at any time.
        """
        with suppress(FileExistsError):
            self.path.mkdir(0o700, parents=True)
        folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            status = os.fstat(folder)
            if status.st_uid != os.geteuid():
                raise PermissionError(errno.EPERM, "it belongs to another user")
            if status.st_mode & 0o077:
                raise PermissionError(errno.EPERM, "other users have access to it; delete it")
            yield folder
        finally:
            os.close(folder)

    def write(self, name: str, parts: Sequence[bytes], used_at_ns: int) -> None:
        """Raises `OSError`."""
        parts = [_checksum(name, parts), *parts]
        with self.opened() as folder, self._room_for(folder, _on_disk(sum(map(len, parts)))):
            try:
                with _open(folder, _PARTIAL, "wb") as file:
                    file.writelines(parts)
                os.utime(_PARTIAL, ns=(used_at_ns, used_at_ns), dir_fd=folder)
                os.replace(_PARTIAL, name, src_dir_fd=folder, dst_dir_fd=folder)
            except OSError:
                _remove(folder, _PARTIAL)
                raise

    @contextmanager
    def _room_for(self, folder: int, size: int) -> Iterator[None]:
        """Holds the lock, having counted `size` more bytes."""
        with open(os.open(_LEDGER, os.O_RDWR | os.O_CREAT, 0o600, dir_fd=folder), "r+b") as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            recorded = ledger.read()
            used = int.from_bytes(recorded)
            if len(recorded) != 8 or used + size > self._bound(folder, used):
                used = self._evict(folder, size)
            ledger.seek(0)
            ledger.write((used + size).to_bytes(8))
            ledger.truncate()
            self.used_bytes = used + size
            yield

    def _bound(self, folder: int, used: int) -> float:
        disk = os.fstatvfs(folder)
        spare = min(_SPARE_SHARE * disk.f_blocks * disk.f_frsize, _MOST_SPARE_BYTES)
        return min(self._most_bytes, used + disk.f_bavail * disk.f_frsize - spare)

    def _evict(self, folder: int, size: int) -> int:
        """Removes the least recently used entries if `size` does not fit, and counts the rest."""
        _remove(folder, _PARTIAL)
        entries = []
        for name in filter(_ENTRY_NAME.fullmatch, os.listdir(folder)):
            with suppress(FileNotFoundError):
                status = os.stat(name, dir_fd=folder)
                entries.append((status.st_mtime_ns, _on_disk(status.st_size), name))
        used = sum(size for _, size, _ in entries)
        bound = self._bound(folder, used)
        if size > bound:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if used + size > bound:
            entries.sort(reverse=True)
            while entries and used + size > _EVICT_TO * bound:
                _, freed, name = entries.pop()
                _remove(folder, name)
                used -= freed
        return used


def exists(folder: int, name: str) -> bool:
    return os.access(name, os.F_OK, dir_fd=folder)


def touch(folder: int, name: str, used_at_ns: int) -> bool:
    """Returns whether the entry is there."""
    try:
        os.utime(name, ns=(used_at_ns, used_at_ns), dir_fd=folder)
    except OSError:
        return False
    return True


def read(folder: int, name: str, size: int) -> memoryview | None:
    """An entry's content, or None if it is damaged, which removes it. Raises `OSError`."""
    data = memoryview(bytearray(_CHECKSUM_BYTES + size))
    with _open(folder, name, "rb") as file:
        is_whole = file.readinto(data) == len(data) and not file.read(1)
    content = data[_CHECKSUM_BYTES:]
    if is_whole and _checksum(name, [content]) == data[:_CHECKSUM_BYTES]:
        return content
    _remove(folder, name)
    return None


def _open(folder: int, name: str, mode: str) -> BufferedIOBase:
    file = open(name, mode, opener=partial(os.open, mode=0o600, dir_fd=folder))  # noqa: SIM115
    assert isinstance(file, BufferedIOBase)
    return file


def _remove(folder: int, name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)


def _checksum(name: str, parts: Sequence[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256(name.encode())
    for part in parts:
        digest.update(part)
    return digest.digest()


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
