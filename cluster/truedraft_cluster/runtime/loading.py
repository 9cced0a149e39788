"""Waits for actors that are starting.

The waits are on Python futures: `ray.get` would replace what a signal handler raises.
"""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from truedraft_cluster.runtime.failures import describe_failure
from truedraft_workers.actor import ProgressByLabel
from truedraft_workers.errors import SetupError
from truedraft_workers.progress import Progress
from truedraft_workers.spec import RankInfo


def answer_of(actor_name: str, call: Future[Any]) -> Any:
    """Waits for a call, and raises `SetupError` if it fails or returns one."""
    if error := call.exception():
        raise SetupError(describe_failure(actor_name, error)) from error
    if isinstance(answer := call.result(), SetupError):
        raise answer
    return answer


def wait_for_ranks(
    actors: Sequence[Any], loads: Sequence[Future[Any]], progress: Progress
) -> list[RankInfo]:
    """Raises at the first failure, since the other ranks would wait for that one for ever."""
    infos: dict[int, RankInfo] = {}
    reports: list[ProgressByLabel] = [{} for _ in actors]
    polls = [actor.next_progress.remote().future() for actor in actors]
    while len(infos) < len(actors):
        loading = [load for index, load in enumerate(loads) if index not in infos]
        done, _ = wait([*loading, *polls], return_when=FIRST_COMPLETED)
        for index, actor in enumerate(actors):
            if loads[index] in done:
                infos[index] = answer_of(f"rank {index}", loads[index])
            if polls[index] in done:
                before, reports[index] = reports[index], answer_of(f"rank {index}", polls[index])
                polls[index] = actor.next_progress.remote().future()
                for label, report in reports[index].items():
                    if report != before.get(label):
                        progress(label, *_sum_over_ranks(reports, label))
    return [infos[index] for index in range(len(actors))]


def _sum_over_ranks(reports: list[ProgressByLabel], label: str) -> tuple[int, int]:
    shares = [report[label] for report in reports if label in report]
    return sum(done for done, _ in shares), sum(total for _, total in shares)
