"""Groups on several hosts, each of which is a loopback address."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch

from benchmarks.gather_timing import FolderStore
from tests.support.store import MemoryStore, topology_of
from tests.workers.distributed.groups import any_bits, gathered, in_group, join_and_stay, shards_of
from tests.workers.ops.harness import blank, make_ops, same_bytes
from truedraft_workers.distributed.communicator import GroupBrokenError
from truedraft_workers.distributed.group import join
from truedraft_workers.protocol.rank_config import Group
from truedraft_workers.utils.startup import SetupError

# Shorter than the ranks' wait, so that running out of time cannot pass for noticing a departure.
pytestmark = pytest.mark.timeout(50)
LAYOUTS = [
    *(("shm", hosts) for hosts in [(1, 2), (2, 2), (3, 1), (1, 1, 1), (2, 1, 2)]),
    ("gloo", (2, 1)),
]
every_layout = pytest.mark.parametrize(("transport", "hosts"), LAYOUTS, ids=str)
both_transports = pytest.mark.parametrize("transport", ["shm", "gloo"])


def group_on(hosts, folder, transport="shm", **changes):
    topology = replace(topology_of(hosts), **changes)
    return Group(sum(hosts), transport, str(folder / "rendezvous"), topology)


def join_errors(group):
    with ThreadPoolExecutor(group.size) as threads:
        joins = [threads.submit(join, group, index) for index in range(group.size)]
        return [joined.exception() for joined in joins]


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def sockets(status):
    return {each for each in psutil.Process().net_connections() if each.status == status}


@pytest.mark.parametrize(("transport", "hosts"), [*LAYOUTS, ("shm", (2,))], ids=str)
def test_every_rank_ends_with_every_bit(tmp_path, transport, hosts):
    size = sum(hosts)
    only = [[7 * (rank == holder) for rank in range(size)] for holder in range(size)]
    widths = [[32] * size, [64, 33, 1, 5, 90][:size], [0, 50, 0, 7, 0][:size], *only]
    cases = [(rows, shards_of(each)) for each in widths for rows in (1, 0, 9)]
    cases.append((23, shards_of([50_001 // size] * size)))  # More than one slot of shared memory.
    wholes = [any_bits(rows, shards[-1].stop, seed) for seed, (rows, shards) in enumerate(cases)]

    def work(comm):
        ops = make_ops(threads=1 + comm.index % 2, comm=comm)
        for whole, (rows, shards) in zip(wholes, cases, strict=True):
            assert same_bytes(gathered(ops, whole, shards), whole), (comm.index, rows, shards)
        return comm.index, comm.size

    assert in_group(group_on(hosts, tmp_path, transport), work) == [(i, size) for i in range(size)]
    assert not list(tmp_path.iterdir())


@every_layout
def test_one_recording_serves_any_number_of_rows(tmp_path, transport, hosts):
    shards = [shards_of(widths[: sum(hosts)]) for widths in ([3, 9, 1, 4, 2], [70, 3, 30, 0, 8])]

    def work(comm):
        ops = make_ops(comm=comm)
        buffers = [blank(9, each[-1].stop) for each in shards]
        with ops.record() as program:
            for x, each in zip(buffers, shards, strict=True):
                ops.all_gather(x, each)
        for seed, rows in enumerate([9, 1, 0, 4, 1, 9]):
            wholes = [any_bits(rows, x.width, seed) for x in buffers]
            for x, whole, each in zip(buffers, wholes, shards, strict=True):
                own = each[comm.index]
                x.count.set(rows)
                x.columns(own).used().copy_(whole[:, own.start : own.stop])
            program.run()
            assert same_bytes(torch.cat([x.used() for x in buffers], 1), torch.cat(wholes, 1))

    in_group(group_on(hosts, tmp_path, transport), work)


@pytest.mark.parametrize(
    ("transport", "hosts", "leaver"),
    [(transport, hosts, rank) for transport, hosts in LAYOUTS for rank in range(sum(hosts))],
    ids=str,
)
def test_a_rank_that_leaves_fails_the_next_gather_of_all_others(tmp_path, transport, hosts, leaver):
    whole, shards = any_bits(2, 8 * sum(hosts), seed=0), shards_of([8] * sum(hosts))

    def work(comm):
        ops = make_ops(comm=comm)
        assert same_bytes(gathered(ops, whole, shards), whole)
        if comm.index == leaver:
            comm.close()
        # The errors are kept, as a caller's may be, and must not hold a connection open.
        errors = []
        for _ in range(2):
            with pytest.raises(GroupBrokenError) as error:
                gathered(ops, whole, shards)
            errors.append(error)
        return errors

    in_group(group_on(hosts, tmp_path, transport), work)


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.full)])
def test_a_killed_rank_fails_the_gather_of_all_others(tmp_path, victim):
    group = group_on((2, 2), tmp_path, store=FolderStore(tmp_path))
    whole, shards = any_bits(2, 32, seed=0), shards_of([8] * 4)
    process = multiprocessing.get_context("spawn").Process(
        target=join_and_stay, args=(group, victim), daemon=True
    )
    joined = threading.Barrier(3, action=process.kill)

    def work(index):
        with closing(join(group, index)) as comm:
            joined.wait()
            with pytest.raises(GroupBrokenError):
                gathered(make_ops(comm=comm), whole, shards)

    process.start()
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, {0, 1, 2, 3} - {victim}))
    process.join()

    assert process.exitcode == -signal.SIGKILL


def test_only_gloos_socket_thread_is_kept_from_preempting(tmp_path):
    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        pytest.skip("a policy that was chosen for the process is left alone")
    before, looked = thread_ids(), threading.Barrier(2)

    def work(_):
        policies = [os.sched_getscheduler(thread) for thread in thread_ids() - before]
        looked.wait()
        return policies.count(os.SCHED_BATCH)

    assert in_group(group_on((1, 1), tmp_path), work) == [2, 2]


@pytest.mark.parametrize(("transport", "listeners"), [("shm", 2), ("gloo", 5)])
def test_only_the_hosts_addresses_are_listened_on(tmp_path, monkeypatch, transport, listeners):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    before, joined = sockets("LISTEN"), threading.Barrier(5)

    def work(_):
        opened = sockets("LISTEN") - before
        joined.wait()
        return opened

    opened = in_group(group_on((2, 3), tmp_path, transport), work)[0]

    assert len(opened) == listeners
    assert {each.laddr.ip for each in opened} == {"127.0.0.2", "127.0.0.3"}
    assert not sockets("LISTEN") - before


def test_two_hosts_may_have_one_address(tmp_path):
    whole, shards = any_bits(2, 12, seed=0), shards_of([3] * 4)
    group = group_on((2, 2), tmp_path, addresses=("127.0.0.1", "127.0.0.1"))

    for result in in_group(group, lambda comm: gathered(make_ops(comm=comm), whole, shards)):
        assert same_bytes(result, whole)


@both_transports
@pytest.mark.parametrize("address", ["localhost", "0.0.0.0", ""])
def test_a_host_that_cannot_listen_fails_every_rank(tmp_path, transport, address):
    errors = join_errors(group_on((2, 2), tmp_path, transport, addresses=("127.0.0.1", address)))

    assert isinstance(errors[2], SetupError)
    assert all(isinstance(error, GroupBrokenError) for error in errors[:2])
    assert all(f"cannot listen on {address!r}" in str(error) for error in errors)


def test_a_host_without_shared_memory_fails_every_rank(tmp_path):
    (tmp_path / "rendezvous-1").mkdir()

    errors = join_errors(group_on((2, 2), tmp_path))

    assert [type(error) for error in errors] == [GroupBrokenError] * 2 + [SetupError] * 2
    assert all("rendezvous-1: Is a directory" in str(error) for error in errors)


@both_transports
def test_a_store_that_gives_up_fails_the_join(tmp_path, transport):
    with pytest.raises(GroupBrokenError, match="could not meet: nobody posted"):
        join(group_on((1, 1), tmp_path, transport, store=MemoryStore(wait_seconds=0)), 0)


@pytest.mark.parametrize(
    "rank_hosts", [(0, 1, 0), (1, 1, 0), (0, 1), (0, 0, 0), (0, 1, 2)], ids=str
)
def test_ranks_out_of_order_are_refused(tmp_path, rank_hosts):
    with pytest.raises(SetupError, match="does not put 3 ranks on 2 hosts in order"):
        join(group_on((2, 1), tmp_path, rank_hosts=rank_hosts), 0)
