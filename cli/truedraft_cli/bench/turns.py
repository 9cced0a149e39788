"""Sends the requests: configurations take turns, under one clock."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate

from truedraft import TruedraftError
from truedraft_cli.answers import SIGNAL_POLL_SECONDS
from truedraft_cli.bench.counters import difference
from truedraft_cli.bench.endpoint import Clock, Endpoint
from truedraft_cli.bench.results import Run, Sample, Section, Turn
from truedraft_cli.errors import CommandError
from truedraft_cli.prompts import Prompt
from truedraft_cli.settings import Settings

WARMUP_TOKENS = 16
# Not from the workload, whose first prompt would otherwise be in a prefix cache.
WARMUP_PROMPT = Prompt("Count: 1, 2, 3, 1, 2, 3, 1,", "warm-up")


@dataclass(frozen=True)
class Request:
    prompt_index: int
    prompt: Prompt
    due_seconds: float | None = None
    """From the start of the run, or None for as soon as there is room."""


def plan_turns(
    section: Section, prompts: list[Prompt], repeats: int, seed: int | None
) -> list[list[Request]]:
    if section.serial:
        return [[Request(index, prompt)] for index, prompt in enumerate(prompts)] * repeats
    indices = [n % len(prompts) for n in range(max(len(prompts), section.concurrency or 0))]
    if section.request_rate is None:
        return [[Request(index, prompts[index]) for index in indices]] * repeats
    generator = random.Random(seed)
    turns = []
    for _ in range(repeats):
        gaps = [generator.expovariate(section.request_rate) for _ in indices[1:]]
        due = accumulate(gaps, initial=0.0)
        turns.append([Request(i, prompts[i], at) for i, at in zip(indices, due, strict=True)])
    return turns


@contextmanager
def blamed_on(label: str) -> Iterator[None]:
    try:
        yield
    except (CommandError, TruedraftError) as error:
        raise CommandError(f"{label}: {error}") from error


@dataclass(frozen=True)
class Referee:
    endpoints: Mapping[str, Endpoint]
    settings: Settings
    clock: Clock = time.perf_counter
    sleep: Callable[[float], None] = time.sleep

    def warm_up(self, count: int) -> None:
        tokens = min(WARMUP_TOKENS, self.settings.max_tokens or WARMUP_TOKENS)
        short = replace(self, settings=replace(self.settings, max_tokens=tokens))
        for number in range(count):
            short.take_turn(number, [Request(0, WARMUP_PROMPT)], concurrency=1)

    def take_turn(self, number: int, requests: list[Request], concurrency: int | None) -> Turn:
        order = deque(self.endpoints)
        order.rotate(-number)
        turn = {}
        for name in order:
            with blamed_on(name):
                turn[name] = self._run(self.endpoints[name], requests, concurrency)
        return turn

    def _run(self, endpoint: Endpoint, requests: list[Request], concurrency: int | None) -> Run:
        waiting = deque((request, Future[Sample]()) for request in requests)
        futures = [future for _, future in waiting]
        before = endpoint.counters()
        started_at = self.clock()
        try:
            for _ in requests[:concurrency]:
                # Not a pool's threads, which would hold up the exit while a server is silent.
                arguments = (endpoint, waiting, started_at)
                threading.Thread(target=self._work, args=arguments, daemon=True).start()
            pending = set(futures)
            while pending:
                done, pending = wait(pending, SIGNAL_POLL_SECONDS, "FIRST_EXCEPTION")
                for future in done:
                    future.result()
        finally:
            waiting.clear()
        seconds = self.clock() - started_at
        after = endpoint.counters()
        counters = difference(after, before) if after and before else None
        return Run(seconds, tuple(future.result() for future in futures), counters)

    def _work(
        self, endpoint: Endpoint, waiting: deque[tuple[Request, Future[Sample]]], started_at: float
    ) -> None:
        while True:
            try:
                request, future = waiting.popleft()
            except IndexError:
                return
            try:
                future.set_result(self._ask(endpoint, request, started_at))
            except Exception as error:
                future.set_exception(error)
                return

    def _ask(self, endpoint: Endpoint, request: Request, started_at: float) -> Sample:
        origin = now = self.clock()
        if request.due_seconds is not None:
            # Timed from when it was due, or a slow server would hide the queue that it causes.
            origin = started_at + request.due_seconds
            self.sleep(max(0.0, origin - now))
        with blamed_on(request.prompt.origin):
            settings = self.settings.of(request.prompt)
            sample = endpoint.ask(request.prompt.content, settings, lambda: self.clock() - origin)
        return replace(sample, prompt_index=request.prompt_index)
