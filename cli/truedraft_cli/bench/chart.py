"""The report as a bar chart, with a panel for each section."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from truedraft_cli.bench.report import TIMES, summarize
from truedraft_cli.bench.results import Results, Section
from truedraft_cli.output import CommandError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BASELINE_COLOR, _OURS_COLOR, _PEER_COLOR = "#8c959f", "#0969da", "#d4a72c"
_TEXT_COLOR, _FAINT_COLOR = "#1f2328", "#59636e"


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
        label = f"{speed:.1f}  ({ratio.median:.2f}{TIMES})" if ratio else f"{speed:.1f}"
        color = _OURS_COLOR if "system_fingerprint" in configuration.info else _PEER_COLOR
        bars.append(Bar(configuration.name, speed, label, color if bars else _BASELINE_COLOR))
    title = section.workload if section.serial else section.title
    unit = "decode tokens/s, median" if decode else "output tokens/s, all requests"
    return Panel("\n".join([title + " (unfinished)" * (not section.complete), *notes]), unit, bars)


def draw_chart(reports: Sequence[Results], path: Path) -> None:
    import matplotlib  # Too slow for every command to import.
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
