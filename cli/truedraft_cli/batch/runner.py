"""Runs a batch: finds what is left to do, sends it, and writes the results as they come."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from truedraft._channel import SIGNAL_POLL_SECONDS
from truedraft_cli import output
from truedraft_cli.batch.requests import Request, Requests
from truedraft_cli.batch.results import Results
from truedraft_cli.batch.server import Reply, Server
from truedraft_cli.output import CommandError
from truedraft_cli.prompts import DataKeys
from truedraft_cluster.runtime.waiting import deferred_signals

_MOST_ERRORS_SHOWN = 10


class Batch:
    def __init__(self, requests: Requests, results: Results) -> None:
        """Reads all the input, so that what spoils a whole run shows before a model loads."""
        self._requests, self._results = requests, results
        self._models: list[object] = []
        """Up to two of the names that the requests ask for. None is any."""
        self._outcomes: queue.SimpleQueue[tuple[Request, Reply | Exception]] = queue.SimpleQueue()
        self.total = self.done = self.errors = 0
        data_keys, problem = DataKeys(), ""
        for request in requests:
            self.total += 1
            self.done += results.has_answer(request)
            data_keys.add(request.data_keys)
            problem = problem or request.problem
            if not request.problem and (model := request.body.get("model")) not in self._models:
                self._models = [*self._models[:1], model]
        if not self._models:
            raise CommandError(f"no line can be answered: {problem or 'the input is empty'}")
        results.set_count(self.total)
        data_keys.warn("the input")

    def check_model(self, served: str) -> None:
        """A file that was written for another service would otherwise fail line by line."""
        if len(self._models) == 1 and (asked := self._models[0]) not in (None, served):
            raise CommandError(
                f"every request asks for the model {asked!r}, and the server's is {served!r}: "
                "give the server that name with --served-model-name, or change the input"
            )

    def run(self, server: Server, concurrency: int) -> None:
        self.check_model(server.identity.model)
        self._results.begin(server.identity)
        if 0 < self.done < self.total:
            output.note(f"Continuing after {self.done} of {self.total} requests")
        try:
            with output.show_progress(self._describer(), heading=None) as progress:
                self._answer(
                    server, concurrency, lambda: progress("Answering", self.done, self.total)
                )
        except BaseException:
            # The first cause is the one to report.
            with deferred_signals(), suppress(CommandError):
                server.close()
                while not self._outcomes.empty():
                    request, outcome = self._outcomes.get()
                    if isinstance(outcome, Reply):
                        self._record(request, outcome)
            output.note(f"Stopped after {self.done} of {self.total}. The same command continues.")
            raise
        self._results.sort()

    def _answer(self, server: Server, concurrency: int, show: Callable[[], None]) -> None:
        in_flight = 0
        for request in self._requests:
            if self._results.has_answer(request):
                continue
            if request.problem:
                self._record(request, None)
                continue
            if in_flight == concurrency:
                self._take(show)
                in_flight -= 1
            # A daemon, so that an interrupt need not wait for the answer.
            threading.Thread(target=self._send, args=(server, request), daemon=True).start()
            in_flight += 1
        for _ in range(in_flight):
            self._take(show)

    def _send(self, server: Server, request: Request) -> None:
        try:
            self._outcomes.put((request, server.answer(request)))
        except Exception as error:
            self._outcomes.put((request, error))

    def _take(self, show: Callable[[], None]) -> None:
        while True:
            show()
            # A signal must not come between taking a result and writing it.
            with deferred_signals(), suppress(queue.Empty):
                request, outcome = self._outcomes.get(timeout=SIGNAL_POLL_SECONDS)
                if isinstance(outcome, Exception):
                    raise outcome
                return self._record(request, outcome)

    def _record(self, request: Request, reply: Reply | None) -> None:
        with deferred_signals():
            is_answer = self._results.add(request, reply)
            self.done += 1
        if not is_answer:
            self.errors += 1
            if self.errors <= _MOST_ERRORS_SHOWN:
                output.error(f"{request.origin}: {reply.message}" if reply else request.problem)

    def _describer(self) -> Callable[[int, int], str]:
        started_at, before = time.monotonic(), self.done

        def describe(done: int, total: int) -> str:
            text = f"{done} of {total}" + (f", {self.errors} with errors" if self.errors else "")
            if done == before:
                return text
            seconds = (time.monotonic() - started_at) * (total - done) / (done - before)
            return f"{text}, about {timedelta(seconds=round(seconds))} left"

        return describe
