"""Writes and reads the results file."""

import json
from dataclasses import asdict
from pathlib import Path

from truedraft_cli.bench.results import FORMAT_VERSION, Results, Section
from truedraft_cli.bench.summary import summarize
from truedraft_cli.errors import CommandError
from truedraft_cluster.runtime.signals import deferred_signals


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
