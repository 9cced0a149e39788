"""Kills and freezes a server's own processes under load: `python -m benchmarks.chaos -h`.

Other options go to `truedraft serve`. Every stream must end equal to its undisturbed run, in ids,
text, logprobs and logits digest. It prints the time from each fault to the next token.
"""

import argparse
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

import truedraft
from benchmarks.local import read_metric
from truedraft_cli.bench.servers import Child, child_server

KILL_RANK, FREEZE_RANK, KILL_COORDINATOR = FAULTS = (
    "kill a rank",
    "freeze a rank",
    "kill a coordinator",
)
_PROMPTS = ("Once upon a time", "def fibonacci(n):", "The three longest rivers", "Dear Sir,")
_OPTIONS: tuple[dict[str, Any], ...] = (
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 0.9, "ignore_eos": True, "logprobs": 2},
    {"temperature": 0, "ignore_eos": True, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
    {"temperature": 0.7, "top_p": 0.9, "regex": "([a-z]{2,9} ){200}"},
)
_RECOVERY_TIMEOUT_SECONDS = 600


@dataclass
class Report:
    recoveries: dict[str, list[float]] = field(default_factory=dict)
    """For each kind of fault, the seconds until the replica was back and a token had come."""
    streams: int = 0
    unequal: int = 0
    resumed: int = 0
    start_seconds: float = 0.0


class _Load:
    """Clients that repeat their requests for as long as faults come."""

    def __init__(self, client: truedraft.Client, streams: int, tokens: int) -> None:
        self._client = client
        self._requests: list[dict[str, Any]] = [
            {"prompt": _PROMPTS[(index + index // 4) % 4], "seed": index, "max_tokens": tokens}
            | _OPTIONS[index % len(_OPTIONS)]
            for index in range(streams)
        ]
        self.chunks = [0] * streams
        self.stopping = threading.Event()
        self._undisturbed = [self._answer(index) for index in range(streams)]

    def repeat(self, index: int) -> list[bool]:
        equal = []
        try:
            while not self.stopping.is_set():
                equal.append(self._answer(index) == self._undisturbed[index])
        finally:
            self.stopping.set()
        return equal

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _RECOVERY_TIMEOUT_SECONDS
        while not (condition() or self.stopping.wait(0.02)):
            if time.monotonic() > deadline:
                raise TimeoutError("the server did not recover")

    def wait_for_chunks(self, count: int, of: Callable[[Iterator[bool]], bool]) -> None:
        goals = [chunks + count for chunks in self.chunks]
        self.wait_for(lambda: of(n >= goal for n, goal in zip(self.chunks, goals, strict=True)))

    def _answer(self, index: int) -> object:
        for chunk in self._client.stream(**self._requests[index], trace=True):
            self.chunks[index] += 1
            done = chunk.completion
        assert done
        return done.token_ids, done.text, done.logprobs, done.finish_reason, done.logits_digest


def run_chaos(flags: list[str], faults: int, streams: int, tokens: int, seed: int = 0) -> Report:
    rng, report, started = random.Random(seed), Report(), time.monotonic()
    earlier = psutil.Process().children(recursive=True)
    with (
        child_server("server", flags) as server,
        # The server alone must keep the streams alive.
        server.client(max_retries=0, resume_timeout=0) as client,
        ThreadPoolExecutor(streams) as pool,
    ):
        report.start_seconds = time.monotonic() - started
        load = _Load(client, streams, tokens)
        clients = [pool.submit(load.repeat, index) for index in range(streams)]
        try:
            for count in range(1, faults + 1):
                load.wait_for_chunks(rng.randint(1, 30), all)
                if load.stopping.is_set():
                    break
                fault, injected_at = FAULTS[count % len(FAULTS)], time.monotonic()
                title = "ray::CoordinatorActor" if fault == KILL_COORDINATOR else "ray::RankActor"
                victim = rng.choice([each for each in _processes(title) if each not in earlier])
                (victim.suspend if fault == FREEZE_RANK else victim.kill)()
                load.wait_for(lambda n=count: _metric(server, "recovery_seconds_count") >= n)  # type: ignore[misc]
                load.wait_for_chunks(1, any)
                report.recoveries.setdefault(fault, []).append(time.monotonic() - injected_at)
        finally:
            load.stopping.set()
        outcomes = [equal for each in clients for equal in each.result()]
        report.streams, report.unequal = len(outcomes), outcomes.count(False)
        report.resumed = int(_metric(server, "resumed_requests_total"))
    return report


def _processes(title: str) -> Iterator[psutil.Process]:
    """Only descendants, so that no other server is ever hit."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if " ".join(process.cmdline()).startswith(title):
                yield process


def _metric(server: Child, name: str) -> float:
    time.sleep(0.1)  # Scraping without a pause would slow the recovery that it watches.
    return read_metric(server, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=160, help="in each answer")
    parser.add_argument("--seed", type=int, default=0)
    options, flags = parser.parse_known_args()
    report = run_chaos(flags, options.faults, options.streams, options.tokens, options.seed)
    print(f"the server started in {report.start_seconds:.1f} s")
    for fault, seconds in report.recoveries.items():
        print(
            f"{fault}: {len(seconds)} times, median {statistics.median(seconds):.1f} s, "
            f"longest {max(seconds):.1f} s"
        )
    print(f"{report.streams} streams, resumed {report.resumed} times: {report.unequal} differ")
    raise SystemExit(1 if report.unequal else 0)


if __name__ == "__main__":
    main()
