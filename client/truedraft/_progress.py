"""Progress on standard error, for a terminal or a notebook.

The SDK depends on no library for this. tqdm would also fix the caller's start method for
`multiprocessing`, by taking a lock.
"""

import os
import sys
import time
from contextlib import suppress
from datetime import timedelta

from truedraft._errors import TruedraftError
from truedraft._results import Completion

_REDRAW_SECONDS = 0.1
_BAR_WIDTH = 20
_DEFAULT_COLUMNS = 100


class StatusLine:
    """One line that is redrawn in place. It shows nothing where nobody watches."""

    def __init__(self, wanted: bool) -> None:
        self._stream = stream = sys.stderr
        self._is_terminal = wanted and stream is not None and stream.isatty()
        is_notebook = type(stream).__module__.startswith("ipykernel.")
        self._is_shown = self._is_terminal or (wanted and is_notebook)
        self._length = 0

    def show(self, text: str, end: str = "") -> None:
        if not self._is_shown:
            return
        # A terminal that has closed must not cost the results.
        with suppress(OSError, ValueError):
            columns = self._is_terminal and os.get_terminal_size(self._stream.fileno()).columns
            text = text[: (columns or _DEFAULT_COLUMNS) - 1]  # A line that wraps cannot be redrawn.
            print(f"\r{text:{self._length or 1}}", end=end, file=self._stream, flush=True)
            self._length = 0 if end else len(text)

    def clear(self) -> None:
        if self._length:
            self.show("", end="\r")


class ProgressBar:
    """Counts the requests of a batch as they end. `total` is None for an iterator."""

    def __init__(self, wanted: bool, total: int | None) -> None:
        self._line = StatusLine(wanted and total != 0)
        self._total = total
        self._done = self._failed = self._tokens = 0
        self._started = self._drawn = time.monotonic()
        self._line.show(self._text())

    def count(self, outcome: Completion | TruedraftError) -> None:
        self._done += 1
        if isinstance(outcome, Completion):
            self._tokens += sum(len(each.token_ids) for each in (outcome, *outcome.other_choices))
        else:
            self._failed += 1

    def redraw(self) -> None:
        if (now := time.monotonic()) - self._drawn >= _REDRAW_SECONDS:
            self._drawn = now
            self._line.show(self._text())

    def close(self) -> None:
        self._line.show(self._text(), end="\n")

    def _text(self) -> str:
        done, total, elapsed = self._done, self._total, time.monotonic() - self._started
        if total:
            parts = [f"[{'#' * (_BAR_WIDTH * done // total):-<{_BAR_WIDTH}}] {done}/{total}"]
        else:
            parts = [f"{done} done"]
        if self._failed:
            parts.append(f"{self._failed} failed")
        if self._tokens:
            parts.append(f"{self._tokens / elapsed:.1f} tokens/s")
        parts.append(str(timedelta(seconds=int(elapsed))))
        if total and 0 < done < total:
            parts.append(f"{timedelta(seconds=round(elapsed * (total - done) / done))} left")
        return ", ".join(parts)
