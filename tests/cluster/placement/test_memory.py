"""The memory of whole hosts, and the buffers that a round's rows fill."""

from dataclasses import replace

import pytest

from tests.support.coordinator import make_coordinator, make_request, run_requests
from tests.support.fake_ranks import FakeRanks, plain_tokens
from tests.support.machines import (
    CONFIG,
    GB,
    GIB,
    checkpoint,
    machine_of,
    plan_on,
    read_files,
    system_files,
)
from tests.support.ranks import LocalRanks
from tests.support.tiny import save_tiny, save_tiny_dflash
from tests.support.tiny_chains import CHAINS, tiny_chain
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.ops.operands import Rows
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.utils.startup import SetupError

TOKEN_BYTES = 2 * 32 * 2 * 64 * 2
WORDY = checkpoint("wordy", replace(CONFIG, vocab_size=250_000), 2 * GB)
"""A row of its logits takes 1 MB."""


def test_everything_fits_a_pod_of_2_gib_on_a_host_of_512(tmp_path):
    files = system_files(cores=2) | {
        "proc/self/cgroup": "0::/\n",
        "sys/fs/cgroup/memory.max": 2 * GIB,
        "sys/fs/cgroup/memory.current": 0,
    }
    target, draft = checkpoint("target", CONFIG, GB // 4), checkpoint("draft", CONFIG, GB // 10)
    machine = read_files(tmp_path, files, range(16))
    (spec,) = plan_on(machine, target=target, draft=draft, tp=2, draft_quantize="none")
    pools = 2 * spec.limits.pages * 16 * TOKEN_BYTES
    ray_and_ranks = 1.4 * GB
    assert GB // 10 < pools < 2 * GIB - target.weight_bytes - draft.weight_bytes - ray_and_ranks
    assert spec.memory.runtime([0, 1]) + spec.memory.full([0, 1], spec.limits) <= 2 * GIB


def test_pages_that_wait_for_the_disk_come_out_of_the_room_for_the_cache(tmp_path):
    machine = machine_of(8, node_gib=16)
    usual, with_disk = (plan_on(machine, tp=2, cache_dir=each)[0] for each in (None, tmp_path))
    lost_bytes = (usual.limits.pages - with_disk.limits.pages) * 16 * TOKEN_BYTES
    # Each of the two ranks has 256 MiB, and the cache gets half of the room.
    assert lost_bytes == 256 * 2**20


def test_replicas_on_a_host_share_its_memory():
    machine = machine_of(8, node_gib=16)
    one, two = (plan_on(machine, replicas=count)[0].limits.pages for count in (1, 2))
    assert two < one / 2
    with pytest.raises(
        SetupError, match=r"16.0 GB of weights .* --replicas 4, .* 2.3 GB too little"
    ):
        plan_on(machine, replicas=4)


def test_a_model_too_large_for_one_host_fits_two():
    machine = machine_of(8, node_gib=4)
    assert plan_on(machine, machine, tp=2)[0].limits.pages > 0
    with pytest.raises(SetupError, match="not enough memory"):
        plan_on(machine, tp=2)


def test_the_smallest_host_sets_the_limits_of_all_replicas():
    large, small = machine_of(8), machine_of(8, node_gib=8)
    first, second = plan_on(large, small, replicas=2)
    assert first.limits == second.limits == plan_on(small)[0].limits
    with pytest.raises(SetupError, match=r"on host 192\.0\.2\.1, .* GB too little"):
        plan_on(large, small, replicas=2, kv_cache_tokens=10**6)


def test_gib_are_for_one_replica_and_a_fraction_is_for_the_host():
    machine = machine_of(8, node_gib=100 * GB / GIB)
    by_gib = plan_on(machine, replicas=2, kv_cache_gib=1)[0].limits
    by_fraction = plan_on(machine, replicas=2, memory_fraction=0.5)[0].limits
    assert by_gib.pages == GIB // (16 * TOKEN_BYTES)
    assert by_fraction.pages == (50 - 2 * 4) * GB // 2 // (16 * TOKEN_BYTES)


def test_buffers_that_fit_limit_nothing(caplog):
    (spec,) = plan_on(machine_of(8, node_gib=16), target=WORDY)
    assert spec.limits.round_drafts is None
    assert spec.memory.buffers([0], spec.limits) > spec.limits.rows * 10**6
    assert caplog.messages == []


def test_a_small_machine_drafts_less_in_a_round_and_keeps_its_other_limits(caplog):
    (spec,) = plan_on(machine_of(8, node_gib=5 * GB / GIB), target=WORDY)
    limits, memory = spec.limits, spec.memory
    assert (limits.sequences, limits.widest, limits.context_length) == (64, 31, 8192)
    assert (limits.widest_among(1), limits.widest_among(64)) == (31, 6)
    assert limits.prefill_tokens == pytest.approx(limits.round_drafts, abs=1)
    assert 0 <= 5 * GB - memory.runtime([0]) - memory.full([0], limits) < memory.row_bytes
    assert f"a round holds {limits.round_drafts} drafts in place of 1984" in caplog.text


def test_prefill_keeps_the_room_that_a_small_batch_s_drafts_cannot_use():
    options = {"target": WORDY, "max_running_requests": 1, "kv_cache_tokens": 1024}
    (roomy,) = plan_on(machine_of(8, node_gib=16), **options)
    memory, whole = roomy.memory, roomy.limits
    host_bytes = memory.runtime([0]) + memory.full([0], whole) - 9.5 * memory.row_bytes
    (spec,) = plan_on(machine_of(8, node_gib=host_bytes / GIB), **options)
    assert (spec.limits.round_drafts, spec.limits.prefill_tokens) == (31, whole.prefill_tokens - 10)


def test_a_cache_that_leaves_no_room_for_buffers_starts_with_a_warning(caplog):
    machine = machine_of(8, node_gib=5 * GB / GIB)
    (spec,) = plan_on(machine, target=WORDY, kv_cache_gib=1.75)
    assert (spec.limits.round_drafts, spec.limits.prefill_tokens) == (31, 128)
    assert "would find 0.3 GB too little memory" in caplog.text


def test_the_coordinator_keeps_a_round_within_its_drafts():
    limits = Limits(200, sequences=4, width=8, prefill_tokens=64, pages=64, round_drafts=12)
    ranks = FakeRanks(limits)
    requests = [make_request(name, [name, 2], 20 + 30 * (name == 0)) for name in range(4)]
    outputs = run_requests(make_coordinator(ranks, limits, has_drafter=True), requests)
    assert [output.token_ids for output in outputs] == list(map(plain_tokens, requests))
    widths = [[step.width for step in plan.steps] for plan in ranks.plans]
    assert max(map(sum, widths)) == 12
    assert [8] in widths


@pytest.mark.parametrize("drafter", [None, "model", "dflash", *CHAINS])
def test_the_estimate_covers_the_buffers_of_a_real_rank(tmp_path, monkeypatch, drafter):
    target = draft = open_checkpoint(str(save_tiny(tmp_path / "target")))
    if drafter == "dflash":
        draft = open_checkpoint(str(save_tiny_dflash(tmp_path / "draft", target.folder)))
    if drafter in CHAINS:
        draft = tiny_chain(drafter, tmp_path / "draft", target.folder)
    draft = draft if drafter else None
    (spec,) = plan_on(machine_of(1), target=target, draft=draft, width=0)
    sizes, allocate = [], Rows.allocate

    def counted(count, width):
        # The start-up check's own rows are few, and are freed.
        if count.capacity >= spec.limits.rows:
            sizes.append(count.capacity * width * 4)
        return allocate(count, width)

    monkeypatch.setattr(Rows, "allocate", counted)
    LocalRanks(target, draft, spec.limits).close()
    assert sum(sizes) <= spec.memory.buffers([0], spec.limits) < 2 * sum(sizes)
