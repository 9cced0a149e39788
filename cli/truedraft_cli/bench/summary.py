"""Reduces the runs of a benchmark to its figures: speeds, latencies, scores and rounds."""

import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise, zip_longest

from truedraft_cli.bench.results import Run, Sample, Section

# A hyphen after a word or a bracket, as in "16-3", is not a sign.
_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)


@dataclass(frozen=True)
class Phases:
    """The mean round by the server's clock, and what the client saw beyond it."""

    draft_seconds: float
    verify_seconds: float
    control_seconds: float
    unexplained_seconds: float

    @property
    def explained_seconds(self) -> float:
        return self.draft_seconds + self.verify_seconds + self.control_seconds


@dataclass(frozen=True)
class Rounds:
    count: int
    tokens_per_round: float
    accepted_of_rounds: tuple[float, ...]
    """By position: the share of all rounds that accepted it."""
    accepted_of_proposed: tuple[float, ...] | None
    phases: Phases | None
    cost_steps: float | None
    predicted_speedup: float | None
    measured_speedup: float | None


@dataclass(frozen=True)
class Spread:
    count: int
    p25: float
    median: float
    p75: float
    p95: float


@dataclass(frozen=True)
class Share:
    count: int
    total: int


@dataclass(frozen=True)
class Summary:
    """Speeds are in tokens a second. Comparisons are None for the baseline itself."""

    decode_speed: Spread | None
    speedup: Spread | None
    throughput: float
    throughput_ratio: Spread | None
    equal: Share | None
    correct: Share | None
    first_token_seconds: Spread | None
    prefill_speed: Spread | None
    token_seconds: Spread | None
    chunk_gap_seconds: Spread | None
    rounds: Rounds | None


def summarize(section: Section, names: Sequence[str]) -> dict[str, Summary]:
    """The first name is the baseline's."""
    runs = {name: [turn[name] for turn in section.turns] for name in names}
    return {name: _summarize(runs[name], runs[names[0]], section.expected) for name in names}


def _summarize(runs: list[Run], baseline: list[Run], expected: Sequence[str | None]) -> Summary:
    samples = [sample for run in runs for sample in run.samples]
    run_pairs = [] if runs is baseline else list(zip(runs, baseline, strict=True))
    pairs = [p for run, base in run_pairs for p in zip(run.samples, base.samples, strict=True)]
    return Summary(
        decode_speed=_spread(sample.decode_speed for sample in samples),
        speedup=_spread(_ratio(ours.decode_speed, base.decode_speed) for ours, base in pairs),
        throughput=sum(run.tokens for run in runs) / sum(run.seconds for run in runs),
        throughput_ratio=_spread(
            _ratio(run.tokens / run.seconds, base.tokens / base.seconds) for run, base in run_pairs
        ),
        equal=_share([_same_answer(ours, base) for ours, base in pairs]),
        correct=_share(
            [
                last_number(sample.text) == last_number(answer)
                for sample in samples
                if (answer := expected[sample.prompt_index]) is not None
            ]
        ),
        first_token_seconds=_spread(sample.chunk_seconds[0] for sample in samples),
        prefill_speed=_spread(
            _ratio(sample.prompt_tokens - sample.cached_tokens, sample.chunk_seconds[0])
            for sample in samples
        ),
        token_seconds=_spread(_ratio(1, sample.decode_speed) for sample in samples),
        chunk_gap_seconds=_spread(
            later - earlier
            for sample in samples
            for earlier, later in pairwise(sample.chunk_seconds)
        ),
        rounds=_describe_rounds(runs, baseline),
    )


def last_number(text: str) -> Decimal | None:
    """An answer is scored by the last number in it."""
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal(re.sub("[,$]", "", numbers[-1])) if numbers else None


def _same_answer(left: Sample, right: Sample) -> bool:
    if left.token_ids is None or right.token_ids is None:
        return left.text == right.text or left.text == right.content or left.content == right.text
    return left.token_ids == right.token_ids


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def _share(outcomes: list[bool]) -> Share | None:
    return Share(sum(outcomes), len(outcomes)) if outcomes else None


def _spread(values: Iterable[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    cuts = statistics.quantiles(known, n=20, method="inclusive") if known[1:] else known * 19
    return Spread(len(known), p25=cuts[4], median=cuts[9], p75=cuts[14], p95=cuts[18])


def _describe_rounds(runs: Sequence[Run], baseline: Sequence[Run]) -> Rounds | None:
    """Explains a speed-up as the tokens of a round over the cost of a round."""
    samples = [sample for run in runs for sample in run.samples]
    histogram = _add(sample.accepted_histogram or () for sample in samples)
    count = sum(histogram)
    if not count:
        return None
    tokens_per_round = sum(sample.decode_tokens for sample in samples) / count
    accepted = [sum(histogram[position:]) for position in range(1, len(histogram))]

    counters = [run.counters for run in runs if run.counters]
    phases = accepted_of_proposed = None
    # The counts differ if the server has no metrics, or if other clients have added to them.
    if sum(each.rounds for each in counters) == count:
        draft = sum(each.draft_seconds for each in counters) / count
        verify = sum(each.verify_seconds for each in counters) / count
        whole = sum(each.round_seconds for each in counters) / count
        seen = sum(sample.decode_seconds for sample in samples) / count
        phases = Phases(draft, verify, whole - draft - verify, seen - whole)
        proposed = _add(each.proposed_by_position for each in counters)
        pairs = zip_longest(accepted, proposed, fillvalue=0)
        accepted_of_proposed = tuple(kept / tried for kept, tried in pairs if tried)

    step, own_step = _seconds_per_token(baseline), _seconds_per_token(runs)
    cost = phases.explained_seconds / step if phases and step else None
    return Rounds(
        count=count,
        tokens_per_round=tokens_per_round,
        accepted_of_rounds=tuple(kept / count for kept in accepted if kept),
        accepted_of_proposed=accepted_of_proposed,
        phases=phases,
        cost_steps=cost,
        predicted_speedup=tokens_per_round / cost if cost else None,
        measured_speedup=step / own_step if step and own_step else None,
    )


def _seconds_per_token(runs: Sequence[Run]) -> float | None:
    timed = [sample for run in runs for sample in run.samples if sample.decode_speed]
    tokens = sum(sample.decode_tokens for sample in timed)
    return sum(sample.decode_seconds for sample in timed) / tokens if tokens else None


def _add(rows: Iterable[Sequence[int]]) -> list[int]:
    return [sum(column) for column in zip_longest(*rows, fillvalue=0)]
