"""Waits for actors that are starting.

The waits are on Python futures: `ray.get` would replace what a signal handler raises.
"""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from truedraft_cluster.runtime.failures import log_traceback, loss_of
from truedraft_workers.actor import ProgressByLabel
from truedraft_workers.errors import SetupError
from truedraft_workers.progress import Progress
from truedraft_workers.spec import RankInfo


def answer_of(actor_name: str, call: Future[Any]) -> Any:
    """Waits for a call, and raises `SetupError` if it fails or returns one."""
    if error := call.exception():
        loss = loss_of(actor_name, error)
        log_traceback(loss)
        raise SetupError(str(loss)) from error
    if isinstance(answer := call.result(), SetupError):
        raise answer
    return answer


def wait_for_ranks(
    actors: Sequence[Any], loads: Sequence[Future[Any]], progress: Progress
) -> list[RankInfo]:
    """Raises at the first failure, since the other ranks would wait for that one for ever."""
    meter = _Meter(len(actors), progress)
    polls = [actor.next_progress.remote().future() for actor in actors]
    loading = set(loads)
    while loading:
        done, _ = wait([*loading, *polls], return_when=FIRST_COMPLETED)
        loading -= done
        for index, actor in enumerate(actors):
            if loads[index] in done:
                answer_of(f"rank {index}", loads[index])
            if polls[index] in done:
                meter.update(index, polls[index])
                polls[index] = actor.next_progress.remote().future()
    # A rank's last report may have come too late for its poll.
    for index, actor in enumerate(actors):
        meter.update(index, actor.progress.remote().future())
    return [load.result() for load in loads]


class _Meter:
    """Reports each label's progress summed over the ranks."""

    def __init__(self, ranks: int, progress: Progress) -> None:
        self._reports: list[ProgressByLabel] = [{} for _ in range(ranks)]
        self._progress = progress

    def update(self, index: int, call: Future[ProgressByLabel]) -> None:
        before = self._reports[index]
        self._reports[index] = answer_of(f"rank {index}", call)
        for label, share in self._reports[index].items():
            if share != before.get(label):
                shares = [report[label] for report in self._reports if label in report]
                done, total = map(sum, zip(*shares, strict=True))
                self._progress(label, done, total)
