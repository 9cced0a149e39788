"""Runs a benchmark: opens the backends, sends each workload, and reports as it goes.

The backends take turns at the same requests, in rotating order and under one clock, so that a
change in the machine's speed falls on all of them alike.
"""

import random
import shlex
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path

from truedraft import TruedraftError
from truedraft._channel import SIGNAL_POLL_SECONDS
from truedraft_cli import output
from truedraft_cli.bench import report
from truedraft_cli.bench.endpoints import OPENAI_OPTIONS, Clock, Endpoint, difference
from truedraft_cli.bench.results import Configuration, Results, Run, Sample, Section, Turn
from truedraft_cli.bench.servers import Backend, Url
from truedraft_cli.bench.summary import last_number
from truedraft_cli.connection import hide_key
from truedraft_cli.flags.sampling import Settings
from truedraft_cli.output import CommandError
from truedraft_cli.prompts import Prompt, read_prompts, refuse_options, refuse_other_models
from truedraft_cluster.placement.machine import inspect_machine

BUILT_IN_WORKLOADS = [
    Path(__file__).with_name("workloads") / f"{name}.jsonl" for name in ("code", "maths", "chat")
]

_WARMUP_TOKENS = 16
# Warming up with a prompt of the workload would put it in the prefix cache before it is timed.
WARMUP_PROMPT = Prompt("Count: 1, 2, 3, 1, 2, 3, 1,", "warm-up")


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[Prompt]
    expected: tuple[str | None, ...]


def read_workloads(paths: list[Path], limit: int | None, settings: Settings) -> list[Workload]:
    stems = [path.stem for path in paths]
    workloads = []
    for path in paths:
        prompts = read_prompts(path)[:limit]
        settings.check(prompts)
        name = path.stem if stems.count(path.stem) == 1 else str(path)
        # The report's heading gives the flags, which these lines do not follow.
        if own := sorted({option for prompt in prompts for option in prompt.options}):
            name += f" (own {', '.join(own)})"
        workloads.append(Workload(name, prompts, _expected_answers(path, prompts)))
    return workloads


def _expected_answers(path: Path, prompts: list[Prompt]) -> tuple[str | None, ...]:
    answers = [prompt.answer for prompt in prompts]
    scored = tuple(a if a is not None and last_number(a) is not None else None for a in answers)
    if unscored := scored.count(None) - answers.count(None):
        output.warning(f'{path}: an "answer" without a number is not scored ({unscored} of them)')
    return scored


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
def _prefix_errors(label: str) -> Iterator[None]:
    try:
        yield
    except (CommandError, TruedraftError) as error:
        raise CommandError(f"{label}: {error}") from error


@dataclass(frozen=True)
class LoadGenerator:
    """Sends requests to the endpoints, and times the answers."""

    endpoints: Mapping[str, Endpoint]
    settings: Settings
    clock: Clock = time.perf_counter
    sleep: Callable[[float], None] = time.sleep

    def warm_up(self, count: int) -> None:
        tokens = min(_WARMUP_TOKENS, self.settings.max_tokens or _WARMUP_TOKENS)
        short = replace(self, settings=replace(self.settings, max_tokens=tokens))
        for number in range(count):
            short.take_turn(number, [Request(0, WARMUP_PROMPT)], concurrency=1)

    def take_turn(self, number: int, requests: list[Request], concurrency: int | None) -> Turn:
        order = deque(self.endpoints)
        order.rotate(-number)
        turn = {}
        for name in order:
            with _prefix_errors(name):
                turn[name] = self._run(self.endpoints[name], requests, concurrency)
        return turn

    def _run(self, endpoint: Endpoint, requests: list[Request], concurrency: int | None) -> Run:
        waiting = deque((request, Future[Sample]()) for request in requests)
        futures = [future for _, future in waiting]
        before = endpoint.counters()
        started_at = self.clock()
        try:
            for _ in requests[:concurrency]:
                # A pool's threads would hold up the exit while a server is silent.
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
        with _prefix_errors(request.prompt.origin):
            settings = self.settings.of(request.prompt)
            sample = endpoint.ask(request.prompt.content, settings, lambda: self.clock() - origin)
        return replace(sample, prompt_index=request.prompt_index)


@dataclass(frozen=True)
class Benchmark:
    backends: list[Backend]
    baseline: str | None
    workloads: list[Workload]
    settings: Settings
    concurrencies: list[int | None]
    request_rate: float | None
    warmups: int
    repeats: int

    def run(self, json_path: Path | None) -> Results:
        prompts = [prompt for workload in self.workloads for prompt in workload.prompts]
        if any(isinstance(backend, Url) for backend in self.backends):
            refuse_options(prompts, "at a --url, which may pass over it", but=OPENAI_OPTIONS)
        with ExitStack() as stack:
            endpoints, configurations = {}, []
            # In reverse, so that a wrong address or variant fails before any model has loaded.
            for backend in reversed(self.backends):
                with _prefix_errors(backend.name):
                    endpoint = stack.enter_context(backend.open(self.settings))
                    described = Configuration(backend.name, backend.source, endpoint.info())
                endpoints[backend.name] = endpoint
                configurations.append(described)
            models = (
                c.info.get(key) for key in ("model", "served_model_name") for c in configurations
            )
            refuse_other_models(prompts, *models)
            results = self._begin(configurations[::-1])
            load = LoadGenerator({name: endpoints[name] for name in results.names}, self.settings)
            load.warm_up(self.warmups)
            report.print_heading(results)
            for workload in self.workloads:
                for level in self.concurrencies:
                    section = Section(workload.name, level, self.request_rate, workload.expected)
                    try:
                        self._measure(load, section, workload)
                    finally:
                        if section.turns:
                            results.sections.append(section)
                            if json_path:
                                report.save(results, json_path)
                            report.print_section(section, results.names)
                    _warn_of_cache_hits(section, results.names)
            return results

    def _begin(self, configurations: list[Configuration]) -> Results:
        machine = inspect_machine()
        results = Results(
            command=shlex.join(["truedraft", *hide_key(sys.argv[1:])]),
            version=version("truedraft"),
            started_at=datetime.now(UTC).isoformat(timespec="seconds"),
            cpu=machine.cpu_name,
            cores=len(machine.cores),
            settings=self.settings,
            configurations=configurations,
        )
        if self.baseline is not None:
            results.choose_baseline(self.baseline)
        return results

    def _measure(self, load: LoadGenerator, section: Section, workload: Workload) -> None:
        planned = plan_turns(section, workload.prompts, self.repeats, self.settings.seed)
        for number, requests in enumerate(planned):
            turn = load.take_turn(number, requests, section.concurrency)
            section.turns.append(turn)
            speeds = ", ".join(_speed(section, turn, name) for name in load.endpoints)
            output.note(f"{section.title}, turn {number + 1} of {len(planned)}: {speeds} tokens/s")
        section.complete = True


def _warn_of_cache_hits(section: Section, names: list[str]) -> None:
    for name in names:
        samples = [sample for turn in section.turns for sample in turn[name].samples]
        if cached := sum(sample.cached_tokens for sample in samples):
            output.warning(
                f"{name} took {cached} prompt tokens from its cache, which flatters it; "
                "turn that off in the server or with --url-body"
            )


def _speed(section: Section, turn: Turn, name: str) -> str:
    run = turn[name]
    speed = run.samples[0].decode_speed if section.serial else run.tokens / run.seconds
    return f"{name} {'-' if speed is None else f'{speed:.1f}'}"
