"""Gathers with the ranks as threads of this process."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import accumulate, pairwise

import torch

from tests.workers.ops.harness import blank, contents, run
from truedraft_workers.distributed import communicator, rendezvous
from truedraft_workers.distributed.group import join


def wait_at_most(monkeypatch, seconds):
    for module in (communicator, rendezvous):
        monkeypatch.setattr(module, "WAIT_SECONDS", seconds)


def in_group(group, work):
    with ThreadPoolExecutor(group.size) as threads:
        comms = list(threads.map(lambda index: join(group, index), range(group.size)))
        try:
            return list(threads.map(work, comms))
        finally:
            for comm in comms:
                comm.close()


def join_and_stay(group, index):
    """For a rank in a process of its own, which the test kills."""
    with closing(join(group, index)):
        signal.pause()


def shards_of(widths):
    return [range(*edges) for edges in pairwise(accumulate(widths, initial=0))]


def any_bits(rows, width, seed):
    """Includes NaNs with payloads and denormals, which arithmetic on the way would change."""
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(-(2**31), 2**31, (rows, width), dtype=torch.int32, generator=generator)
    return bits.view(torch.float32)


def gathered(ops, whole, shards):
    x, own = blank(*whole.shape), shards[ops.comm.index]
    x.columns(own).used().copy_(whole[:, own.start : own.stop])
    run(ops, "all_gather", x, shards)
    return contents(x)
