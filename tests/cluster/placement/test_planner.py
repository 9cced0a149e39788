from dataclasses import replace
from math import inf, nan

import pytest

from tests.support.machines import CONFIG, GB, TARGET, checkpoint, hosts_of, machine_of
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.checks import check_options
from truedraft_cluster.placement.memory_model import build_memory_model
from truedraft_cluster.placement.planner import plan_replicas
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.drafter import DFlashConfig
from truedraft_workers.protocol.rank_config import Group, RankInfo
from truedraft_workers.utils.startup import SetupError

KV_HEAD_BYTES = 2 * 32 * 64 * 2
DRAFT = checkpoint(
    "small", replace(CONFIG, num_hidden_layers=16, max_position_embeddings=64), GB // 2
)
DFLASH = replace(DRAFT, drafter=DFlashConfig(10, 0, (1,)))
RANK = RankInfo("avx2", "exact", True, "fma", 1, "fp-1", 1000, ())


def plan(draft=None, available_gb=100, **options):
    available = int(available_gb * GB)
    machine = replace(machine_of(4), memory_total_bytes=120 * GB, memory_available_bytes=available)
    name, draft = (draft.name, draft) if isinstance(draft, Checkpoint) else (draft, None)
    options = EngineOptions("big", draft=name, **options)
    return plan_replicas(options, hosts_of(machine, draft=draft), None)[0]


@pytest.mark.parametrize(
    ("options", "draft", "kv_heads"),
    [
        ({}, None, 2),
        ({"tp": 2}, None, 2),
        ({"tp": 3}, None, 4),
        ({"tp": 20}, None, 14),
        ({"dtype": "float32"}, None, 4),
        ({}, DRAFT, 3),
    ],
)
def test_kv_bytes_count_replicated_heads_and_the_drafter(options, draft, kv_heads):
    options = EngineOptions("big", **options)
    assert (
        sum(build_memory_model(options, TARGET, draft, options.tp).token_bytes)
        == kv_heads * KV_HEAD_BYTES
    )


def test_the_pool_is_no_larger_than_the_running_requests_can_fill(caplog):
    limits = plan(DRAFT, max_running_requests=4).limits
    assert (limits.context_length, limits.pages) == (8192, 4 * 512)
    assert caplog.messages == []


def test_the_pool_takes_about_half_of_what_the_weights_leave():
    pool_bytes = plan(available_gb=10).limits.pages * 16 * 2 * KV_HEAD_BYTES
    assert 2 * GB < pool_bytes < 3 * GB


@pytest.mark.parametrize(
    ("options", "pool_bytes", "kv_heads"),
    [
        ({"kv_cache_gib": 1.5}, 1.5 * 2**30, 2),
        ({"kv_cache_gib": 88.289}, 88.289 * 2**30, 2),
        ({"kv_cache_gib": 1, "draft": DRAFT, "draft_kind": "model"}, 2**30, 3),
        ({"kv_cache_gib": 1, "tp": 3}, 2**30, 4),
        ({"memory_fraction": 0.25}, 26 * GB, 2),
        ({"memory_fraction": 0.823}, 94.76 * GB, 2),
        ({"memory_fraction": 0.25, "draft": DRAFT, "draft_quantize": "none"}, 25.5 * GB, 3),
    ],
)
def test_a_size_in_bytes_covers_all_pools_and_ranks_to_within_a_page(options, pool_bytes, kv_heads):
    assert plan(**options).limits.pages == pool_bytes // (16 * kv_heads * KV_HEAD_BYTES)


@pytest.mark.parametrize(("width", "widest"), [(0, 31), (4, 31), (40, 40)])
def test_the_replica_reports_what_a_request_may_ask_for(width, widest):
    info = plan(DRAFT, width=width, prefix_cache=False).replica_info(Group(1), [RANK])
    assert (info.width, info.widest, info.prefix_cache) == (width, widest, False)


