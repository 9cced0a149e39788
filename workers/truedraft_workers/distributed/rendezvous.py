"""How ranks find each other and connect over gloo: through a file, or through a key-value store."""

import ipaddress
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from torch._C._distributed_c10d import FileStore, ProcessGroupGloo, Store

from truedraft_workers.distributed.communicator import WAIT_SECONDS, GroupBrokenError
from truedraft_workers.protocol.rank_config import RendezvousStore
from truedraft_workers.utils.startup import SetupError


def connect_by_file(path: str, index: int, size: int) -> ProcessGroupGloo:
    """For the ranks of one host, which listen on loopback."""
    # The store would wait five minutes for a missing folder to appear.
    try:
        Path(path).touch(0o600)
    except OSError as error:
        raise SetupError(
            f"cannot create the ranks' rendezvous file at {path}: {error.strerror}"
        ) from error
    return _connect(FileStore(path, size), index, size, _listen("127.0.0.1"))


def connect_by_store(
    store: RendezvousStore, address: str, index: int, members: Sequence[int]
) -> ProcessGroupGloo:
    """Connects the ranks in `members`. Each of them must call this, or else `report_failure`."""
    try:
        device = _listen(address)
    except SetupError as error:
        report_failure(store, index, error)
        raise
    store_set(store, f"listening/{index}", b"")
    for member in members:
        if failure := store_get(store, f"listening/{member}"):
            raise GroupBrokenError(f"rank {member} could not join: {failure.decode()}")
    return _connect(_TorchStore(store), members.index(index), len(members), device)


def report_failure(store: RendezvousStore, index: int, cause: Exception) -> None:
    """Tells the others not to wait for this rank."""
    store_set(store, f"listening/{index}", str(cause).encode())


def store_set(store: RendezvousStore, key: str, value: bytes) -> None:
    with _rendezvous_errors():
        store.post(key, value)


def store_get(store: RendezvousStore, key: str) -> bytes:
    with _rendezvous_errors():
        return store.read(key)


@contextmanager
def _rendezvous_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise GroupBrokenError(f"the ranks could not meet: {error}") from error


def _listen(address: str) -> ProcessGroupGloo.Device:
    # Gloo would look a name up. Its default device follows GLOO_SOCKET_IFNAME or the host's name.
    try:
        if ipaddress.ip_address(address).is_unspecified:
            raise ValueError(address)
        with _new_threads_never_preempt():
            return ProcessGroupGloo.create_device(hostname=address, lazy_init=False)
    except (ValueError, RuntimeError) as error:
        raise SetupError(
            f"the ranks cannot listen on {address!r}: it must be an IP address of this host"
        ) from error


@contextmanager
def _new_threads_never_preempt() -> Iterator[None]:
    """Gloo's socket thread spins until it gets a connection's lock.

    If it wakes on the core of the thread that holds the lock and preempts it, the gather stalls for
    a whole time slice. Threads inherit the batch policy, under which waking preempts nobody.
    """
    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    _schedule_as(os.SCHED_BATCH)
    try:
        yield
    finally:
        _schedule_as(os.SCHED_OTHER)


def _schedule_as(policy: int) -> None:
    # A refusal costs only speed.
    with suppress(OSError):
        os.sched_setscheduler(0, policy, os.sched_param(0))


def _connect(
    store: Store, index: int, size: int, device: ProcessGroupGloo.Device
) -> ProcessGroupGloo:
    options = ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [device]
    options._threads = 1
    options._timeout = timedelta(seconds=WAIT_SECONDS)
    with _rendezvous_errors():
        return ProcessGroupGloo(store, index, size, options)


class _TorchStore(Store):
    """The part of torch's `Store` that gloo uses while it connects."""

    def __init__(self, store: RendezvousStore) -> None:
        super().__init__()
        self._store = store

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self._store.post(f"gloo/{key}", value)

    def get(self, key: str) -> bytes:
        return self._store.read(f"gloo/{key}")

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """`get` does the waiting."""
