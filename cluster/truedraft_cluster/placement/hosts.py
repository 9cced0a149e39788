"""A host that ranks can run on."""

from dataclasses import dataclass

from truedraft_cluster.placement.machine import Machine
from truedraft_workers.checkpoint.types import Checkpoint


@dataclass(frozen=True)
class Host:
    id: str
    """Its Ray node, or empty for this machine before Ray has started."""
    address: str
    machine: Machine
    target: Checkpoint
    """As opened on that host, so its paths hold only there."""
    draft: Checkpoint | None
    gpu: int | None = None
    """If it stands for one GPU while memory is planned. The machine's memory is then that GPU's."""

    @property
    def name(self) -> str:
        if self.gpu is not None:
            return f"GPU {self.gpu}"
        return "this host" if self.address in ("", "127.0.0.1") else f"host {self.address}"
