"""Results go to stdout untouched. Everything else goes to stderr, a line at a time."""

import io
import json
import logging
import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

_SERVER_LOG = logging.getLogger("truedraft_cluster")
_PLAIN_RECORD = vars(logging.makeLogRecord({})).keys() | {"message", "asctime"}

_as_json = False
_warned: set[str] = set()


def set_up() -> None:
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


def is_json() -> bool:
    return _as_json


def show_server_log() -> None:
    """Lets through the server's own lines below a warning, and still no library's."""
    _SERVER_LOG.setLevel(logging.INFO)


def write(text: str) -> None:
    print(text, end="", flush=True)


def note(message: str) -> None:
    _log(None, message, {})


def warning(message: str) -> None:
    _log("warning", message, {})


def warn_once(messages: Iterable[str], origin: str = "") -> None:
    """For a server's warnings, which every request of a run may get."""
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
    elif level:
        line = f"{level}: {line}"
    # A terminal that has closed must not cost the results that go to a file.
    with suppress(OSError):
        # In one piece, because threads log too.
        print(f"{line}\n", end="", file=sys.stderr, flush=True)


class _LineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]!r}" if record.exc_info else ""
        names = vars(record).keys() - _PLAIN_RECORD
        fields = {name: getattr(record, name) for name in sorted(names) if not name.startswith("_")}
        _log(record.levelname.lower(), f"{record.getMessage()}{cause}", fields)
