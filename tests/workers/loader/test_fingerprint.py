"""A checkpoint is known by all its bytes, which are read once while its files stay as they are."""

import fcntl
import gc
import mmap
import os
import pickle
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.tiny import edit_json, save_tiny
from truedraft_workers.loader import fingerprint
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.loader.fingerprint import (
    check_tokenizer,
    check_weights,
    unchanged,
    with_digests,
)
from truedraft_workers.loader.weight_files import path_of, read_pieces, start_of, tensor_digest
from truedraft_workers.utils.startup import WeightsChangedError

NAME = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(fingerprint, "_LARGE_BYTES", 0)
    monkeypatch.setattr(fingerprint, "_SAMPLES", 1)
    return tmp_path / "home" / "truedraft" / "digests-v1"


@pytest.fixture
def disk(monkeypatch):
    """Some systems keep the tests' folders on tmpfs."""
    monkeypatch.setattr(fingerprint, "_is_on_tmpfs", lambda path: False)


on_disk = pytest.mark.usefixtures("disk")


@pytest.fixture
def hashed(monkeypatch):
    names = []

    def watched(tensor):
        names.append(tensor.stored_as)
        return tensor_digest(tensor)

    monkeypatch.setattr(fingerprint, "tensor_digest", watched)
    return names


def opened(folder, **options):
    return with_digests(open_checkpoint(str(folder)), **options)


@pytest.mark.parametrize(
    ("settings", "digest"),
    [
        ({}, "a419dfdeb604172a"),
        ({"do_sample": True, "temperature": 0, "top_k": -1, "top_p": 1}, "a419dfdeb604172a"),
        (
            {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0}
            | {"stop_strings": "END", "max_new_tokens": 9, "suppress_tokens": [3]},
            "669ef9fc46f1a0c6",
        ),
    ],
)
def test_the_digests_of_settings_stay_as_recorded(llama, settings, digest):
    """They are part of `system_fingerprint`, which users keep."""
    edit_json(llama / "generation_config.json", **settings)
    digests = opened(llama).digests
    assert digests["config.json"].startswith("f3cbe13d712bf614")
    assert digests["generation_config.json"].startswith(digest)


def test_digests_do_not_follow_the_files(llama, tmp_path, cache):
    reports = []
    sharded = opened(
        save_tiny(tmp_path / "shards", sharded=True), progress=lambda *r: reports.append(r)
    )
    assert sharded.digests == opened(llama).digests
    assert reports[-1] == (f"Hashing {sharded.name}", sharded.weight_bytes, sharded.weight_bytes)


@on_disk
def test_the_cache_is_private_and_notices_an_edit_that_hides(llama, cache, hashed):
    before = opened(llama)
    assert opened(llama).digests == before.digests
    assert sorted(hashed) == sorted(before.tensors)
    assert [each.stat().st_mode & 0o777 for each in (cache, *cache.iterdir())] == [0o700, 0o600]

    tensor = before.tensors[NAME]
    times = tensor.file.stat()
    with tensor.file.open("r+b") as stream:
        stream.seek(start_of(tensor) + 9001)
        stream.write(b"\x55")
    os.utime(tensor.file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert [name for name, _ in opened(llama).digests.items() - before.digests.items()] == [NAME]


@on_disk
@pytest.mark.parametrize("damage", ["cut", "digit", "no folder"])
def test_a_bad_cache_is_only_a_miss(llama, cache, hashed, damage):
    before = opened(llama)
    (entry,) = cache.iterdir()
    content = entry.read_bytes()
    entry.write_bytes(content[:100] if damage == "cut" else content[:-3] + b'g"}')
    if damage == "no folder":
        shutil.rmtree(cache)
        cache.touch()
    assert opened(llama).digests == before.digests
    assert len(hashed) == 2 * len(before.tensors)


@on_disk
def test_ranks_hash_nothing_or_else_once_for_all(llama, cache, hashed):
    checkpoint = opened(llama)
    shutil.rmtree(cache)

    def load(_):
        with unchanged(pickle.loads(pickle.dumps(checkpoint))):
            pass

    for passes in (1, 2):
        with ThreadPoolExecutor(3) as ranks:
            list(ranks.map(load, range(3)))
        assert len(hashed) == passes * len(checkpoint.tensors)
        (llama / "model.safetensors").touch()


def test_without_its_holder_a_file_is_found_by_name_and_compared(llama, tmp_path):
    sent = pickle.loads(pickle.dumps(opened(llama)))
    gc.collect()
    assert path_of(sent.tensors[NAME]) == sent.tensors[NAME].file
    shutil.copy(llama / "model.safetensors", tmp_path / "copy")
    (tmp_path / "copy").replace(llama / "model.safetensors")
    with unchanged(sent):
        assert len(b"".join(read_pieces(sent.tensors[NAME]))) == 2 * 160 * 96

    save_tiny(llama, seed=1)
    with pytest.raises(WeightsChangedError, match=r"differs in lm_head\.weight and 38 more"):
        unchanged(sent).__enter__()
    shutil.rmtree(llama)
    with pytest.raises(WeightsChangedError, match="No such file"):
        unchanged(sent).__enter__()


def test_a_descriptor_that_only_reads_the_file_is_not_taken_for_its_holder(llama):
    tensor = pickle.loads(pickle.dumps(opened(llama))).tensors[NAME]
    gc.collect()
    with ExitStack() as readers:
        while not tensor.opened.link.exists():
            readers.enter_context(tensor.file.open("rb"))
        assert tensor.opened.link.samefile(tensor.file)
        assert path_of(tensor) == tensor.file


def test_an_edit_through_a_memory_map_on_tmpfs_is_noticed(llama, cache):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        before = opened(shutil.copytree(llama, folder, dirs_exist_ok=True))
        tensor = before.tensors[NAME]
        with tensor.file.open("r+b") as stream, mmap.mmap(stream.fileno(), 0) as mapped:
            mapped[start_of(tensor) + 9001] ^= 1
        with pytest.raises(WeightsChangedError, match=NAME):
            check_weights(before)


def test_a_branch_that_moves_changes_nothing(hub, llama, tmp_path):
    hub.publish("acme/tiny", llama)
    started = opened("acme/tiny")
    hub.publish("acme/tiny", save_tiny(tmp_path / "pushed", seed=1))
    assert opened("acme/tiny").digests != started.digests
    with unchanged(started):
        found = tensor_digest(started.tensors[NAME])
    assert found == tensor_digest(opened(llama).tensors[NAME])


def test_a_tokenizer_that_changes_during_the_start_is_named(llama):
    checkpoint = opened(llama)
    check_tokenizer(checkpoint)
    edit_json(llama / "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(WeightsChangedError, match=r"differs in tokenizer\.json$"):
        check_tokenizer(checkpoint)


@on_disk
def test_a_wait_for_another_process_s_hash_is_reported(llama, cache):
    opened(llama)
    (entry,) = cache.iterdir()
    reports = []

    def release(*report):
        reports.append(report)
        lock.close()

    with entry.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        opened(llama, progress=release)
    assert [done for _, done, _ in reports] == [0]