def test_a_default_context_is_lowered_to_the_pool(caplog):
    limits = plan(kv_cache_tokens=100).limits
    assert (limits.context_length, limits.pages, limits.prefill_tokens) == (112, 7, 112)
    assert "lowered from 8192 to 112" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"available_gb": 4.5}, "not enough memory for big: 4.0 GB of weights .* 4.5 GB is"),
        ({"available_gb": 5.2, "draft": DRAFT}, "not enough memory for big with small"),
        ({"available_gb": 8, "tp": 16}, "at --tp 16"),
        ({"kv_cache_tokens": 10**8}, "--kv-cache-tokens 100000000 needs 1638.4 GB"),
        ({"kv_cache_tokens": 100, "context_length": 113}, "does not fit the KV cache of 112"),
        ({"kv_cache_gib": 90}, "--kv-cache-gib 90 does not fit: there is room for 88.289 GiB a"),
        ({"kv_cache_gib": 1e308}, "does not fit"),
        ({"kv_cache_gib": 1e-4}, "less than one page of 16 tokens, which takes 0.000244 GiB"),
        ({"kv_cache_gib": 0.01, "context_length": 999}, "of 640 tokens; .* raise --kv-cache-gib"),
        ({"memory_fraction": 0.03}, "3.6 GB of 120.0 GB, which leaves no KV cache beside 4.0 GB"),
        ({"memory_fraction": 0.9}, "108.0 GB of 120.0 GB, which is more than is free; 0.823 would"),
        ({"memory_fraction": 0.034, "context_length": 8192}, "raise --memory-fraction"),
        ({"draft": DRAFT, "draft_kind": "dflash"}, "small, which is an ordinary .* STANDALONE"),
        ({"draft": DFLASH, "draft_kind": "model"}, "small, which is a DFlash drafter; give DFLASH"),
        ({"context_length": 8193}, "beyond the 8192 tokens that big supports"),
    ],
)
def test_what_does_not_fit_is_refused(options, message):
    with pytest.raises(SetupError, match=message):
        plan(**options)


@pytest.mark.parametrize(
    ("options", "weights_gb"),
    [
        ({"draft": "lookup"}, 4.0),
        ({"quantize": "int8"}, 2.1),
        ({"quantize": "int4"}, 1.4),
        ({"draft": "self"}, 5.4),
        ({"draft": "self", "quantize": "int8"}, 3.5),
        ({"draft": DRAFT}, 4.3),
        ({"draft": DRAFT, "draft_quantize": "none"}, 4.5),
        ({"matmul": "vendor"}, 8.0),
        ({"matmul": "vendor", "dtype": "float32"}, 12.0),
        ({"matmul": "vendor", "draft": DRAFT}, 8.3),
    ],
)
def test_weights_count_in_the_form_in_which_they_are_held(options, weights_gb):
    with pytest.raises(SetupError, match=f": {weights_gb} GB of weights"):
        plan(available_gb=1, **options)


@pytest.mark.parametrize(
    ("draft", "width", "kind", "weights", "adaptive", "looks_up"),
    [
        (None, None, "none", None, False, False),
        ("lookup", None, "lookup", None, True, True),
        ("lookup", 4, "lookup", None, False, True),
        ("self", 4, "self", (TARGET, "int4"), False, False),
        (DRAFT, None, "model", (DRAFT, "int8"), True, True),
    ],
)
def test_what_each_drafter_asks_of_the_ranks(draft, width, kind, weights, adaptive, looks_up):
    spec = plan(draft, width=width)
    rank = spec.rank_spec(0, Group(1))
    assert (spec.drafter_kind, rank.drafts_itself) == (kind, kind == "self")
    assert (rank.draft and (rank.draft, rank.draft_quantize)) == weights
    assert (rank.adaptive, spec.options.looks_up) == (adaptive, looks_up)


@pytest.mark.parametrize(
    ("draft", "wanted", "width"),
    [
        (None, None, 0),
        *((draft, None, 31) for draft in ("lookup", "self", DRAFT, DFLASH)),
        (DRAFT, 16, 16),
        (DFLASH, 4, 4),
    ],
)
def test_width_follows_the_drafter(draft, wanted, width, caplog):
    assert plan(draft, width=wanted).limits.width == width
    assert caplog.messages == []


