"""Plans each replica from a user's options: its hosts, cores, limits and the spec of each rank."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from truedraft_cluster.config import DEFAULT_CACHE_DIR_GIB, LOOKUP, SELF, EngineOptions
from truedraft_cluster.placement.arrangement import (
    Arrangement,
    arrange,
    cores_on,
    describe_transport,
)
from truedraft_cluster.placement.cores import with_memory_nodes
from truedraft_cluster.placement.machine import Host
from truedraft_cluster.placement.memory import (
    fit_buffers,
    gigabytes,
    gpus_as_hosts,
    plan_memory,
    shortfall,
)
from truedraft_cluster.placement.memory_model import MemoryModel, whole_image_tokens
from truedraft_cluster.protocol.engine import DrafterKind, ReplicaInfo
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.protocol.rank_config import Cores, Group, Limits, RankInfo, RankSpec
from truedraft_workers.utils.startup import SetupError

logger = logging.getLogger(__name__)

AUTO_WIDTH = 31
"""The most draft tokens that `--width auto` gives a request. Any request may ask for as many."""


@dataclass(frozen=True)
class HostShare:
    """A replica's share of a host, on which other replicas may run too."""

    ranks: tuple[int, ...]
    """The indices of all ranks on it, replica after replica."""
    own: range
    """The positions of this replica's ranks among them."""


@dataclass(frozen=True)
class ReplicaSpec:
    """All that is decided about a replica before any process starts."""

    options: EngineOptions
    """The options with `--tp auto` and `--draft auto` resolved."""
    isa: str | None
    limits: Limits
    memory: MemoryModel
    hosts: tuple[Host, ...]
    host_shares: tuple[HostShare, ...]
    rank_cores: tuple[Cores, ...]
    rank_gpus: tuple[int, ...] = ()
    """Empty if the ranks compute on their cores."""

    @property
    def rank_hosts(self) -> tuple[int, ...]:
        """Each rank's index into `hosts`."""
        return tuple(host for host, share in enumerate(self.host_shares) for _ in share.own)

    @property
    def target(self) -> Checkpoint:
        """The checkpoint as the replica's first host opened it."""
        return self.hosts[0].target

    @property
    def draft(self) -> Checkpoint | None:
        return self.hosts[0].draft

    @property
    def drafter_kind(self) -> DrafterKind:
        if self.draft:
            return self.draft.kind
        kinds: dict[str | None, DrafterKind] = {LOOKUP: "lookup", SELF: "self", None: "none"}
        return kinds[self.options.draft]

    @property
    def lockstep(self) -> bool:
        return self.draft is not None and self.draft.lockstep

    @property
    def coordinator_flags(self) -> dict[str, Any]:
        """The keyword arguments of the replica's `Coordinator`."""
        return {
            "has_drafter": self.draft is not None,
            "looks_up": self.options.looks_up,
            "lockstep": self.lockstep,
            "prefix_cache": self.options.prefix_cache,
            "disk_cache": self.options.cache_dir is not None,
            "step_timeout_seconds": self.options.cluster.step_timeout_seconds,
        }

    def rank_spec(self, index: int, group: Group) -> RankSpec:
        host, cache_dir = self.hosts[self.rank_hosts[index]], self.options.cache_dir
        return RankSpec(
            target=host.target,
            draft=host.target if self.options.draft == SELF else host.draft,
            limits=self.limits,
            cores=self.rank_cores[index],
            index=index,
            group=group,
            dtype=self.options.dtype,
            kv_dtype=self.options.kv_dtype,
            matmul=self.options.matmul,
            allow_inexact=self.options.allow_inexact,
            isa=self.isa,
            quantize=self.options.quantize,
            draft_quantize=self.options.draft_quantization,
            drafts_itself=self.options.draft == SELF,
            adaptive=self.options.adapts,
            gpu=self.rank_gpus[index] if self.rank_gpus else None,
            cache_dir=cache_dir and cache_dir.expanduser().absolute(),
            cache_dir_bytes=2**30 * (self.options.cache_dir_gib or DEFAULT_CACHE_DIR_GIB),
        )

    def moved(self, hosts: Sequence[Host]) -> "ReplicaSpec":
        """The same replica with `hosts[i]` in place of `self.hosts[i]`. Raises `SetupError`.

        It leaves room on each for the replicas that shared the old one, and for no others.
        """
        rank_cores: list[Cores] = []
        for old, host, share in zip(self.hosts, hosts, self.host_shares, strict=True):
            if host.machine == old.machine:
                first = len(rank_cores)
                rank_cores += self.rank_cores[first : first + len(share.own)]
                continue
            self._check_room(host, share)
            sizes = [self.memory.full([rank], self.limits) for rank in share.ranks]
            cores = with_memory_nodes(host, cores_on(self.options, host, len(sizes)), sizes)
            rank_cores += (cores[slot] for slot in share.own)
        return replace(self, hosts=tuple(hosts), rank_cores=tuple(rank_cores))

    def _check_room(self, host: Host, share: HostShare) -> None:
        """Ray and the other replicas may be running there, and then count as used already."""
        own = [share.ranks[slot] for slot in share.own]
        for ranks, room_bytes in (
            (own, host.machine.memory_available_bytes),
            (share.ranks, host.machine.memory_total_bytes),
        ):
            if (needed_bytes := self.memory.full(ranks, self.limits)) > room_bytes:
                raise SetupError(
                    f"the ranks for {host.name} need {gigabytes(needed_bytes)} of memory, and it "
                    f"has {gigabytes(room_bytes)}, {shortfall(needed_bytes, room_bytes)}"
                )

    def replica_info(self, group: Group, ranks: list[RankInfo]) -> ReplicaInfo:
        """Checks that the ranks agree, and logs each of their warnings once."""
        fingerprints = sorted({rank.system_fingerprint for rank in ranks})
        if len(fingerprints) > 1:
            raise SetupError(
                f"the ranks differ in weights or numerics: {', '.join(fingerprints)}"
                + numerics_hint(fingerprints)
            )
        for warning in dict.fromkeys(warning for rank in ranks for warning in rank.warnings):
            logger.warning("%s", warning)
        rank_hosts = group.topology.rank_hosts if group.topology else (0,) * group.size
        return ReplicaInfo(
            drafter_kind=self.drafter_kind,
            width=self.limits.width,
            tp=group.size,
            transport=describe_transport(group.transport, rank_hosts),
            context_length=self.limits.context_length,
            kv_cache_tokens=self.limits.pages * PAGE_TOKENS,
            max_running_requests=self.limits.sequences,
            rank_cores=tuple(cores.affinity for cores in self.rank_cores),
            rank=ranks[0],
            widest=self.limits.widest,
            prefix_cache=self.options.prefix_cache,
            rank_hosts=tuple(self.hosts[host].address for host in self.rank_hosts),
        )


