"""The report as text.

Reduces a section's runs to the figures of the report.

Explains a speed-up as tokens a round over the cost of a round.

Writes and reads the results file.
"""

import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise, zip_longest
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from truedraft_cli import output
from truedraft_cli.bench.results import FORMAT_VERSION, Results, Run, Sample, Section
from truedraft_cli.bench.workloads import last_number
from truedraft_cli.output import CommandError
from truedraft_cluster.runtime.waiting import deferred_signals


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
        rounds=describe_rounds(runs, baseline),
    )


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


TIMES = "\N{MULTIPLICATION SIGN}"
_POSITIONS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64)
_UNLIMITED_WIDTH = 1000  # A line that wraps is better than a figure that is cut short.

Row = dict[str, str | None]


def print_heading(results: Results) -> None:
    output.write(f"{results.machine}; {results.protocol}\n")
    for configuration in results.configurations:
        output.write(f"  {configuration.name}: {configuration.source}\n")


def print_section(section: Section, names: Sequence[str]) -> None:
    summaries = summarize(section, names)
    requests = sum(len(turn[names[0]].samples) for turn in section.turns)
    unfinished = "" if section.complete else " (unfinished)"
    output.write(f"\n{section.title}: {requests} requests each, against {names[0]}{unfinished}\n")
    rounds = {name: each.rounds for name, each in summaries.items() if each.rounds}
    _print_table("Speed", {name: _speed(each) for name, each in summaries.items()})
    _print_table("Latency", {name: _latency(each) for name, each in summaries.items()})
    _print_table("Rounds", {name: _round(each) for name, each in rounds.items()})
    acceptance = {}
    for name, each in rounds.items():
        if each.accepted_of_rounds or each.accepted_of_proposed:
            acceptance[f"{name}, of rounds"] = _by_position(each.accepted_of_rounds)
        if each.accepted_of_proposed:
            acceptance[f"{name}, of proposed"] = _by_position(each.accepted_of_proposed)
        if each.phases is None and section.turns[0][name].counters is not None:
            output.warning(f"{name}: no phases, as its metrics count other requests than these")
    _print_table("Accepted at position", acceptance)


def _speed(summary: Summary) -> Row:
    return {
        "Decode\ntokens/s": _median(summary.decode_speed),
        "Speed-up\n(quartiles)": _tables_ratio(summary.speedup),
        "Throughput\ntokens/s": f"{summary.throughput:.1f}",
        "Ratio\n(quartiles)": _tables_ratio(summary.throughput_ratio),
        "Equal": _tables_share(summary.equal),
        "Correct": _tables_share(summary.correct),
    }


def _latency(summary: Summary) -> Row:
    return {
        "First token\nms (p95)": _milliseconds(summary.first_token_seconds),
        "Per token\nms (p95)": _milliseconds(summary.token_seconds),
        "Chunk gap\nms (p95)": _milliseconds(summary.chunk_gap_seconds),
        "Prefill\ntokens/s": _median(summary.prefill_speed),
    }


def _round(rounds: Rounds) -> Row:
    phases = rounds.phases
    return {
        "Tokens/\nround": _figure(rounds.tokens_per_round),
        "Draft\nms": _figure(phases.draft_seconds * 1000 if phases else None),
        "Verify\nms": _figure(phases.verify_seconds * 1000 if phases else None),
        "Control\nms": _figure(phases.control_seconds * 1000 if phases else None),
        "Unexplained\nms": _figure(phases.unexplained_seconds * 1000 if phases else None),
        "Cost\nsteps": _figure(rounds.cost_steps),
        "Predicted": _figure(rounds.predicted_speedup, TIMES),
        "Measured": _figure(rounds.measured_speedup, TIMES),
    }


def _by_position(shares: Sequence[float]) -> Row:
    shares = shares or [0]
    return {str(n): f"{shares[n - 1]:.0%}" if n <= len(shares) else None for n in _POSITIONS}


def _figure(value: float | None, unit: str = "") -> str | None:
    return None if value is None else f"{value:z.2f}{unit}"


def _median(spread: Spread | None) -> str | None:
    return f"{spread.median:.1f}" if spread else None


def _milliseconds(spread: Spread | None) -> str | None:
    return f"{spread.median * 1000:.1f} ({spread.p95 * 1000:.1f})" if spread else None


def _tables_ratio(spread: Spread | None) -> str | None:
    if spread is None:
        return None
    quartiles = f" ({spread.p25:.2f}-{spread.p75:.2f})" if spread.count > 1 else ""
    return f"{spread.median:.2f}{TIMES}{quartiles}"


def _tables_share(share: Share | None) -> str | None:
    return f"{share.count}/{share.total}" if share else None


def _print_table(title: str, rows: Mapping[str, Row]) -> None:
    """Leaves out the columns that no row has a figure for."""
    if not rows:
        return
    headings = [key for key in next(iter(rows.values())) if any(row[key] for row in rows.values())]
    table = Table(title, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for heading in headings:
        table.add_column(heading, justify="right")
    for name, row in rows.items():
        table.add_row(name, *(row[heading] or "-" for heading in headings))
    output.write("\n")
    Console(width=_UNLIMITED_WIDTH, markup=False, emoji=False).print(table)


def check_writable(path: Path, inputs: list[Path]) -> None:
    """Fails before the long wait, and leaves the path as it was."""
    try:
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
    if path.resolve() in [each.resolve() for each in inputs]:
        raise CommandError(f"{path} would be overwritten: give each result a file of its own")


def save(results: Results, path: Path) -> None:
    document = {"format_version": FORMAT_VERSION, **asdict(results)}
    for record, section in zip(document["sections"], results.sections, strict=True):
        summaries = summarize(section, results.names)
        record["summary"] = {name: asdict(summary) for name, summary in summaries.items()}
    text = json.dumps(document) + "\n"
    with deferred_signals():
        path.write_text(text)


def load(path: Path) -> Results:
    from pydantic import TypeAdapter, ValidationError  # Too slow for every command to import.

    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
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
