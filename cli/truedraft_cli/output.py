"""All that a command prints: results, log lines, errors and progress.

Results go to stdout untouched. Everything else goes to stderr, a line at a time.
"""

import io
import json
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Literal

from rich import filesize
from rich import progress as bars
from rich.console import Console

from truedraft_workers.utils.startup import Progress

LINE_INTERVAL_SECONDS = 10

_Amount = Callable[[int, int], str]
"""Puts into words how much of a total is done."""

_SERVER_LOG = logging.getLogger("truedraft_cluster")
_PLAIN_RECORD = vars(logging.makeLogRecord({})).keys() | {"message", "asctime"}

_as_json = False
_with_times = False
_warned: set[str] = set()


class CommandError(Exception):
    """Bad input to a command. The message is one line with the cause."""


def set_up() -> None:
    global _with_times
    _with_times = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(level=logging.WARNING, handlers=[_LineHandler()])
    _SERVER_LOG.setLevel(logging.NOTSET)
    set_format("text")
    _warned.clear()


def set_format(kind: Literal["text", "json"]) -> None:
    global _as_json
    _as_json = kind == "json"
    logging.captureWarnings(_as_json)


def show_server_log() -> None:
    """Shows the server's own INFO lines, and times. Libraries still log only warnings."""
    global _with_times
    _with_times = True
    _SERVER_LOG.setLevel(logging.INFO)


def write(text: str) -> None:
    print(text, end="", flush=True)


def note(message: str) -> None:
    _log(None, message, {})


def warning(message: str) -> None:
    _log("warning", message, {})


def warn_once(messages: Iterable[str], origin: str = "") -> None:
    """Shows each message only once, since every request of a run may get the same warning."""
    for message in messages:
        if message not in _warned:
            _warned.add(message)
            warning(f"{origin}: {message}" if origin else message)


def error(message: str) -> None:
    _log("error", message, {})


def _log(level: str | None, message: str, fields: dict[str, object]) -> None:
    """Only JSON shows the `fields`."""
    line = " ".join(part.strip() for part in message.splitlines())
    if _as_json:
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": level or "info", "message": line, **fields}
        line = json.dumps(entry, default=str)
    else:
        line = f"{level}: {line}" if level else line
        line = f"{datetime.now():%Y-%m-%d %H:%M:%S} {line}" if _with_times else line
    # A terminal that has closed must not cost the results that go to a file.
    with suppress(OSError):
        # The line and its end are one write, because other threads log too.
        print(f"{line}\n", end="", file=sys.stderr, flush=True)


class _LineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]!r}" if record.exc_info else ""
        names = vars(record).keys() - _PLAIN_RECORD
        fields = {name: getattr(record, name) for name in sorted(names) if not name.startswith("_")}
        _log(record.levelname.lower(), f"{record.getMessage()}{cause}", fields)


def _bytes(done: int, total: int) -> str:
    return f"{filesize.decimal(done)} of {filesize.decimal(total)}"


@contextmanager
def show_progress(amount: _Amount = _bytes, heading: str | None = "Starting") -> Iterator[Progress]:
    """Shows bars on a terminal, and otherwise a few lines. The defaults suit a server's start."""
    if _as_json or not sys.stderr.isatty():
        yield ProgressLines(amount)
        return
    with bars.Progress(
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.fields[amount]}"),
        bars.TimeElapsedColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
    ) as display:
        yield _ProgressBars(display, amount, heading)


class _ProgressBars:
    """A bar for each label, under one for the heading, which lasts throughout."""

    def __init__(self, display: bars.Progress, amount: _Amount, heading: str | None) -> None:
        self._display = display
        self._amount = amount
        self._tasks: dict[str, bars.TaskID] = {}
        self._lock = threading.Lock()
        if heading:
            display.add_task(heading, total=None, amount="")

    def __call__(self, label: str, done: int, total: int) -> None:
        with self._lock:
            if label not in self._tasks:
                self._tasks[label] = self._display.add_task(label, amount="")
        self._display.update(
            self._tasks[label], completed=done, total=total, amount=self._amount(done, total)
        )


class ProgressLines:
    """A line when a label first appears, and another now and then while it lasts."""

    def __init__(
        self, amount: _Amount = _bytes, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._amount = amount
        self._clock = clock
        self._shown_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def __call__(self, label: str, done: int, total: int) -> None:
        with self._lock:
            now = self._clock()
            if label not in self._shown_at:
                note(label)  # The total may still grow, as more ranks report.
            elif now - self._shown_at[label] >= LINE_INTERVAL_SECONDS:
                note(f"{label} ({self._amount(done, total)})")
            else:
                return
            self._shown_at[label] = now