def plan_replicas(
    options: EngineOptions, hosts: Sequence[Host], isa: str | None
) -> tuple[ReplicaSpec, ...]:
    """All get the same limits, so that a request can resume on any. Raises `SetupError`."""
    return plan_arranged(arrange(options, hosts), isa)


def plan_arranged(arrangement: Arrangement, isa: str | None) -> tuple[ReplicaSpec, ...]:
    options, memory, host_ranks = arrangement.options, arrangement.memory, arrangement.host_ranks
    gpus, (own, _) = arrangement.gpus, host_ranks[0]
    widest = max(options.width or 0, AUTO_WIDTH)
    plan = plan_memory(
        options, memory, gpus_as_hosts(options, memory, own, gpus, widest) if gpus else host_ranks
    )
    limits = Limits(
        context_length=plan.context_length,
        sequences=min(plan.sequences, plan.pages),
        width=_choose_width(options, own.draft),
        # Ranks size buffers by this, and no round can prefill more than the pool holds.
        prefill_tokens=min(options.prefill_chunk, plan.pages * PAGE_TOKENS),
        pages=plan.pages,
        request_width=AUTO_WIDTH,
        whole_image=whole_image_tokens(own.target),
    )
    limits, cores = memory.side_pools.added_to(limits), arrangement.cores
    if not gpus:
        limits = fit_buffers(limits, memory, host_ranks)
        cores = tuple(
            with_memory_nodes(host, unbound, [memory.full([rank], limits) for rank in ranks])
            for (host, ranks), unbound in zip(host_ranks, cores, strict=True)
        )
    return tuple(
        ReplicaSpec(
            options,
            isa,
            limits,
            memory,
            hosts=tuple(host_ranks[at][0] for at in slots),
            host_shares=tuple(HostShare(host_ranks[at][1], own) for at, own in slots.items()),
            rank_cores=tuple(cores[at][slot] for at, own in slots.items() for slot in own),
            rank_gpus=tuple(gpus[slot].index for slot in slots[0]) if gpus else (),
        )
        for slots in arrangement.slots
    )


def _choose_width(options: EngineOptions, draft: Checkpoint | None) -> int:
    wanted = options.width
    if wanted is None:
        return AUTO_WIDTH if options.adapts else 0
    if draft is None or draft.most_drafts is None or wanted <= draft.most_drafts:
        return wanted
    logger.warning(
        "--width is lowered from %d to %d, which is all that a block of %s drafts",
        wanted,
        draft.most_drafts,
        draft.name,
    )
    return draft.most_drafts


def numerics_hint(fingerprints: Sequence[str]) -> str:
    """What to add to an error about differing fingerprints, if some hosts have AMX."""
    classes = {fingerprint.partition("-")[0] for fingerprint in fingerprints}
    return ". --numerics fma holds all hosts to one class" if classes == {"amx", "fma"} else ""
