"""What the coordinator asks of the prefix cache on disk in a round, and what the ranks answer."""

from dataclasses import dataclass
from typing import NamedTuple

QUEUE_BYTES = 256 << 20
"""Saves are dropped while this much waits to be written, so that a slow disk holds nobody up."""


class Entry(NamedTuple):
    """A published page or snapshot. Each rank has a file for its shard of it."""

    pool: str
    key: bytes
    page: int
    """Where in the pool to read or write it. It is negative if the pool has no part in that."""


class Save(NamedTuple):
    """Marks an entry as used, and writes it if it is missing."""

    entry: Entry
    used_at_ns: int
    overwrite: bool


@dataclass(frozen=True)
class DiskStep:
    saves: tuple[Save, ...] = ()
    """They are copied before anything else in the round, which may reuse their pages."""
    lookups: tuple[Entry, ...] = ()
    loads: tuple[Entry, ...] = ()
    """They are read in order, for as long as a round may take."""
    flush: bool = False
    """Whether to wait for the writes."""


class DiskCounts(NamedTuple):
    """What became of files since the last report."""

    written: int = 0
    dropped: int = 0
    """They were not written, because too many others were waiting."""
    failed: int = 0
    """They could not be written."""
    damaged: int = 0


@dataclass(frozen=True)
class DiskResult:
    """All ranks agree on it, apart from the time. An entry counts only if all of them have it."""

    found: tuple[bool, ...]
    """One for each lookup."""
    loaded: int
    """How many of the leading loads are in their pages."""
    missed: bool
    """Whether the load after those was missing or damaged, and not only left for lack of time."""
    counts: DiskCounts
    """Summed over the ranks."""
    folder_bytes: float
    """The size of the fullest host's folder."""
    seconds: float
