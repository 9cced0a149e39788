"""A whole benchmark: starts the servers, measures each section, and reports as it goes."""

import shlex
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from truedraft_cli import output
from truedraft_cli.access_flags import hide_key
from truedraft_cli.bench import storage, tables
from truedraft_cli.bench.contenders import Contender, Url
from truedraft_cli.bench.dialects import OPENAI_OPTIONS
from truedraft_cli.bench.results import Configuration, Results, Section, Turn
from truedraft_cli.bench.turns import Referee, blamed_on, plan_turns
from truedraft_cli.bench.workloads import Workload
from truedraft_cli.prompts import refuse_options, refuse_other_models
from truedraft_cli.settings import Settings
from truedraft_cluster.placement.machine import inspect_machine


@dataclass(frozen=True)
class Benchmark:
    contenders: list[Contender]
    baseline: str | None
    workloads: list[Workload]
    settings: Settings
    concurrencies: list[int | None]
    request_rate: float | None
    warmups: int
    repeats: int

    def run(self, json_path: Path | None) -> Results:
        prompts = [prompt for workload in self.workloads for prompt in workload.prompts]
        if any(isinstance(contender, Url) for contender in self.contenders):
            refuse_options(prompts, "at a --url, which may pass over it", but=OPENAI_OPTIONS)
        with ExitStack() as stack:
            endpoints, configurations = {}, []
            # Backwards, so that an address or a variant that is wrong fails before the long wait.
            for contender in reversed(self.contenders):
                with blamed_on(contender.name):
                    endpoint = stack.enter_context(contender.open(self.settings))
                    described = Configuration(contender.name, contender.source, endpoint.info())
                endpoints[contender.name] = endpoint
                configurations.append(described)
            models = (
                c.info.get(key) for key in ("model", "served_model_name") for c in configurations
            )
            refuse_other_models(prompts, *models)
            results = self._begin(configurations[::-1])
            referee = Referee({name: endpoints[name] for name in results.names}, self.settings)
            referee.warm_up(self.warmups)
            tables.print_heading(results)
            for workload in self.workloads:
                for level in self.concurrencies:
                    section = Section(workload.name, level, self.request_rate, workload.expected)
                    try:
                        self._measure(referee, section, workload)
                    finally:
                        if section.turns:
                            results.sections.append(section)
                            if json_path:
                                storage.save(results, json_path)
                            tables.print_section(section, results.names)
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

    def _measure(self, referee: Referee, section: Section, workload: Workload) -> None:
        planned = plan_turns(section, workload.prompts, self.repeats, self.settings.seed)
        for number, requests in enumerate(planned):
            turn = referee.take_turn(number, requests, section.concurrency)
            section.turns.append(turn)
            speeds = ", ".join(_speed(section, turn, name) for name in referee.endpoints)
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
