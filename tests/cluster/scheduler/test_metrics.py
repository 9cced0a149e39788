import re
from pathlib import Path

import pytest

from tests.support.coordinator import make_coordinator, make_request, metric, run_requests
from tests.support.fake_ranks import FakeRanks
from tests.support.simulated import SimulatedReplica
from truedraft_cluster.protocol.engine import ReplicaInfo
from truedraft_cluster.replicas.metrics import PoolMetrics
from truedraft_cluster.scheduler.metrics import WINDOW_PASSES, Metrics
from truedraft_workers.protocol.plan import DraftCounts
from truedraft_workers.protocol.rank_config import Limits, RankInfo

LIMITS = Limits(context_length=128, sequences=1, width=3, prefill_tokens=32, pages=8)
ROUND_SECONDS = 0.04


@pytest.fixture
def ranks():
    return FakeRanks(LIMITS)


@pytest.fixture
def coordinator(ranks):
    def clock():
        return 100 + ROUND_SECONDS * len(ranks.plans)

    return make_coordinator(ranks, LIMITS, has_drafter=True, clock=clock)


def mean(coordinator, histogram):
    return metric(coordinator, f"{histogram}_sum") / metric(coordinator, f"{histogram}_count")


def test_time_per_token_and_the_gap_between_chunks_are_kept_apart(coordinator):
    (output,) = run_requests(coordinator, [make_request("a", range(40), 1 + 4 * 5)])
    assert mean(coordinator, "time_per_output_token_seconds") == pytest.approx(0.01)
    assert mean(coordinator, "chunk_gap_seconds") == pytest.approx(0.04)
    assert mean(coordinator, "time_to_first_token_seconds") == pytest.approx(0.08)
    assert mean(coordinator, "e2e_request_latency_seconds") == pytest.approx(0.28)
    assert (output.finish.ttft_seconds, output.finish.decode_seconds) == pytest.approx((0.08, 0.2))


def test_control_time_is_what_the_ranks_do_not_account_for(coordinator):
    run_requests(coordinator, [make_request("a", [1], 9)])
    phases = ("draft", "verify", "control")
    seconds = [metric(coordinator, "phase_seconds_total", phase=phase) for phase in phases]
    assert metric(coordinator, "rounds_total") == 3
    assert seconds == pytest.approx([0.03, 0.06, 0.03])


def test_a_rounds_phases_count_once_for_each_pass_and_never_for_prefill():
    limits = Limits(context_length=128, sequences=2, width=3, prefill_tokens=32, pages=8)
    coordinator = make_coordinator(FakeRanks(limits), limits, has_drafter=True)
    run_requests(coordinator, [make_request(name, [1], 9) for name in "ab"])
    seconds = [metric(coordinator, f"spec_pass_{p}_seconds_total") for p in ("draft", "verify")]
    assert metric(coordinator, "rounds_total") == 3
    assert metric(coordinator, "spec_verify_passes_total") == 4
    assert seconds == pytest.approx([4 * 0.01, 4 * 0.02])


def test_acceptance_is_counted_in_all_and_by_position(ranks, coordinator):
    accepted = iter([3, 0, 1, 2])
    ranks.right_drafts = lambda step: next(accepted)
    run_requests(coordinator, [make_request("a", [1, 2], 11)])

    def by_position(name):
        return [metric(coordinator, name, position=position) for position in "123"]

    assert by_position("spec_position_proposed_drafts_total") == [4, 4, 3]
    assert by_position("spec_position_accepted_drafts_total") == [3, 2, 1]
    assert metric(coordinator, "spec_verify_passes_total") == 4
    assert metric(coordinator, "spec_proposed_drafts_total") == 11
    assert metric(coordinator, "spec_accepted_drafts_total") == 6
    assert metric(coordinator, "spec_accept_length") == 2.5
    assert metric(coordinator, "spec_accept_rate") == 6 / 11
    assert metric(coordinator, "prompt_tokens_total") == 2
    assert metric(coordinator, "generation_tokens_total") == 11


