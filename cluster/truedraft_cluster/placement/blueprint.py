"""From a user's options to the shape of a replica."""

import logging
from dataclasses import dataclass

from truedraft_cluster.messages import ReplicaInfo
from truedraft_cluster.options import EngineOptions
from truedraft_cluster.placement.checks import MAX_WIDTH
from truedraft_cluster.placement.cores import plan_cores
from truedraft_cluster.placement.machine import Machine
from truedraft_cluster.placement.memory import plan_memory
from truedraft_workers.checkpoint.types import Checkpoint
from truedraft_workers.errors import SetupError
from truedraft_workers.plan import PAGE_TOKENS
from truedraft_workers.spec import Cores, Group, Limits, RankInfo, RankSpec

logger = logging.getLogger(__name__)

MODEL_DRAFTER_WIDTH = 6


@dataclass(frozen=True)
class Blueprint:
    """All that is decided about a replica before any process starts."""

    options: EngineOptions
    target: Checkpoint
    draft: Checkpoint | None
    isa: str | None
    limits: Limits
    rank_cores: tuple[Cores, ...]

    def rank_spec(self, index: int, group: Group) -> RankSpec:
        return RankSpec(
            target=self.target,
            draft=self.draft,
            limits=self.limits,
            cores=self.rank_cores[index],
            index=index,
            group=group,
            dtype=self.options.dtype,
            matmul=self.options.matmul,
            allow_inexact=self.options.allow_inexact,
            isa=self.isa,
        )

    def replica_info(self, group: Group, ranks: list[RankInfo]) -> ReplicaInfo:
        """Checks that the ranks agree, and logs each of their warnings once."""
        fingerprints = sorted({rank.system_fingerprint for rank in ranks})
        if len(fingerprints) > 1:
            raise SetupError(f"the ranks differ in weights or numerics: {', '.join(fingerprints)}")
        for warning in dict.fromkeys(warning for rank in ranks for warning in rank.warnings):
            logger.warning("%s", warning)
        return ReplicaInfo(
            drafter_kind="none" if not self.draft else "dflash" if self.draft.dflash else "model",
            width=self.limits.width,
            tp=group.size,
            transport=group.transport if group.size > 1 else "none",
            context_length=self.limits.context_length,
            kv_cache_tokens=self.limits.pages * PAGE_TOKENS,
            max_running_requests=self.limits.sequences,
            rank_cores=tuple(cores.ids for cores in self.rank_cores),
            rank=ranks[0],
        )


def plan_replica(
    options: EngineOptions,
    target: Checkpoint,
    draft: Checkpoint | None,
    isa: str | None,
    machine: Machine,
) -> Blueprint:
    memory = plan_memory(options, target, draft, machine.memory_available_bytes)
    limits = Limits(
        context_length=memory.context_length,
        sequences=options.max_running_requests,
        width=_choose_width(options.width, draft),
        # Ranks size buffers by this, and no round can prefill more than the pool holds.
        prefill_tokens=min(options.prefill_chunk, memory.pages * PAGE_TOKENS),
        pages=memory.pages,
    )
    rank_cores = plan_cores(machine, options.tp, options.threads)
    return Blueprint(options, target, draft, isa, limits, rank_cores)


def _choose_width(wanted: int | None, draft: Checkpoint | None) -> int:
    if draft is None:
        return 0
    if draft.dflash is None:
        return MODEL_DRAFTER_WIDTH if wanted is None else wanted
    widest = min(draft.dflash.block_size - 1, MAX_WIDTH)
    if wanted is None:
        return widest
    if wanted > widest:
        logger.warning(
            "--width is lowered from %d to %d, because %s has a block size of %d",
            wanted,
            widest,
            draft.name,
            draft.dflash.block_size,
        )
    return min(wanted, widest)
