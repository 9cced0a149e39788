"""One rank: a shard of the target and of the drafter, which runs the coordinator's plans."""

import hashlib
import time
from collections.abc import Iterator
from dataclasses import replace

from truedraft_workers import exactness
from truedraft_workers.checkpoint.reader import ShardReader, weights_identity
from truedraft_workers.comm.base import Communicator
from truedraft_workers.comm.join import join
from truedraft_workers.drafters.base import Drafter, NoDrafter
from truedraft_workers.drafters.load import load_drafter, taps_of
from truedraft_workers.errors import SetupError
from truedraft_workers.models.llama import Llama
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.cpu import CpuOps
from truedraft_workers.ops.vendor import VendorOps
from truedraft_workers.plan import Plan, RoundResult, StepResult
from truedraft_workers.progress import Progress, no_progress
from truedraft_workers.runner import Runner
from truedraft_workers.spec import RankInfo, RankSpec
from truedraft_workers.verify import verify


class Rank:
    """All ranks of a group are constructed at the same time, and run the same plans in order."""

    def __init__(self, spec: RankSpec, progress: Progress = no_progress) -> None:
        self._comm = join(spec.group, spec.index)
        try:
            self._load(replace(spec, limits=exactness.with_room_for_probe(spec.limits)), progress)
        except BaseException:
            self.close()
            raise

    def _load(self, spec: RankSpec, progress: Progress) -> None:
        reader = ShardReader(spec.target, spec.index, spec.group.size, progress)
        self.target, exact, warnings = _checked_target(spec, reader, self._comm)
        weight_bytes = reader.bytes_read
        self.drafter: Drafter = NoDrafter()
        if spec.draft:
            reader = ShardReader(spec.draft, spec.index, spec.group.size, progress)
            self.drafter = load_drafter(spec.draft, reader, self.target, spec.limits)
            weight_bytes += reader.bytes_read
        self.info = RankInfo(
            kernel_set=self.target.ops.kernel_set,
            matmul=self.target.ops.matmul_kind,
            exact=exact,
            numerics_class=kernel_sets.NUMERICS_CLASS,
            numerics_version=kernel_sets.NUMERICS_VERSION,
            system_fingerprint=_fingerprint(spec, exact),
            weight_bytes=weight_bytes,
            warnings=tuple(warnings),
        )

    def run(self, plan: Plan) -> RoundResult:
        steps = plan.steps
        started = time.perf_counter()
        drafts = self.drafter.propose(steps)
        drafted = time.perf_counter()
        outcomes = verify(self.target, steps, drafts)
        verify_seconds = time.perf_counter() - drafted
        draft_lengths = self.drafter.absorb(steps, [outcome.verdict for outcome in outcomes])
        results = tuple(
            StepResult(
                tokens=outcome.tokens,
                proposed=len(outcome.verdict.draft.tokens),
                target_length=step.end + len(outcome.verdict.path),
                draft_length=draft_length,
                trace=outcome.trace,
            )
            for step, outcome, draft_length in zip(steps, outcomes, draft_lengths, strict=True)
        )
        return RoundResult(results, time.perf_counter() - started - verify_seconds, verify_seconds)

    def close(self) -> None:
        """Leaves the group, so that no other rank waits for this one."""
        self._comm.close()


def _checked_target(
    spec: RankSpec, reader: ShardReader, comm: Communicator
) -> tuple[Runner, bool, list[str]]:
    """The target on the first ops that may be used, whether they are exact, and any warnings."""
    model = Llama(reader, spec.target.config)
    warnings = []
    for name, ops in _candidates(spec, comm):
        target = Runner(ops, model, spec.limits, taps_of(spec.draft))
        fault = exactness.find_fault(target, reader.matrices)
        if fault is None:
            return target, True, warnings
        failure = f"{name} failed the start-up check: {fault}"
        if spec.allow_inexact:
            warnings.append(f"{failure}. --allow-inexact keeps it, so output can vary")
            return target, False, warnings
        warnings.append(f"{failure}. Using the next exact kernels; --allow-inexact would keep it")
    raise SetupError(f"no kernel set keeps results exact on this machine: {failure}")


def _candidates(spec: RankSpec, comm: Communicator) -> Iterator[tuple[str, CpuOps]]:
    sets = kernel_sets.available()
    sets = sets[sets.index(kernel_sets.choose(spec.isa)) :]
    if spec.matmul == "vendor":
        yield "--matmul vendor", VendorOps(spec.cores, sets[0], spec.dtype, comm)
    for name in sets:
        yield f"the {name} kernel set", CpuOps(spec.cores, name, spec.dtype, comm)


def _fingerprint(spec: RankSpec, exact: bool) -> str:
    weights = hashlib.sha256(f"{weights_identity(spec.target)} {spec.dtype}".encode()).hexdigest()
    numerics = kernel_sets.NUMERICS_CLASS if exact else "inexact"
    return f"{numerics}-v{kernel_sets.NUMERICS_VERSION}-{weights[:16]}"
