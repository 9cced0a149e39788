"""Reports a benchmark: as tables, as a bar chart, and as the JSON file that --from reads."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from truedraft_cli import output
from truedraft_cli.bench.results import FORMAT_VERSION, Results, Section
from truedraft_cli.bench.summary import Rounds, Share, Spread, Summary, summarize
from truedraft_cli.output import CommandError
from truedraft_cluster.runtime.waiting import deferred_signals

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TIMES = "\N{MULTIPLICATION SIGN}"
_POSITIONS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64)
_UNLIMITED_WIDTH = 1000  # A line that wraps is better than a figure that is cut short.
_BASELINE_COLOR, _OURS_COLOR, _PEER_COLOR = "#8c959f", "#0969da", "#d4a72c"
_TEXT_COLOR, _FAINT_COLOR = "#1f2328", "#59636e"

_Row = dict[str, str | None]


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


def _speed(summary: Summary) -> _Row:
    return {
        "Decode\ntokens/s": _median(summary.decode_speed),
        "Speed-up\n(quartiles)": _ratio(summary.speedup),
        "Throughput\ntokens/s": f"{summary.throughput:.1f}",
        "Ratio\n(quartiles)": _ratio(summary.throughput_ratio),
        "Equal": _share(summary.equal),
        "Correct": _share(summary.correct),
    }


def _latency(summary: Summary) -> _Row:
    return {
        "First token\nms (p95)": _milliseconds(summary.first_token_seconds),
        "Per token\nms (p95)": _milliseconds(summary.token_seconds),
        "Chunk gap\nms (p95)": _milliseconds(summary.chunk_gap_seconds),
        "Prefill\ntokens/s": _median(summary.prefill_speed),
    }


def _round(rounds: Rounds) -> _Row:
    phases = rounds.phases
    return {
        "Tokens/\nround": _figure(rounds.tokens_per_round),
        "Draft\nms": _figure(phases.draft_seconds * 1000 if phases else None),
        "Verify\nms": _figure(phases.verify_seconds * 1000 if phases else None),
        "Control\nms": _figure(phases.control_seconds * 1000 if phases else None),
        "Unexplained\nms": _figure(phases.unexplained_seconds * 1000 if phases else None),
        "Cost\nsteps": _figure(rounds.cost_steps),
        "Predicted": _figure(rounds.predicted_speedup, _TIMES),
        "Measured": _figure(rounds.measured_speedup, _TIMES),
    }


def _by_position(shares: Sequence[float]) -> _Row:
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
    return f"{spread.median:.2f}{_TIMES}{quartiles}"


def _share(share: Share | None) -> str | None:
    return f"{share.count}/{share.total}" if share else None


def _print_table(title: str, rows: Mapping[str, _Row]) -> None:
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


@dataclass(frozen=True)
class Bar:
    name: str
    speed: float
    label: str
    color: str


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    bars: list[Bar]


def check_chart_path(path: Path) -> None:
    if path.suffix.lower() not in (".svg", ".png"):
        raise CommandError(f"--chart must end in .svg or .png, not {path}")


def lay_out(reports: Sequence[Results]) -> tuple[list[Panel], str]:
    """The panels and the caption. What the reports do not share goes into the titles."""
    facts = [(results.machine, results.protocol) for results in reports]
    shared = [fact for fact in facts[0] if all(fact in others for others in facts)]
    panels = [
        _panel(results, section, [fact for fact in own if fact not in shared])
        for results, own in zip(reports, facts, strict=True)
        for section in results.sections
    ]
    return panels, "; ".join(shared)


def _panel(results: Results, section: Section, notes: list[str]) -> Panel:
    summaries = summarize(section, results.names)
    decode = section.serial and all(summary.decode_speed for summary in summaries.values())
    bars: list[Bar] = []
    for configuration in results.configurations:
        summary = summaries[configuration.name]
        speed, ratio = summary.throughput, summary.throughput_ratio
        if decode and summary.decode_speed:
            speed, ratio = summary.decode_speed.median, summary.speedup
        label = f"{speed:.1f}  ({ratio.median:.2f}{_TIMES})" if ratio else f"{speed:.1f}"
        color = _OURS_COLOR if "system_fingerprint" in configuration.info else _PEER_COLOR
        bars.append(Bar(configuration.name, speed, label, color if bars else _BASELINE_COLOR))
    title = section.workload if section.serial else section.title
    unit = "decode tokens/s, median" if decode else "output tokens/s, all requests"
    return Panel("\n".join([title + " (unfinished)" * (not section.complete), *notes]), unit, bars)


def draw_chart(reports: Sequence[Results], path: Path) -> None:
    import matplotlib  # It is too slow for every command to import.
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    panels, caption = lay_out(reports)
    columns = 2 if len(panels) == 4 else min(3, len(panels))
    rows = -(-len(panels) // columns)
    names = [[bar.name for bar in panel.bars] for panel in panels]
    same_names = all(each == names[0] for each in names)
    name_inches = 0.08 * max(len(name) for each in names for name in each)
    width = max(7.0, 3.2 * columns + name_inches * (1 if same_names else columns))
    height = rows * (0.9 + 0.34 * max(map(len, names))) + 0.5
    with matplotlib.rc_context({"svg.hashsalt": "truedraft", "text.parse_math": False}):
        figure = Figure(
            (width, height), dpi=160, layout=ConstrainedLayoutEngine(h_pad=0.1, w_pad=0.1)
        )
        for index, panel in enumerate(panels):
            axes = figure.add_subplot(rows, columns, index + 1)
            peak = max(bar.speed for p in panels if p.unit == panel.unit for bar in p.bars)
            _draw_panel(axes, panel, peak, named=not same_names or index % columns == 0)
        figure.supxlabel(caption, fontsize=9, color=_FAINT_COLOR)
        figure.savefig(path, metadata={"Date": None})  # The same results give the same file.


def _draw_panel(axes: "Axes", panel: Panel, peak: float, named: bool) -> None:
    places = range(len(panel.bars))
    speeds, colors = [bar.speed for bar in panel.bars], [bar.color for bar in panel.bars]
    drawn = axes.barh(places, speeds, height=0.68, color=colors)
    axes.bar_label(drawn, [b.label for b in panel.bars], padding=4, fontsize=9, color=_TEXT_COLOR)
    axes.set_yticks(places, [bar.name if named else "" for bar in panel.bars], color=_TEXT_COLOR)
    axes.invert_yaxis()
    axes.set_xlim(0, 1.6 * peak or 1)  # Room for the labels.
    axes.set_xticks([])
    axes.tick_params(length=0, pad=6)
    axes.set_title(panel.title, loc="left", fontsize=10, fontweight="bold", color=_TEXT_COLOR)
    axes.set_xlabel(panel.unit, loc="left", fontsize=9, color=_FAINT_COLOR)
    for side, spine in axes.spines.items():
        spine.set(visible=side == "left", color=_FAINT_COLOR)


def check_writable(path: Path, inputs: list[Path]) -> None:
    """Fails before the benchmark runs, and leaves the path as it was."""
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
