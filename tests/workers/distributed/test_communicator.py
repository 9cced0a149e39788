"""Both transports, with the ranks as threads of this process."""

import re
import resource
import threading

import pytest
import torch

from tests.workers.distributed.groups import any_bits, gathered, in_group, shards_of, wait_at_most
from tests.workers.ops.harness import blank, make_ops, run, same_bytes
from truedraft_workers.distributed.communicator import GroupBrokenError, SingleRank
from truedraft_workers.distributed.group import join
from truedraft_workers.protocol.rank_config import Group
from truedraft_workers.utils.startup import SetupError

SLOT_FLOATS = 1 << 20

# Shorter than the ranks' wait, so that running out of time cannot pass for noticing a departure.
pytestmark = pytest.mark.timeout(50)
both_transports = pytest.mark.parametrize("transport", ["shm", "gloo"])


def on_every_rank(folder, transport, size, work):
    return in_group(Group(size, transport, str(folder / "rendezvous")), work)


@both_transports
@pytest.mark.parametrize(
    ("rows", "widths"),
    [
        (1, (32, 32)),
        (9, (64, 33, 1)),
        (9, (0, 50, 0, 7)),
        (9, (40, 0)),
        (0, (8, 8)),
        pytest.param(2 * (SLOT_FLOATS // 50_001) + 3, (30_000, 20_001), id="three slots of rows"),
        pytest.param(2, (SLOT_FLOATS - 5, 5), id="a slot a row"),
    ],
    ids=str,
)
def test_every_rank_ends_with_every_bit(tmp_path, transport, rows, widths):
    whole, shards = any_bits(rows, sum(widths), seed=0), shards_of(widths)

    def work(comm):
        return gathered(make_ops(threads=1 + comm.index, comm=comm), whole, shards)

    for result in on_every_rank(tmp_path, transport, len(widths), work):
        assert same_bytes(result, whole)


@pytest.mark.parametrize(("transport", "gathers"), [("shm", 200), ("gloo", 10)])
def test_a_rank_that_runs_ahead_overwrites_nothing(tmp_path, transport, gathers):
    shards = shards_of((700, 3, 300))
    wholes = [any_bits(1 + turn % 5, 1003, seed=turn) for turn in range(gathers)]

    def work(comm):
        ops, own = make_ops(threads=1 + comm.index % 2, comm=comm), shards[comm.index]
        buffers = [blank(*whole.shape) for whole in wholes]
        with ops.record() as program:
            for x, whole in zip(buffers, wholes, strict=True):
                x.columns(own).used().copy_(whole[:, own.start : own.stop])
                ops.all_gather(x, shards)
        program.run()
        return torch.cat([x.used() for x in buffers])

    for result in on_every_rank(tmp_path, transport, 3, work):
        assert same_bytes(result, torch.cat(wholes))


@both_transports
@pytest.mark.parametrize("size", [2, 4])
def test_a_rank_that_leaves_fails_the_next_gather_and_not_the_last(tmp_path, transport, size):
    whole, shards = any_bits(2, 8 * size, seed=0), shards_of([8] * size)

    def work(comm):
        ops = make_ops(threads=2, comm=comm)
        assert same_bytes(gathered(ops, whole, shards), whole)
        if comm.index == 1:
            return comm.close()
        for _ in range(2):
            with pytest.raises(GroupBrokenError):
                gathered(ops, whole, shards)
        return None

    on_every_rank(tmp_path, transport, size, work)


@both_transports
def test_a_rank_that_has_left_cannot_gather(tmp_path, transport):
    def work(comm):
        comm.close()
        with pytest.raises(GroupBrokenError):
            gathered(make_ops(comm=comm), any_bits(1, 2, seed=0), shards_of((1, 1)))

    on_every_rank(tmp_path, transport, 2, work)


@both_transports
def test_a_rank_that_never_joins_is_given_up_on(tmp_path, monkeypatch, transport):
    wait_at_most(monkeypatch, 1)

    with pytest.raises(GroupBrokenError):
        join(Group(2, transport, str(tmp_path / "rendezvous")), 0)


@both_transports
def test_a_closed_group_leaves_no_file(tmp_path, transport):
    # In turns: torch's store can miss that it is the last if two close at once.
    turn = threading.Lock()

    def close(comm):
        with turn:
            comm.close()

    on_every_rank(tmp_path, transport, 3, close)

    assert not list(tmp_path.iterdir())


def test_shared_memory_has_no_file_for_a_killed_rank_to_leave(tmp_path):
    files = on_every_rank(tmp_path, "shm", 2, lambda _: list(tmp_path.iterdir()))

    assert files == [[], []]


@both_transports
def test_a_rendezvous_file_that_cannot_be_created_is_named(tmp_path, transport):
    path = str(tmp_path / "absent" / "rendezvous")

    with pytest.raises(SetupError, match=f"{re.escape(path)}: No such file or directory"):
        join(Group(2, transport, path), 0)


def test_shared_memory_without_room_is_refused_and_removed(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(SetupError, match=r"File too large; .* --transport gloo"):
            join(Group(2, "shm", str(tmp_path / "rendezvous")), 0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert not list(tmp_path.iterdir())


def test_a_row_wider_than_a_slot_is_refused(tmp_path):
    def work(comm):
        x, shards = blank(1, SLOT_FLOATS + 1), shards_of((SLOT_FLOATS, 1))
        with pytest.raises(ValueError, match="too wide to gather"):
            run(make_ops(comm=comm), "all_gather", x, shards)

    on_every_rank(tmp_path, "shm", 2, work)


def test_a_group_of_one_needs_no_rendezvous():
    comm, whole = join(Group(), 0), any_bits(2, 5, seed=0)

    assert isinstance(comm, SingleRank)
    assert same_bytes(gathered(make_ops(comm=comm), whole, [range(5)]), whole)
