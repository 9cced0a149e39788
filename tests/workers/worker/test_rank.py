"""What a rank reports, what it refuses, and what it does not carry from one request to the next."""

import math
import os
from dataclasses import replace

import pytest

from tests.support.cost_models import COST_MODELS
from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.oracle import TreeOracleDrafter
from tests.support.ranks import LocalRanks
from truedraft_workers.distributed.communicator import GroupBrokenError
from truedraft_workers.ops import kernel_sets
from truedraft_workers.protocol.plan import CacheState, Plan, Step, pages_for
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.utils.startup import SetupError

JOB = Job(random_prompt(21, 0), 20, SamplingParams(1.0))


def fingerprint(target, draft=None, **options):
    with LocalRanks(target, draft, LIMITS, **options) as ranks:
        (only,) = {rank.info.system_fingerprint for rank in ranks.ranks}
    return only


def test_the_fingerprint_changes_only_with_what_changes_the_logits(tiny):
    usual = fingerprint(tiny())
    assert usual.startswith(f"fma-v{kernel_sets.NUMERICS_VERSION}-")
    assert usual == fingerprint(tiny(sharded=True), tiny(seed=1), tp=3, isa=kernel_sets.PORTABLE)
    others = [
        fingerprint(tiny(seed=1)),
        fingerprint(tiny(rms_norm_eps=0.05)),
        fingerprint(tiny(dtype="float16")),
        fingerprint(tiny(), dtype="float32"),
        fingerprint(tiny(), quantize="int8"),
        fingerprint(tiny(), quantize="int4"),
    ]
    assert len({usual, *others}) == 7
    assert usual == fingerprint(tiny(), tiny(), draft_quantize="int4", adaptive=True)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_what_a_page_held_before_is_never_read(tiny, dtype):
    """A head of 24 is padded in the cache, and the padding is as stale as the rest."""
    with LocalRanks(tiny(head_dim=24), None, LIMITS, dtype=dtype) as ranks:
        (plain,) = decode(ranks, [JOB])
        sequence = (*JOB.prompt, *plain.tokens)
        ranks.use_drafter(lambda: TreeOracleDrafter([sequence], lambda position: position % 3 == 0))
        ranks.ranks[0].target.cache.pools[0].fill_(math.nan)
        assert decode(ranks, [JOB], width=7, chunk=5) == [plain]


@pytest.mark.parametrize("drafter", ["model", "dflash"])
def test_plans_as_large_as_the_limits_fit(tiny, tiny_dflash, drafter):
    target = tiny()
    draft = target if drafter == "model" else tiny_dflash(target)
    limits = Limits(context_length=64, sequences=3, width=8, prefill_tokens=90, pages=12)
    jobs = [Job(random_prompt(30, seed), 34) for seed in range(3)]
    with LocalRanks(target, draft, limits) as ranks:
        plain = decode(ranks, jobs)
        assert decode(ranks, jobs, width=8) == plain
        assert decode(ranks, jobs, width=8, cost_model=COST_MODELS["changing"]) == plain


@pytest.mark.parametrize("context_length", [2, 12, 64])
@pytest.mark.parametrize("drafter", ["none", "model", "dflash"])
def test_an_adaptive_rank_times_its_passes_whatever_its_limits(
    tiny, tiny_dflash, drafter, context_length
):
    draft = tiny_dflash(tiny()) if drafter == "dflash" else {"model": tiny()}.get(drafter)
    limits = Limits(context_length, 1, 1, prefill_tokens=1, pages=pages_for(context_length))
    with LocalRanks(tiny(), draft, limits, adaptive=True) as ranks:
        costs = ranks.info.costs
    assert (costs.draft is None) == (drafter == "none")
    for curve in filter(None, (costs.verify, costs.draft)):
        assert len(curve.rows) == len(curve.seconds) and min(curve.seconds) > 0
    assert costs.key_seconds > 0 and costs.row_key_seconds >= 0


@pytest.mark.parametrize(
    ("tokens", "pages", "cause"),
    [
        (17, (0,), "16 slots cannot hold 17 rows"),
        (4, (4,), "outside the pool of 4 pages"),
        (4, (-1,), "outside the pool of 4 pages"),
        (70, (0, 1, 2, 3, 0), "70 rows do not fit"),
    ],
)
def test_a_plan_beyond_the_limits_is_refused_and_harms_nothing(tiny, tokens, pages, cause):
    limits = Limits(context_length=80, sequences=1, width=5, prefill_tokens=32, pages=4)
    step = Step((1,) * tokens, tokens, CacheState(pages, 0), None, True, 0, SamplingParams())
    with LocalRanks(tiny(), None, limits) as ranks:
        before = decode(ranks, [JOB])
        with pytest.raises(ValueError, match=cause):
            ranks.run(Plan((step,)))
        assert decode(ranks, [JOB]) == before


def test_a_step_that_asks_for_no_trace_gets_none_beside_one_that_does(tiny):
    step = Step((1, 2), 2, CacheState((0,), 0), None, True, 0, SamplingParams())
    traced = replace(step, target=CacheState((1,), 0), trace=True)
    with LocalRanks(tiny(), None, LIMITS, 2) as ranks:
        first, second = ranks.run(Plan((step, traced))).steps
    assert first.trace == ()
    assert first.tokens == second.tokens == second.trace[0].top_ids[:1]


def test_an_unknown_kernel_set_is_named(tiny):
    with pytest.raises(SetupError, match="TRUEDRAFT_ISA=abacus is not a kernel set"):
        LocalRanks(tiny(), None, LIMITS, isa="abacus")


def test_a_rank_does_not_wait_for_one_that_has_left(tiny):
    step = Step((1,), 1, CacheState((0,), 0), None, True, 0, SamplingParams())
    with LocalRanks(tiny(), None, LIMITS, 2) as ranks:
        assert not os.path.exists(ranks.group.rendezvous_path)
        ranks.ranks[1].close()
        with pytest.raises(GroupBrokenError):
            ranks.ranks[0].run(Plan((step,)))