def test_a_tree_counts_once_at_each_depth(coordinator):
    coordinator.metrics.record_pass(proposed=5, accepted=1, branches=3)
    for name, counts in (("proposed", [1, 1, None]), ("accepted", [1, 0, None])):
        by_position = f"spec_position_{name}_drafts_total"
        assert [metric(coordinator, by_position, position=p) for p in "123"] == counts
    assert metric(coordinator, "spec_proposed_drafts_total") == 5


def test_drafts_after_a_stop_count_for_no_source(coordinator):
    sources = ("grammar", "lookup", "network")
    draft_counts = DraftCounts((*sources, "network"), sources, (None, False, True, True))
    coordinator.metrics.record_draft_counts(draft_counts, committed=2)
    for name, counts in (("proposed", [1, 1, 2]), ("accepted", [1, 1, 0])):
        by_source = f"spec_source_{name}_drafts_total"
        assert [metric(coordinator, by_source, source=source) for source in sources] == counts
    assert metric(coordinator, "spec_first_choices_total") == 1
    assert metric(coordinator, "spec_right_first_choices_total") == 0


@pytest.mark.parametrize("width", [1, 12, "auto"])
def test_sources_add_up_and_first_choices_show_the_drafter_at_any_width(width):
    replica = SimulatedReplica(0.7, width)
    replica.serve(400)
    for name in ("proposed", "accepted"):
        by_source = f"spec_source_{name}_drafts_total"
        counts = [metric(replica, by_source, source=source) for source in ("network", "lookup")]
        assert sum(counts) == metric(replica, f"spec_{name}_drafts_total")
        assert bool(counts[1]) == (width == "auto")
    right = metric(replica, "spec_right_first_choices_total")
    assert right / metric(replica, "spec_first_choices_total") == pytest.approx(0.7, abs=0.05)


def test_the_gauges_start_at_zero_and_forget_old_passes(coordinator):
    def gauges():
        return metric(coordinator, "spec_accept_length"), metric(coordinator, "spec_accept_rate")

    assert gauges() == (0, 0)
    for accepted in [4] * 10 + [1] * WINDOW_PASSES:
        coordinator.metrics.record_pass(4, accepted)
    assert gauges() == (2, 0.25)


def test_load_and_queue_time_are_reported(coordinator):
    coordinator.send([make_request(name, range(20), 2) for name in "ab"])
    coordinator.run_round()
    assert metric(coordinator, "running_requests") == metric(coordinator, "queued_requests") == 1
    for pool in ("target", "draft"):
        assert metric(coordinator, "kv_cache_used_tokens", pool=pool) == 32
        assert metric(coordinator, "kv_cache_capacity_tokens", pool=pool) == 128
    run_requests(coordinator, [])
    assert metric(coordinator, "kv_cache_used_tokens", pool="target") == 0
    assert metric(coordinator, "kv_cache_cached_tokens", pool="target") == 16
    assert metric(coordinator, "queue_time_seconds_count") == 2
    assert metric(coordinator, "queue_time_seconds_sum") == pytest.approx(0.08)
    assert metric(coordinator, "finished_requests_total", reason="length") == 2


@pytest.mark.parametrize("exact", [True, False])
def test_an_inexact_replica_says_so(exact):
    rank = RankInfo("avx2", "vendor", exact, "fma", 1, "fp-1", 1000, ())
    metrics = Metrics()
    metrics.describe(ReplicaInfo("model", 4, 2, "shm", 64, 64, 8, ((0,), (1,)), rank))
    text = metrics.render().decode()
    assert f"truedraft_inexact {float(not exact)}" in text
    assert re.search(r'truedraft_replica_info\{.*system_fingerprint="fp-1".*\} 1', text)


def test_every_metric_is_documented():
    manual = (Path(__file__).parents[3] / "docs/metrics.md").read_text()
    page = PoolMetrics(1).render({0: Metrics().render()})
    names = re.findall(r"^# TYPE (\S+)", page.decode(), re.MULTILINE)
    names = [name for name in names if not name.endswith("_created")]
    assert len(names) > 20
    assert all(name.startswith("truedraft_") for name in names)
    assert [name for name in names if f"`{name}`" not in manual] == []
