"""Memory and costs, for the kinds of state and for experts."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from tests.families.replicas import SIZES, replica
from tests.support.coordinator import assert_no_page_in_use, make_request, metric
from tests.support.cost_models import cost_model
from tests.support.decoding import LIMITS, random_prompt
from tests.support.inprocess import ranks_of
from tests.support.machines import CONFIG, GB, GIB, checkpoint, machine_of, plan_on
from tests.support.ranks import LocalRanks
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.engine import plan_engine
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.drafter import BlockMask, DFlashConfig
from truedraft_workers.loader.checkpoint import open_checkpoint, parse_config
from truedraft_workers.loader.drafter_tensors import declared_drafter
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.protocol.plan import CacheState, Plan, Step
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.utils.startup import SetupError
from truedraft_workers.worker import warmup


def full_size(model_type, **config):
    config, _ = parse_config(Fields("config.json", {"model_type": model_type, **config}))
    return Checkpoint(model_type, Path(), config, {}, 60 * GB)


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_the_plan_counts_the_pools_that_the_ranks_make(published, family, kv_dtype):
    replica_spec = plan_engine(
        EngineOptions(str(published(family)), tp=3, kv_dtype=kv_dtype, **SIZES)
    )
    with ranks_of(replica_spec) as ranks:
        made = [sum(pool.nbytes for pool in rank.target.cache.pools) for rank in ranks.ranks]
    assert [
        replica_spec.memory.cache([rank], replica_spec.limits) for rank in range(3)
    ] == pytest.approx(made, rel=0.01)


def test_only_glimmer_s_full_layers_grow_with_the_context():
    glimmer = full_size("muse_glimmer", max_position_embeddings=262144)
    (replica_spec,) = plan_on(
        machine_of(8, node_gib=128), target=glimmer, kv_dtype="int8", max_running_requests=1
    )
    assert replica_spec.limits.context_length == 262144
    assert replica_spec.memory.token_bytes == (13 * 2 * 2 * (128 + 4),)
    assert replica_spec.memory.cache([0], replica_spec.limits) < 1.06 * 262144 * 13 * 2 * 2 * 132


def test_recurrent_states_share_the_cache_s_budget_and_limit_the_batch(caplog):
    qwen, machine = full_size("qwen3_5_moe"), machine_of(8, node_gib=128)
    (replica_spec,) = plan_on(machine, target=qwen, kv_cache_gib=4)
    assert 3.99 * GIB < replica_spec.memory.cache([0], replica_spec.limits) <= 4 * GIB
    assert replica_spec.limits.sequences == 15
    assert "--max-running-requests is lowered from 64 to 15" in caplog.text
    with pytest.raises(SetupError, match="one request's windows and recurrent state need"):
        plan_on(machine, target=qwen, kv_cache_gib=0.2)


def test_the_passes_that_price_a_row_wake_more_experts_with_more_rows(published):
    with LocalRanks(open_checkpoint(str(published("qwen3_moe"))), None, LIMITS) as ranks:
        target, active = ranks.ranks[0].target, {}
        run = target.run

        def run_and_count(feed):
            run(feed)
            active[len(feed.tokens)] = min(target.model.count_active_experts())

        target.run = run_and_count
        experts = warmup.measure_costs(target, 1, None, LIMITS).experts
    assert active[1] == 3 < active[4] <= active[32] == 8
    assert (experts.active[0], experts.active[-1], experts.total) == (3, 8, 8)


def test_a_round_reports_how_many_experts_it_used(published):
    step = Step((1, 2, 3), 3, CacheState((0,), 0), None, True, 0, SamplingParams())
    with LocalRanks(open_checkpoint(str(published("qwen3_moe"))), None, LIMITS, 2) as ranks:
        result = ranks.run(Plan((step,), cost_model(0.1)))
        by_layer = ranks.ranks[1].target.model.count_active_experts()
    assert result.active_experts == sum(by_layer) / len(by_layer) > 3


@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v4"])
def test_the_books_balance_through_arrivals_cancellations_and_preemptions(published, family):
    generator, stem = random.Random(0), random_prompt(150, 0)
    sizes = {"context_length": 256, "kv_cache_tokens": 288, "prefill_chunk": 40}
    with replica(published(family), draft="lookup", width=6, **sizes) as coordinator:
        for index in range(200):
            if generator.random() < 0.25:
                prompt = (
                    *stem[: generator.randrange(150)],
                    *random_prompt(generator.randint(1, 40), index),
                )
                request = make_request(index, prompt, generator.randint(30, 65), trace=False)
                coordinator.send([replace(request, prompt_logprobs=0 if index % 7 == 0 else None)])
            coordinator.send(cancelled=[str(generator.randrange(4 * index + 1))])
            assert not any(update.error for update in coordinator.run_round())
            assert coordinator.audit() == []
        while not coordinator.idle:
            coordinator.run_round()
        assert_no_page_in_use(coordinator)
        assert metric(coordinator, "preemptions_total") > 0
        assert metric(coordinator, "cached_prompt_tokens_total") > 0
        if family == "qwen3_5":
            assert metric(coordinator, "recurrent_states", status="cached") > 0


def test_a_context_that_is_asked_for_goes_before_the_number_of_requests():
    machine, glimmer = machine_of(8, node_gib=128), full_size("muse_glimmer")
    (replica_spec,) = plan_on(machine, target=glimmer, kv_cache_gib=3, context_length=131072)
    assert 4 < replica_spec.limits.sequences < 64
    assert 2.99 * GIB < replica_spec.memory.cache([0], replica_spec.limits) <= 3 * GIB


@pytest.mark.parametrize("size", [{}, {"kv_cache_gib": 0.3}, {"kv_cache_gib": 4}], ids=str)
def test_windows_in_a_drafter_never_make_the_plan_smaller(size):
    def limits_with(mask):
        dflash = DFlashConfig(8, 0, (1,), masks=(mask,) * 5)
        draft = replace(
            checkpoint("draft", replace(CONFIG, num_hidden_layers=5), GB), drafter=dflash
        )
        return plan_on(machine_of(8, node_gib=16), draft=draft, **size)[0].limits

    full, windowed = limits_with(BlockMask()), limits_with(BlockMask(reach=2047))
    assert windowed.draft_window and windowed.sequences == full.sequences == 64
    assert windowed.pages >= full.pages - 1


def test_the_published_dots3note_is_taken_to_have_its_head():
    fields = Fields("config.json", {"model_type": "dots3_note"})
    assert declared_drafter(fields, parse_config(fields)[0]).drafter.kind == "mtp"
