"""Checks that a host would compute what the server's own does."""

from dataclasses import dataclass, replace

from truedraft_cluster.drafters import with_drafter_chosen
from truedraft_cluster.options import EngineOptions
from truedraft_cluster.placement.hosts import Host
from truedraft_cluster.runtime.scout import Checkpoints, Survey, software
from truedraft_cluster.runtime.site import Site
from truedraft_cluster.runtime.waiting import Alarm
from truedraft_workers.checkpoint.contents import difference
from truedraft_workers.checkpoint.types import Checkpoint
from truedraft_workers.errors import SetupError


@dataclass(frozen=True)
class Report:
    host: Host
    boot_id: str


def survey(site: Site, alarm: Alarm) -> Survey:
    found: Survey = site.ask(alarm, "survey")
    for what, ours in software().items():
        if (theirs := found.software.get(what)) != ours:
            raise SetupError(f"{site.name} has {what} {theirs}, and the server's host {ours}")
    return found


def report(site: Site, found: Survey, checkpoints: Checkpoints) -> Report:
    return Report(Host(site.node.id, site.node.address, found.machine, *checkpoints), found.boot_id)


def pinned(options: EngineOptions, own: Checkpoints) -> EngineOptions:
    """Names the commits that the server holds, since a branch may move before a host joins.

    It names the drafter too, since only some hosts' copies may have an MTP head.
    """
    target, draft = own
    options = with_drafter_chosen(options, draft)
    draft_revision = _commit(draft) if draft else None
    return replace(options, revision=_commit(target), draft_revision=draft_revision)


def _commit(checkpoint: Checkpoint) -> str | None:
    cached = f"models--{checkpoint.name.replace('/', '--')}"
    return checkpoint.folder.name if checkpoint.folder.parts[-3:-2] == (cached,) else None


def check_same(host: Host, own: Host) -> None:
    if bool(host.draft) != bool(own.draft):
        raise SetupError(
            f"host {host.address} holds another {host.target.name} than the server started with: "
            "only one of them has an MTP head"
        )
    for theirs, ours in ((host.target, own.target), (host.draft, own.draft)):
        if theirs and ours and (how := difference(theirs.digests, ours.digests)):
            raise SetupError(
                f"host {host.address} holds another {theirs.name} than the server started with: "
                + how
            )
