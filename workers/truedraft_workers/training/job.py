"""The messages and files that pass between `train-draft` and its workers.

Every command imports this module, so it must not import torch.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from truedraft_workers.config.checkpoint import Checkpoint, DecoderConfig
from truedraft_workers.config.drafter import DFlashConfig
from truedraft_workers.protocol.rank_config import Cores, Limits, RendezvousStore

Device = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True)
class DrafterConfig:
    """The shape of the drafter to train. Its field names are stored in `state.json`."""

    config: DecoderConfig
    dflash: DFlashConfig


@dataclass(frozen=True)
class Job:
    """What the workers of one host are to do. Its paths are those of that host."""

    target: Checkpoint
    init: Checkpoint | None
    drafter: DrafterConfig
    seed: int
    limits: Limits
    """The limits of the batch in which the target generates samples."""
    cores: Cores
    on_gpu: bool = False
    isa: str | None = None
    workers: int = 1
    """The number of workers on each host."""


@dataclass(frozen=True)
class WorkerContext:
    """A worker's place in its group."""

    rank: int = 0
    world_size: int = 1
    address: str = ""
    """The address of the worker's host, and the only one that the worker listens on."""
    store: RendezvousStore | None = None


@dataclass(frozen=True)
class Prompt:
    index: int
    tokens: tuple[int, ...]
    max_length: int
    """The most tokens of prompt plus answer."""
    held_out: bool = False


@dataclass(frozen=True)
class Shard:
    """A file of samples. Its field names are stored in `state.json`."""

    number: int
    held_out: bool
    answers: int
    tokens: int
    """The number of generated tokens, without the prompts."""
    size_bytes: int


@dataclass(frozen=True)
class GenerationResult:
    finished: tuple[int, ...]
    """The indices of the prompts. An answer of one token has no labels, and is in no shard."""
    shards: tuple[Shard, ...]


def stop_path(folder: Path) -> Path:
    """While it exists, workers stop generating and return the samples that are finished."""
    return folder / "stop.partial"


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"answers-{number}.safetensors"


@contextmanager
def atomic_write(path: Path, scratch: Path) -> Iterator[Path]:
    """Yields a file in `scratch` that then replaces `path`, so a kill never leaves half a file."""
    partial = scratch / f"{path.name}.partial"
    try:
        yield partial
        _fsync(partial)
        partial.replace(path)
        _fsync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
