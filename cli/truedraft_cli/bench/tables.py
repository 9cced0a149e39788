"""The report as text."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from truedraft_cli import output
from truedraft_cli.bench.results import Results, Section
from truedraft_cli.bench.rounds import Rounds
from truedraft_cli.bench.summary import Share, Spread, Summary, summarize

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
        "Speed-up\n(quartiles)": _ratio(summary.speedup),
        "Throughput\ntokens/s": f"{summary.throughput:.1f}",
        "Ratio\n(quartiles)": _ratio(summary.throughput_ratio),
        "Equal": _share(summary.equal),
        "Correct": _share(summary.correct),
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


def _ratio(spread: Spread | None) -> str | None:
    if spread is None:
        return None
    quartiles = f" ({spread.p25:.2f}-{spread.p75:.2f})" if spread.count > 1 else ""
    return f"{spread.median:.2f}{TIMES}{quartiles}"


def _share(share: Share | None) -> str | None:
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
