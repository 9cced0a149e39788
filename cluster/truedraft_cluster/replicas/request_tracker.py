"""Where every request is. It waits for nothing, so that tests can drive it step by step."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from itertools import count

from truedraft_cluster.protocol.engine import EngineRequest, ReplicaLostError, Update
from truedraft_cluster.replicas.member import Job, Link, Listener, Member, aborted
from truedraft_cluster.replicas.metrics import DrafterWatch, PoolMetrics
from truedraft_cluster.replicas.router import Router

logger = logging.getLogger(__name__)


class RequestTracker:
    """A job is waiting, or among a member's suspects, or on a link."""

    def __init__(self, members: Sequence[Member], metrics: PoolMetrics) -> None:
        self.listener: Listener = lambda *_: None
        self._members = members
        self._metrics = metrics
        self._router = Router()
        self._drafter_watch = DrafterWatch()
        self._jobs: dict[str, Job] = {}
        self._waiting: list[Job] = []
        self._order = count()
        metrics.waiting.set_function(
            lambda: len(self._waiting) + sum(len(member.suspects) for member in members)
        )

    def submit(self, request: EngineRequest, name: str) -> None:
        job = self._jobs[request.id] = Job(request, name, next(self._order))
        self._waiting.append(job)
        self.place()

    def cancel(self, request_id: str) -> None:
        """The request gets a last update, whose reason is `abort`, after this call."""
        if (job := self._jobs.get(request_id)) is None or job.cancelled:
            return
        job.cancelled = True
        for member in self._members:
            if member.link and request_id in member.link.jobs:
                member.link.cancel(job)
                return
        for jobs in (self._waiting, *(member.suspects for member in self._members)):
            if job in jobs:
                jobs.remove(job)
        asyncio.get_running_loop().call_soon(self._take_back, [job])

    def deliver(self, member: Member, link: Link, updates: Iterable[Update]) -> None:
        dismissed = []
        for update in updates:
            if (job := link.jobs.get(update.request_id)) is None:
                continue
            self._drafter_watch.observe(job.request, update)
            is_last = update.finish is not None or update.error is not None
            if is_last:
                del link.jobs[update.request_id]
            is_abort = update.finish is not None and update.finish.reason == "abort"
            if is_abort and member.dismissed and not job.cancelled:
                dismissed.append(job)
            elif passed := job.take(update):
                if is_last:
                    del self._jobs[update.request_id]
                self.listener(update.request_id, passed)
        self._take_back(dismissed)

    def lose(self, member: Member, cause: str) -> None:
        assert member.link
        interrupted = list(member.link.jobs.values())
        freed, culprit = member.lose()
        if culprit:
            self._metrics.crashing.inc()
            error = f"it brought a replica down while running alone: {cause}"
            self._end(culprit, Update(culprit.request.id, error=error))
        for job in interrupted:
            if job is not culprit and not job.cancelled:
                self._metrics.resumed.inc()
                logger.info(
                    "request %a will go on after %d tokens",
                    job.name,
                    len(job.emitted),
                    extra={"request_id": job.name, "replica": member.index},
                )
        self._take_back(freed)

    def release_suspects(self, member: Member) -> None:
        self._take_back(member.release_suspects())

    def fail_all(self, cause: str) -> None:
        """For when no replica is up."""
        jobs, self._waiting = self._waiting, []
        for member in self._members:
            jobs += member.release_suspects()
        for job in jobs:
            self._end(job, ReplicaLostError(cause))

    def place(self) -> None:
        """In order of arrival.

        A job that has run before waits for room here, and not in a replica's queue. So a second
        loss makes suspects only of those that ran, and a rebuilt replica gets its share.
        """
        for member in self._members:
            member.advance_trials()
        links = [member.link for member in self._members if member.link and member.is_open]
        while links and self._waiting:
            if self._waiting[0].runs and all(link.is_full for link in links):
                return
            job = self._waiting.pop(0)
            link = self._router.choose(job.request, links) if self._members[1:] else links[0]
            link.start(job)

    def _take_back(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if job.cancelled:
                self._end(job, aborted(job.request.id, len(job.emitted)))
            else:
                self._waiting.append(job)
        if jobs:
            self._waiting.sort(key=lambda job: job.order)
        self.place()

    def _end(self, job: Job, ending: Update | ReplicaLostError) -> None:
        if self._jobs.pop(job.request.id, None):
            self.listener(job.request.id, ending)
