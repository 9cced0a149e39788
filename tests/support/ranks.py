"""Real ranks on threads of the test process."""

import os
import tempfile
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from truedraft_workers.protocol.rank_config import Cores, Group, RankSpec
from truedraft_workers.worker.rank import Rank

os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def some_cores(threads, first=0):
    """Threads that never spin, so that any number of them can share the machine."""
    allowed = sorted(os.sched_getaffinity(0))
    return Cores(tuple(allowed[(first + i) % len(allowed)] for i in range(threads)), shared=True)


class LocalRanks:
    """A group of ranks. Further keywords are fields of `RankSpec`."""

    def __init__(self, target, draft, limits, tp=1, *, threads=1, transport="shm", **spec):
        if target.stack.is_recurrent and not limits.states:
            limits = replace(limits, states=limits.sequences)
        if draft and draft.stack.is_recurrent and not limits.draft_states:
            limits = replace(limits, draft_states=limits.sequences)
        self.limits = limits
        self._threads = ThreadPoolExecutor(tp)
        folder = "/dev/shm" if transport == "shm" else tempfile.gettempdir()
        self.group = Group(tp, transport, f"{folder}/truedraft-test-{uuid.uuid4().hex}")

        def start(index):
            cores = some_cores(threads, index * threads)
            return Rank(RankSpec(target, draft, limits, cores, index, self.group, **spec))

        self.ranks = list(self._threads.map(start, range(tp)))
        self.info = self.ranks[0].info

    def each(self, function):
        """Calls a function on every rank at once, as anything that gathers must be."""
        if len(self.ranks) == 1:
            return [function(self.ranks[0])]
        return list(self._threads.map(function, self.ranks))

    def run(self, plan):
        first, *others = self.each(lambda rank: rank.run(plan))
        assert all(other.steps == first.steps for other in others), "the ranks disagree"
        return first

    def prepare_grammar(self, key, grammar, emitted=()):
        (error,) = {rank.prepare_grammar(key, grammar, emitted).result() for rank in self.ranks}
        prepared = Future()
        prepared.set_result(error)
        return prepared

    def use_drafter(self, factory):
        """Gives each rank its own `factory()` as drafter."""
        for rank in self.ranks:
            rank.drafter = factory()

    def close(self):
        for rank in self.ranks:
            rank.close()
        self._threads.shutdown()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
