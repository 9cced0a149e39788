"""What a user chooses about training. Every command imports this, so it must stay light."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from truedraft_workers.training.job import Device

Kind = Literal["dflash", "dspark"]


@dataclass(frozen=True)
class TrainingOptions:
    """Each field is a flag. None leaves the choice to the target's size, or to `init`."""

    model: str
    out: Path
    revision: str | None = None
    lora: str | None = None
    lora_revision: str | None = None
    kind: Kind | None = None
    init: str | None = None
    minutes: float = 60.0
    steps: int | None = None
    width: int | None = None
    layers: int | None = None
    learning_rate: float | None = None
    max_tokens: int = 512
    raw: bool = False
    seed: int = 0
    disk_gib: float | None = None
    device: Device = "auto"
    workers: int = 1
    threads: int | None = None
    ray_address: str | None = None
    hosts: int | None = None


FREE_TO_CHANGE = (
    "out",
    "revision",
    "lora",
    "lora_revision",
    "disk_gib",
    "device",
    "workers",
    "threads",
    "ray_address",
    "hosts",
)
"""The options that a resumed run may change. The merged weights are compared, not their names."""
