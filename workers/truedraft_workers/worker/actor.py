"""The Ray actor around a rank. Importing this module does not import torch."""

import contextlib
import gc
import os
import pickle
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import ClassVar

import ray

from truedraft_workers.protocol.rank_config import Cores, RankInfo, RankSpec
from truedraft_workers.utils import host
from truedraft_workers.utils.host import ProcessId, this_process
from truedraft_workers.utils.startup import importing

ProgressByLabel = dict[str, tuple[int, int]]


class PeerLostError(Exception):
    """A `GroupBrokenError` that other processes can read without importing torch."""


class RankActor:
    THREADS: ClassVar = {"progress": 1, "liveness": 2, "grammars": 256}
    """Ray concurrency groups, for the calls that wait. `load` and `run` share the default thread.

    A grammar's thread only waits, and the rank decides how many compile at once.
    """

    def __init__(self) -> None:
        self._progress: ProgressByLabel = {}
        self._progressed = threading.Event()
        self._rounds_begun = 0
        self._round: int | None = None

    def identify(self) -> ProcessId:
        return this_process()

    def load(self, spec: RankSpec, tokenizer_json: str) -> RankInfo:
        """The tokenizer is a separate argument, so that ranks share one copy in Ray's store."""
        _pin_process(spec.cores.affinity)
        warning = host.bind_memory(spec.cores.memory_nodes)
        _configure_torch_threads(spec.cores)
        with importing():
            from truedraft_workers.worker.rank import Rank
        gc.freeze()  # A full collection would stall a round, to walk all that torch imported.

        with _reporting_lost_peers():
            self._rank = Rank(replace(spec, tokenizer_json=tokenizer_json), self._report)
        # Loading the vocabulary holds the GIL, which later on would stall a round.
        self._rank.grammars.vocabulary()
        self._sends_results = spec.index == 0
        info = self._rank.info
        return replace(info, warnings=(warning, *info.warnings)) if warning else info

    def run(self, pickled_plan: bytes) -> bytes | None:
        """All ranks get the same result, so only the first sends it."""
        self._round = self._rounds_begun = self._rounds_begun + 1
        with _reporting_lost_peers():
            result = self._rank.run(pickle.loads(pickled_plan))
        self._round = None
        return pickle.dumps(result) if self._sends_results else None

    @ray.method(concurrency_group="grammars")
    def prepare_grammar(self, key: str, grammar: str, emitted: tuple[int, ...] = ()) -> str | None:
        return self._rank.prepare_grammar(key, grammar, emitted).result()

    def progress(self) -> ProgressByLabel:
        return self._progress.copy()

    @ray.method(concurrency_group="progress")
    def next_progress(self) -> ProgressByLabel:
        """Waits until loading has moved on since the last call."""
        self._progressed.wait()
        self._progressed.clear()
        return self.progress()

    @ray.method(concurrency_group="liveness")
    def beat(self) -> int | None:
        """The number of the round that is under way."""
        return self._round

    @ray.method(concurrency_group="liveness")
    def live(self) -> None:
        """Never returns, so that the call fails when this process dies, even an idle one."""
        threading.Event().wait()

    def _report(self, label: str, done: int, total: int) -> None:
        self._progress[label] = (done, total)
        self._progressed.set()


@contextlib.contextmanager
def _reporting_lost_peers() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        from truedraft_workers.distributed.communicator import GroupBrokenError

        if isinstance(error, GroupBrokenError):
            raise PeerLostError(str(error)) from error
        raise


def _pin_process(cores: Iterable[int]) -> None:
    """Affinity belongs to a thread, and Ray has started many. Later ones inherit it."""
    allowed = set(cores)
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), allowed)


def _configure_torch_threads(cores: Cores) -> None:
    """Torch reads these when it is imported."""
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(len(cores.ids))
    if cores.shared:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
