"""What a training worker is told, and what it reports. Importing this does not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from truedraft_workers.config.checkpoint import Checkpoint, DecoderConfig
from truedraft_workers.config.drafter import DFlashConfig
from truedraft_workers.protocol.rank_config import Cores, Limits, RendezvousStore

Device = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True)
class Design:
    """The drafter to train."""

    config: DecoderConfig
    dflash: DFlashConfig


@dataclass(frozen=True)
class Job:
    """For the workers of one host, where its paths hold."""

    target: Checkpoint
    init: Checkpoint | None
    design: Design
    seed: int
    limits: Limits
    """Of the batch that answers."""
    cores: Cores
    on_gpu: bool = False
    isa: str | None = None
    workers: int = 1
    """On each host."""


@dataclass(frozen=True)
class Seat:
    """A worker's place among the others."""

    index: int = 0
    size: int = 1
    address: str = ""
    """Its host's, and the only one that it listens on."""
    store: RendezvousStore | None = None


@dataclass(frozen=True)
class Question:
    index: int
    tokens: tuple[int, ...]
    longest: int
    """The most tokens of prompt plus answer."""
    held_out: bool = False


@dataclass(frozen=True)
class Shard:
    """A file of answers."""

    number: int
    held_out: bool
    answers: int
    tokens: int
    """Those of the answers, without their prompts."""
    size_bytes: int


@dataclass(frozen=True)
class Harvest:
    ended: tuple[int, ...]
    """The indices of questions. An answer of one token teaches nothing, and is in no shard."""
    shards: tuple[Shard, ...]


def stop_path(folder: Path) -> Path:
    """While it exists, workers hand in the answers that have ended, and do not go on."""
    return folder / "stop.partial"


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"answers-{number}.safetensors"
