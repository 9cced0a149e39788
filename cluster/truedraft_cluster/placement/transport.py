"""How ranks gather each other's outputs."""

from collections.abc import Iterable
from typing import Literal

from truedraft_workers.errors import SetupError
from truedraft_workers.spec import Transport


def choose_transport(wanted: Transport | Literal["auto"], node_ids: Iterable[str]) -> Transport:
    """From each rank's Ray node. On several, the group needs a `Spread` to cross between them."""
    nodes = list(node_ids)
    all_apart = len(set(nodes)) == len(nodes) > 1
    if wanted == "auto":
        return "gloo" if all_apart else "shm"
    if wanted == "shm" and all_apart:
        raise SetupError(
            f"--transport shm needs ranks that share a host, and these are on {len(nodes)} hosts, "
            "one each"
        )
    return wanted


def describe_transport(
    transport: Transport, rank_hosts: tuple[int, ...]
) -> Literal["none", "shm", "gloo", "shm+gloo", "nccl"]:
    hosts = len(set(rank_hosts))
    if len(rank_hosts) == 1:
        return "none"
    if transport == "gloo" or hosts == 1:
        return transport
    return "gloo" if hosts == len(rank_hosts) else "shm+gloo"
