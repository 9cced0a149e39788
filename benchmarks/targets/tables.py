"""A run's results as Markdown tables. A figure is the median over rounds."""

from collections.abc import Iterable, Sequence
from statistics import median

from benchmarks.limits import Timing
from benchmarks.targets.results import OURS, Gaps, Measure, Passes, Race, Results

SECTIONS = ("prefill", "depth", "decode", "chats", "moe", "context", "formats", "stall")
ENGINE_NAMES = {OURS: OURS, "llama": "llama.cpp", "ik": "ik_llama.cpp", "openvino": "OpenVINO"}
_MEASURES: dict[Measure, tuple[str, str]] = {
    "peak": ("Of peak", "{:.1%}"),
    "best": ("÷ best peer", "{:.2f}×"),  # noqa: RUF001
    "llama": ("÷ llama.cpp", "{:.2f}×"),  # noqa: RUF001
}
_RATIO = _MEASURES["best"][1]


def render(results: Results) -> str:
    rows = sorted(results.rows, key=lambda row: SECTIONS.index(row.section))
    races = [row for row in rows if isinstance(row, Race)]
    passes = [row for row in rows if isinstance(row, Passes)]
    blocks = [
        _machine(results, races, passes),
        _races(races),
        "\n".join(
            f"- {ENGINE_NAMES[engine]} failed at {race.work}: {cause}"
            for race in races
            for engine, cause in race.failures.items()
        ),
        _passes([row for row in passes if row.section != "formats"]),
        _formats([row for row in passes if row.section == "formats"]),
        _gaps([row for row in rows if isinstance(row, Gaps)]),
    ]
    return "\n\n".join(filter(None, blocks))


def measures(race: Race) -> dict[Measure, float]:
    """Those that the engines which ran allow. Speeds are compared within each round."""
    found: dict[Measure, float] = {}
    if OURS not in race.speeds:
        return found
    if race.timings:
        found["peak"] = median(timing.share_of_peak for timing in race.timings)
    ratios = {
        engine: median(ours / its for ours, its in zip(race.speeds[OURS], speeds, strict=True))
        for engine, speeds in race.speeds.items()
        if engine != OURS
    }
    if ratios:
        found["best"] = min(ratios.values())
    if "llama" in ratios:
        found["llama"] = ratios["llama"]
    return found


def _machine(results: Results, races: list[Race], passes: list[Passes]) -> str:
    runs = "one run" if len(results.started_at) == 1 else f"{len(results.started_at)} runs"
    text = (
        f"These are from {runs} of truedraft {results.version} on {results.cores} cores of "
        f"{results.cpu}, with the `{results.kernel_set}` kernels."
    )
    groups = [race.timings for race in races] + [t for row in passes for t in row.timings.values()]
    if not (probes := [timing.speeds for timings in groups for timing in timings]):
        return text

    def spread(values: list[float], unit: str) -> str:
        low, middle, high = (each / 1e9 for each in (min(values), median(values), max(values)))
        return f"{middle:,.0f} {unit} ({low:,.0f} to {high:,.0f})"

    return (
        f"{text}\nThe probes read {spread([each.bandwidth for each in probes], 'GB/s')}, and "
        f"computed {spread([each.peak for each in probes], 'GFLOP/s')} or "
        f"{spread([each.integer_peak for each in probes], 'GOP/s')} in int8."
    )


def _races(races: list[Race]) -> str:
    lines = []
    for race in races:
        cells, found = [race.work], measures(race)
        for engine in ENGINE_NAMES:
            speeds = race.speeds.get(engine)
            cells.append(
                f"{median(speeds):.1f}" if speeds else "failed" * (engine in race.failures)
            )
        for measure, (_, form) in _MEASURES.items():
            cell = form.format(found[measure]) if measure in found else ""
            if target := race.targets.get(measure):
                met = found.get(measure, 0) >= target
                cell = f"{_marked(cell, met) if cell else 'none'} ({form.format(target)})"
            cells.append(cell)
        lines.append(cells)
    headings = [heading for heading, _ in _MEASURES.values()]
    return _table(["Tokens/s, and (target)", *ENGINE_NAMES.values(), *headings], lines)


def _passes(rows: list[Passes]) -> str:
    lines = []
    for row in rows:
        for count, timings in row.timings.items():
            limit = median(each.work.least_seconds(each.speeds) for each in timings)
            times = [f"{1e3 * each:.1f}" for each in (median(t.seconds for t in timings), limit)]
            ratio, share = (
                _over_limit(row, count, timings),
                median(each.share_of_bandwidth for each in timings),
            )
            bandwidth = f"{share:.1%}"
            if count > 1:
                ratio += f" ({_RATIO.format(row.most_over_limit)})"
            elif least := row.least_bandwidth:
                bandwidth = f"{_marked(bandwidth, share >= least)} ({least:.1%})"
            lines.append([row.work, str(count), *times, ratio, bandwidth])
    return _table(
        ["Pass, and (target)", "Rows", "ms", "Limit, ms", "÷ limit", "Of bandwidth"], lines
    )


def _formats(rows: list[Passes]) -> str:
    if not rows:
        return ""
    counts = list(rows[0].timings)
    target = _RATIO.format(rows[0].most_over_limit)
    headings = [f"{count} rows ({target})" if count > 1 else "1 row" for count in counts]
    lines = [[row.work, *(_over_limit(row, n, row.timings[n]) for n in counts)] for row in rows]
    return _table(["Time ÷ limit, and (target)", *headings], lines)


def _over_limit(row: Passes, count: int, timings: list[Timing]) -> str:
    ratio = median(each.over_limit for each in timings)
    return _marked(_RATIO.format(ratio), count == 1 or ratio <= row.most_over_limit)


def _gaps(rows: list[Gaps]) -> str:
    lines = []
    for row in rows:
        longest = _marked(f"{max(row.gaps):.2f}", max(row.gaps) <= row.longest_allowed)
        figures = f"{longest} ({row.longest_allowed:g})", f"{median(row.gaps):.2f}"
        lines.append([row.work, *figures, f"{row.prefill_speed:.1f}"])
    return _table(["Work", "Longest gap, s (target)", "Median gap, s", "Prefill, tokens/s"], lines)


def _marked(figure: str, met: bool) -> str:
    return figure if met else f"{figure}, missed"


def _table(headings: Sequence[str], lines: Sequence[Iterable[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    rule = "|---" * len(headings) + "|"
    return "\n".join([line(headings), rule, *map(line, lines)]) if lines else ""
