"""Measures every target of speed in one interleaved run, and prints the tables as Markdown."""

import argparse
import shlex
import sys
import time
from contextlib import closing
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from benchmarks.local import MODEL, read_texts
from benchmarks.peers import common
from benchmarks.targets import results, tables
from benchmarks.targets.engines import FAILURES
from benchmarks.targets.results import OURS, Race, Results
from benchmarks.targets.sections import PEERS, Run, Sizes
from benchmarks.targets.tables import SECTIONS
from truedraft_cli.output import CommandError
from truedraft_cluster.placement.machine import inspect_machine
from truedraft_workers.ops import kernel_sets
from truedraft_workers.utils.startup import SetupError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.targets", description=__doc__)
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("folder", nargs="?", type=common.folder_named, help="where the peers live")
    source.add_argument("--from", dest="saved", nargs="+", type=Path, help="prints saved results")
    add("--prompts", nargs="+", action="extend", type=Path, help="files of real text")
    add("--json", type=Path, help="a new file, saved after every row")
    add("--sections", nargs="+", choices=SECTIONS, default=SECTIONS, help="default: all")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    add("--flags", action="append", type=_peer_flags, default=[], metavar="'PEER=FLAGS'")
    add("--rounds", type=_positive, default=3, help="turns at decoding and short prefills")
    add("--shrink", type=_positive, default=1, help="divides the sizes, for a trial")
    for flag, default in (
        ("--model", MODEL),
        ("--long-model", "HuggingFaceTB/SmolLM3-3B"),
        ("--moe-model", "ibm-granite/granite-3.1-1b-a400m-instruct"),
    ):
        add(flag, default=default, help=f"default: {default}")
    return parser


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _peer_flags(text: str) -> tuple[str, str]:
    name, _, flags = text.partition("=")
    if name not in PEERS:
        raise argparse.ArgumentTypeError(f"must be like 'llama=--flash-attn off', not {text!r}")
    return name, flags


def _measure(run: Run, sections: list[str], path: Path | None) -> int:
    machine, started = inspect_machine(), time.monotonic()
    found = Results(
        machine.cpu_name,
        len(machine.physical_cores),
        kernel_sets.choose(None),
        version("truedraft"),
        shlex.join(["python", "-m", "benchmarks.targets", *sys.argv[1:]]),
        [datetime.now(UTC).isoformat(timespec="seconds")],
    )
    jobs, status = [job for job in run.jobs() if job.section in sections], 0
    for job in jobs:
        run.convert(job)
    if path:
        results.save(found, path)
    with closing(run.pool):
        for number, job in enumerate(jobs, 1):
            try:
                found.rows.append(row := job.measure(job.weights))
            except FAILURES as error:
                common.note(f"error: a row of {job.section} for {job.weights} failed: {error}")
                status = 1
                continue
            status |= isinstance(row, Race) and OURS in row.failures
            common.note(
                f"{number} of {len(jobs)} at {time.monotonic() - started:.0f} s: {row.work}"
            )
            if path:
                results.save(found, path)
    print(tables.render(found))
    return status


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.saved:
        print(tables.render(results.load(options.saved)))
        return 0
    if not options.prompts:
        parser.error("give --prompts")
    if options.json and options.json.exists():
        parser.error(f"{options.json} exists; name a new file, and join the two with --from")
    try:
        prompts = [text for path in options.prompts for text in read_texts(path)]
    except CommandError as error:
        raise SetupError(str(error)) from error
    models = options.model, options.long_model, options.moe_model
    sizes, flags = Sizes().shrunk(options.shrink), dict(options.flags)
    run = Run(options.folder, *models, prompts, sizes, options.rounds, options.peers, flags)
    return _measure(run, options.sections, options.json)


if __name__ == "__main__":
    common.exit_with(main)
