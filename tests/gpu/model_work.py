"""What the tests of whole models run in Triton's process."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

from benchmarks import gpu_decode
from tests.support.coordinator import make_coordinator, metric, run_requests
from tests.support.ranks import LocalRanks
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.engine import plan_engine
from truedraft_workers.executor.model_runner import Accepted
from truedraft_workers.layers.batch import Feed
from truedraft_workers.ops.gpu.device import Gpu, run_all
from truedraft_workers.ops.gpu.discovery import find_gpus, is_interpreted
from truedraft_workers.protocol.plan import NO_SLOT, CacheState, Recurrence
from truedraft_workers.protocol.rank_config import Group
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.worker import warmup

_SIZES = {"context_length": 272, "max_running_requests": 2, "prefill_chunk": 32, "threads": 1}
_OWN_FIELDS = {"target", "draft", "limits", "cores", "index", "group"}


@contextmanager
def _sharing_a_gpu(tp):
    """NCCL refuses ranks on one GPU, so they gather as threads, which no graph can hold."""
    if tp == 1 or is_interpreted():
        yield
        return
    from tests.gpu.simulator import ThreadGroup

    with (
        mock.patch(
            "truedraft_cluster.placement.arrangement.find_gpus", lambda: find_gpus()[:1] * tp
        ),
        mock.patch("truedraft_workers.executor.backend.Nccl", ThreadGroup),
        mock.patch.object(Gpu, "capture", lambda _, steps: partial(run_all, steps)),
    ):
        yield


@contextmanager
def _ranks(model, checked=False, **options):
    """The interpreter takes seconds over the start-up's passes, so it runs few unless `checked`."""
    replica_spec = plan_engine(EngineOptions(model, **{"device": "cuda"} | _SIZES | options))
    spec = replica_spec.rank_spec(0, Group())
    fields = {name: value for name, value in vars(spec).items() if name not in _OWN_FIELDS}
    find_fault = warmup.find_fault if checked or not is_interpreted() else lambda *_: None
    with (
        mock.patch.object(warmup, "find_fault", find_fault),
        mock.patch.object(warmup, "measure_rough_costs", return_value=None),
        LocalRanks(
            spec.target, spec.draft, spec.limits, replica_spec.options.tp, **fields
        ) as ranks,
    ):
        yield replica_spec, ranks


def generate(model, requests, **options):
    """Further keywords are fields of `EngineOptions`."""
    with _sharing_a_gpu(options.get("tp", 1)), _ranks(model, **options) as (replica_spec, ranks):
        coordinator = make_coordinator(
            ranks,
            replica_spec.limits,
            has_drafter=replica_spec.draft is not None,
            looks_up=replica_spec.options.looks_up,
            lockstep=replica_spec.lockstep,
            disk_cache="cache_dir" in options,
        )
        outputs = run_requests(coordinator, requests)
        coordinator.flush()
        memories = [rank.target.ops.memory for rank in ranks.ranks]
    assert [output.error for output in outputs] == [None] * len(requests)
    return SimpleNamespace(
        answers=[output.answer for output in outputs],
        tokens=[output.token_ids for output in outputs],
        cached=[output.finish.cached_tokens for output in outputs],
        traces=[output.trace for output in outputs],
        accepted=metric(coordinator, "spec_accepted_drafts_total"),
        proposed=sum(output.finish.spec.num_proposed_drafts for output in outputs),
        info=ranks.info,
        variants={each for memory in memories for each in getattr(memory, "variants", ())},
        fetched_bytes=getattr(memories[0], "fetched_bytes", None),
    )


def start_with_a_fault(model, **options):
    """Norms come out a little too large in passes of several rows."""
    from truedraft_workers.ops.gpu.ops import GpuOps

    sound = GpuOps.rms_norm

    def faulty(ops, x, weight, eps, out, *others):
        sound(ops, x, weight, eps, out, *others)
        ops._program.add(lambda: [lambda: out.tensor.mul_(1.001)] * (x.count.get() > 1))

    with (
        mock.patch.object(GpuOps, "rms_norm", faulty),
        _ranks(model, True, **options) as (_, ranks),
    ):
        return ranks.info


def logits_down_a_branch(model, **options):
    """Of a displaced path of a tree and of the row after it is kept, and then of the same chain."""

    def run(rank, tree):
        target, feed = rank.target, Feed()
        state = CacheState((0, 1), 0, recurrence=Recurrence(NO_SLOT, 0))
        rows = feed.resume(state, 0, range(14) if tree else [*range(14), 30, 31])
        if tree:
            feed.add_child(13, 99)
            rows = [feed.add_child(13, 30), feed.add_child(15, 31)]
        for row in rows[-2:]:
            feed.add_output(row, SamplingParams(), 0)
        target.run(feed)
        logits = target.logits().tobytes()
        if tree:
            target.keep([Accepted(state, 14, 14, [1, 2])])
        feed = Feed()
        (row,) = feed.resume(CacheState((0, 1), 16, recurrence=Recurrence(0, 0)), 16, [32])
        feed.add_output(row, SamplingParams(), 0)
        target.run(feed)
        return logits + target.logits().tobytes()

    with _ranks(model, **options) as (_, ranks):
        return run(ranks.ranks[0], tree=True), run(ranks.ranks[0], tree=False)


def planned_and_allocated(model, **options):
    """The bytes of one rank, without the plan's allowance for the runtime."""
    with _ranks(model, **options) as (replica_spec, ranks):
        memory, limits = replica_spec.memory, replica_spec.limits
        planned = 2 * memory.weights([0]) + memory.cache([0], limits) + memory.buffers([0], limits)
        return planned, ranks.ranks[0].target.ops.memory.allocated_bytes


def benchmark(*arguments):
    return gpu_decode.measure(*arguments)