@pytest.mark.parametrize("draft", [None, DRAFT, DFLASH], ids=["none", "model", "dflash"])
def test_a_width_of_zero_is_plain_decoding_with_any_drafter(draft):
    spec = plan(draft, width=0)
    check_options(spec.options)
    assert spec.limits.width == 0


def test_a_dflash_width_is_capped_by_its_block(caplog):
    assert plan(DFLASH, width=10).limits.width == 9
    assert "lowered from 10 to 9" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 0}, "--tp must be at least 1, not 0"),
        ({"replicas": 0}, "--replicas must be at least 1, not 0"),
        ({"tp": 10**9}, "--tp times --replicas must be at most 4096"),
        ({"threads": -1}, "--threads must be at least 1"),
        ({"threads": 10**6}, "--threads must be at most"),
        ({"context_length": 0}, "--context-length must be at least 1"),
        ({"max_running_requests": 0}, "--max-running-requests must be at least 1"),
        ({"prefill_chunk": 0}, "--prefill-chunk must be at least 1"),
        ({"kv_cache_tokens": 0}, "--kv-cache-tokens must be at least 1"),
        *(({"kv_cache_gib": gib}, "-gib must be a number above 0") for gib in (0, -1, nan, inf)),
        *(({"memory_fraction": share}, "above 0 and at most 1") for share in (0, 30, nan, inf)),
        ({"kv_cache_gib": 1, "kv_cache_tokens": 9}, "--kv-cache-tokens and --kv-cache-gib each"),
        ({"kv_cache_gib": 1, "memory_fraction": 0.5}, "--kv-cache-gib and --memory-fraction each"),
        ({"draft": "small", "width": -1}, "--width must be from 0 to 64"),
        ({"draft": "small", "width": 65}, "--width must be from 0 to 64"),
        ({"width": 4}, "--width needs a drafter"),
        ({"draft_revision": "v1"}, "--draft-revision needs a drafter"),
        ({"draft": "lookup", "draft_revision": "v1"}, "needs a drafter with a checkpoint"),
        ({"draft": "self", "draft_revision": "v1"}, "needs a drafter with a checkpoint"),
        ({"draft_quantize": "int8"}, "--draft-quantize needs a drafter with weights"),
        ({"draft": "lookup", "draft_quantize": "none"}, "needs a drafter with weights"),
        ({"draft": "self", "draft_quantize": "none"}, "an unquantized one is not"),
        ({"draft": "self", "quantize": "int4"}, "coarser than the target, and int4 is not"),
        ({"draft": "self", "quantize": "int8", "draft_quantize": "int8"}, "int8 is not"),
        ({"quantize": "int8", "matmul": "vendor"}, "vendor has no quantized products"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(SetupError, match=message):
        check_options(EngineOptions("big", **options))


@pytest.mark.parametrize(
    "options",
    [
        {"draft": "self", "quantize": "int8"},
        {"draft": "self", "draft_quantize": "int8"},
        {"draft": "./self", "draft_quantize": "none", "quantize": "int4"},
        {"draft": "small", "matmul": "vendor"},
    ],
)
def test_the_neighbours_of_refused_combinations_are_allowed(options):
    check_options(EngineOptions("big", **options))


def test_ranks_with_different_fingerprints_are_refused():
    with pytest.raises(SetupError, match="fp-1, fp-2"):
        plan(tp=2).replica_info(Group(2), [RANK, replace(RANK, system_fingerprint="fp-2")])


def test_each_warning_of_the_ranks_is_logged_once(caplog):
    ranks = [replace(RANK, warnings=("a",)), replace(RANK, warnings=("a", "b"))]
    info = plan(DFLASH, tp=2).replica_info(Group(2), ranks)
    assert caplog.messages == ["a", "b"]
    assert (info.drafter_kind, info.transport) == ("dflash", "shm")
