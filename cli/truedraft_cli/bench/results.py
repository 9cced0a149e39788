"""What a benchmark records. These classes are also the format of the results file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truedraft_cli.flags.sampling import Settings
from truedraft_cli.output import CommandError
from truedraft_cli.prompts import read_bytes

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Sample:
    """One answer, as the client saw it."""

    chunk_seconds: tuple[float, ...]
    """When each chunk arrived, from the start of the request. Never empty."""
    tokens: int
    first_chunk_tokens: int
    prompt_tokens: int
    cached_tokens: int
    text: str
    finish_reason: str
    token_ids: tuple[int, ...] | None = None
    accepted_histogram: tuple[int, ...] | None = None
    """Entry k counts the rounds after prefill that accepted exactly k drafts."""
    prompt_index: int = 0
    content: str | None = None
    """`text` without its reasoning, if it has any. A URL's `text` comes that way."""

    def __post_init__(self) -> None:
        if not self.chunk_seconds:
            raise ValueError("an answer has at least one chunk")

    @property
    def decode_tokens(self) -> int:
        return self.tokens - self.first_chunk_tokens

    @property
    def decode_seconds(self) -> float:
        return self.chunk_seconds[-1] - self.chunk_seconds[0]

    @property
    def decode_speed(self) -> float | None:
        timed = self.decode_tokens > 0 and self.decode_seconds > 0
        return self.decode_tokens / self.decode_seconds if timed else None


@dataclass(frozen=True)
class Counters:
    """A truedraft server's totals over the rounds after prefill."""

    rounds: int
    draft_seconds: float
    verify_seconds: float
    round_seconds: float
    proposed_by_position: tuple[int, ...]


@dataclass(frozen=True)
class Run:
    """One configuration's share of a turn."""

    seconds: float
    samples: tuple[Sample, ...]
    counters: Counters | None = None

    @property
    def tokens(self) -> int:
        return sum(sample.tokens for sample in self.samples)


Turn = dict[str, Run]
"""Every configuration's run of the same requests, by name, in the order in which they ran."""


@dataclass
class Section:
    """A workload under one load."""

    workload: str
    concurrency: int | None
    """None for no limit, which needs a rate."""
    request_rate: float | None
    expected: tuple[str | None, ...]
    """The right answer to each prompt, where there is one."""
    turns: list[Turn] = field(default_factory=list)
    complete: bool = False

    @property
    def serial(self) -> bool:
        return self.concurrency == 1 and self.request_rate is None

    @property
    def title(self) -> str:
        parts = [self.workload]
        if self.concurrency is not None:
            parts.append(f"concurrency {self.concurrency}")
        if self.request_rate is not None:
            parts.append(f"{self.request_rate:g} requests/s")
        return ", ".join(parts)


@dataclass(frozen=True)
class Configuration:
    name: str
    source: str
    info: dict[str, Any]


@dataclass
class Results:
    command: str
    version: str
    started_at: str
    cpu: str
    cores: int
    settings: Settings
    configurations: list[Configuration]
    """The baseline comes first."""
    sections: list[Section] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [configuration.name for configuration in self.configurations]

    def choose_baseline(self, name: str) -> None:
        self.configurations.sort(key=lambda configuration: configuration.name != name)

    @property
    def machine(self) -> str:
        return f"{self.cpu}, {self.cores} {'core' if self.cores == 1 else 'cores'}"

    @property
    def protocol(self) -> str:
        settings = self.settings
        parts = [
            f"temperature {settings.temperature:g}" if settings.temperature else "greedy",
            "raw" if settings.raw else "chat template",
            f"{'' if settings.ignore_eos else 'up to '}{settings.max_tokens} tokens",
        ]
        return ", ".join(parts + ["EOS ignored"] * settings.ignore_eos)


def load(path: Path) -> Results:
    from pydantic import TypeAdapter, ValidationError  # It is slow to import.

    try:
        document = json.loads(read_bytes(path))
    except ValueError:
        document = None
    if not isinstance(document, dict) or "format_version" not in document:
        raise CommandError(f"{path} is not a file that bench --json wrote")
    if (found := document["format_version"]) != FORMAT_VERSION:
        raise CommandError(f"{path} has format {found}, and this version reads {FORMAT_VERSION}")
    try:
        results = TypeAdapter(Results).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise CommandError(f"{path} is damaged at {place}: {first['msg']}") from error
    if not results.sections or not all(_paired(each, results.names) for each in results.sections):
        raise CommandError(f"{path} is damaged: its configurations do not all have the same runs")
    return results


def _paired(section: Section, names: list[str]) -> bool:
    """Whether in every turn all configurations answered the same prompts."""
    for turn in section.turns:
        asked = {tuple(sample.prompt_index for sample in run.samples) for run in turn.values()}
        if turn.keys() != set(names) or len(asked) != 1:
            return False
        (indices,) = asked
        if not indices or not set(indices) <= set(range(len(section.expected))):
            return False
        if any(run.seconds <= 0 for run in turn.values()):
            return False
    return bool(section.turns)
