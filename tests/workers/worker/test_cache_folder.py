"""The folder of --cache-dir, with real processes, limits and kills."""

import os
import resource
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from truedraft_workers.utils.startup import SetupError
from truedraft_workers.worker import cache_folder
from truedraft_workers.worker.cache_folder import CacheFolder

BLOCK = 4096
CONTENT = bytes(range(256)) * 15
PREAMBLE = """
import pathlib, sys
from truedraft_workers.worker.cache_folder import CacheFolder
folder = CacheFolder(pathlib.Path(sys.argv[1]), 2**30)
"""


def name(number):
    return f"{number:064x}"


def numbers(folder):
    return sorted(int(file.name, 16) for file in folder.path.glob("?" * 64))


def read(folder, number):
    with folder.opened() as descriptor:
        return cache_folder.read(descriptor, name(number), len(CONTENT))


def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path):
    folder = CacheFolder(tmp_path, 10 * BLOCK)
    for number in range(10):
        folder.write(name(number), [CONTENT[:7], CONTENT[7:]], used_at_ns=1000 * number)
    (folder.path / "notes.txt").write_text("mine")
    with folder.opened() as descriptor:
        assert cache_folder.touch(descriptor, name(0), 10**6)
    folder.write(name(10), [CONTENT], 10**6)
    assert numbers(folder) == [0, *range(3, 11)]
    assert (folder.used_bytes, read(folder, 0)) == (9 * BLOCK, CONTENT)

    assert CacheFolder(tmp_path, 3 * BLOCK).check() == []
    assert numbers(folder) == [0, 10]
    assert (folder.path / "notes.txt").read_text() == "mine"


def test_a_start_does_not_list_a_folder_that_is_within_its_bound(tmp_path, monkeypatch):
    """Ranks take turns at the lock, and there may be a million files."""
    CacheFolder(tmp_path, 2**20).write(name(0), [CONTENT], 0)
    restarted = CacheFolder(tmp_path, 2**20)
    with monkeypatch.context() as patch:
        patch.delattr(os, "listdir")
        warnings = restarted.check()
    assert (warnings, restarted.used_bytes) == ([], BLOCK)


def test_an_entry_larger_than_the_bound_evicts_nothing(tmp_path):
    folder = CacheFolder(tmp_path, 2 * BLOCK)
    folder.write(name(0), [CONTENT], 0)
    with pytest.raises(OSError, match="No space"):
        folder.write(name(1), [CONTENT] * 3, 1)
    assert numbers(folder) == [0]


@pytest.mark.parametrize("ledger", [b"", b"\xff" * 8, b"\0" * 9])
def test_writers_share_one_bound_whatever_became_of_the_ledger(tmp_path, ledger):
    def fill(first):
        folder = CacheFolder(tmp_path, 20 * BLOCK)
        for number in range(first, 120, 4):
            folder.write(name(number), [CONTENT], number)
        return folder

    (fill(0).path / "size").write_bytes(ledger)
    with ThreadPoolExecutor(3) as threads:
        folder, *_ = threads.map(fill, range(1, 4))
    assert 18 <= len(numbers(folder)) <= 20
    assert all(read(folder, number) == CONTENT for number in numbers(folder))


def test_it_is_private_within_a_folder_that_is_not(tmp_path):
    tmp_path.chmod(0o777)
    folder = CacheFolder(tmp_path, 2**20)
    folder.write(name(0), [CONTENT], 0)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.path.iterdir()}
    assert (stat.S_IMODE(folder.path.stat().st_mode), modes) == (0o700, {0o600})


def test_a_folder_that_others_could_have_filled_is_refused(tmp_path, monkeypatch):
    folder = CacheFolder(tmp_path, 2**20)
    folder.path.symlink_to(tmp_path)
    with pytest.raises(SetupError, match="--cache-dir cannot use"):
        folder.check()
    folder.path.unlink()
    folder.path.mkdir()
    folder.path.chmod(0o770)
    with pytest.raises(SetupError, match="other users have access"):
        folder.check()
    folder.path.chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(SetupError, match="belongs to another user"):
        folder.check()


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"file/prefixes-\d+: Not a directory"):
        CacheFolder(tmp_path / "file", 2**20).check()


@pytest.mark.parametrize("killed", [False, True])
def test_a_write_that_is_cut_short_loses_only_its_entry(tmp_path, killed):
    """At the limit on a file's size, the kernel fails the write or kills the writer."""
    folder = CacheFolder(tmp_path, 2**30)
    folder.write(name(0), [CONTENT], 0)
    script = f"""{PREAMBLE}
import resource, signal
resource.setrlimit({resource.RLIMIT_CORE}, (0, 0))
resource.setrlimit({resource.RLIMIT_FSIZE}, (10000, 10000))
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
folder.write({name(1)!r}, [bytes(50000)], 0)
"""
    ended = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert ended.returncode == -signal.SIGXFSZ if killed else "File too large" in ended.stderr
    assert (folder.path / "partial").exists() == killed
    folder.write(name(2), [CONTENT], 0)
    assert sorted(os.listdir(folder.path)) == [name(0), name(2), "size"]
    assert read(folder, 0) == read(folder, 2) == CONTENT


def test_on_a_full_disk_old_entries_make_room(tmp_path):
    mount = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"']
    if subprocess.run([*mount, tmp_path, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small file system")
    script = f"""{PREAMBLE}
import contextlib
other = folder.path.parent / "other"
with contextlib.suppress(OSError):
    other.write_bytes(bytes(2**21))
print(*folder.check())
other.write_bytes(bytes(2**19))
for number in range(30):
    folder.write(f"{{number:064x}}", [bytes(100000)], number * 1000)
print(*sorted(int(file.name, 16) for file in folder.path.glob("?" * 64)))
"""
    command = [*mount, tmp_path, sys.executable, "-c", script, tmp_path]
    warning, kept = subprocess.check_output(command, text=True).splitlines()
    assert "No space left on device. Prefixes are saved once there is room" in warning
    assert kept == "26 27 28 29"
