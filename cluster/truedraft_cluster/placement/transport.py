"""How ranks gather each other's outputs."""

from collections.abc import Iterable
from typing import Literal

from truedraft_workers.errors import SetupError
from truedraft_workers.spec import Transport


def choose_transport(wanted: Transport | Literal["auto"], node_ids: Iterable[str]) -> Transport:
    """Shared memory if all ranks are on one Ray node. Across nodes they would never meet in it."""
    nodes = len(set(node_ids))
    if wanted == "auto":
        return "shm" if nodes == 1 else "gloo"
    if wanted == "shm" and nodes > 1:
        raise SetupError(f"--transport shm needs all ranks on one host, and they are on {nodes}")
    return wanted
