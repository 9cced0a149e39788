"""Explains a speed-up as tokens a round over the cost of a round."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from truedraft_cli.bench.results import Run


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


def describe_rounds(runs: Sequence[Run], baseline: Sequence[Run]) -> Rounds | None:
    samples = [sample for run in runs for sample in run.samples]
    histogram = _add(sample.accepted_histogram or () for sample in samples)
    count = sum(histogram)
    if not count:
        return None
    tokens_per_round = sum(sample.decode_tokens for sample in samples) / count
    accepted = [sum(histogram[position:]) for position in range(1, len(histogram))]

    counters = [run.counters for run in runs if run.counters]
    phases = accepted_of_proposed = None
    # A different count means no metrics, or metrics that other clients have added to.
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
