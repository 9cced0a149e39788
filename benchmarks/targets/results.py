"""What a run records. These classes are also the format of its file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from benchmarks.limits import Timing
from truedraft_workers.utils.startup import SetupError

FORMAT_VERSION = 1
OURS = "truedraft"

Measure = Literal["peak", "best", "llama"]
"""Our share of the arithmetic peak, or our speed over the best peer's or llama.cpp's."""


@dataclass
class Race:
    """Engines that took turns at the same work."""

    section: str
    work: str
    targets: dict[Measure, float]
    speeds: dict[str, list[float]] = field(default_factory=dict)
    """Each engine's tokens a second, in each round."""
    failures: dict[str, str] = field(default_factory=dict)
    timings: list[Timing] = field(default_factory=list)
    """Our turns, if they are prefills."""
    kind: Literal["race"] = "race"


@dataclass
class Passes:
    section: str
    work: str
    timings: dict[int, list[Timing]]
    """By the rows in a pass."""
    most_over_limit: float
    """The target for more than one row."""
    least_bandwidth: float | None = None
    """The target for one row, as a share."""
    kind: Literal["passes"] = "passes"


@dataclass
class Gaps:
    """The seconds between a stream's chunks while another request was prefilled."""

    section: str
    work: str
    gaps: list[float]
    prefill_speed: float
    longest_allowed: float
    kind: Literal["gaps"] = "gaps"


Row = Annotated[Race | Passes | Gaps, Field(discriminator="kind")]


@dataclass
class Results:
    cpu: str
    cores: int
    kernel_set: str
    version: str
    command: str
    started_at: list[str]
    """One time for each run that the rows come from."""
    rows: list[Row] = field(default_factory=list)
    format_version: int = FORMAT_VERSION


_FORMAT = TypeAdapter(Results)


def save(results: Results, path: Path) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(_FORMAT.dump_json(results))
    partial.replace(path)


def load(paths: Sequence[Path]) -> Results:
    """Joins runs on one machine. A later file's row replaces that for the same work."""
    runs = [_read(path) for path in paths]
    if len(machines := {f"{run.cores} cores of {run.cpu}" for run in runs}) > 1:
        raise SetupError(f"the runs are from different machines: {'; '.join(sorted(machines))}")
    rows = {(row.section, row.work): row for run in runs for row in run.rows}
    started_at = [time for run in runs for time in run.started_at]
    return replace(runs[-1], started_at=started_at, rows=list(rows.values()))


def _read(path: Path) -> Results:
    try:
        saved = json.loads(path.read_bytes())
        if (version := saved["format_version"]) != FORMAT_VERSION:
            raise SetupError(f"{path} is in format {version}, and only {FORMAT_VERSION} is known")
        return _FORMAT.validate_python(saved)
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{path} holds no results of benchmarks.targets") from error
