from dataclasses import replace
from pathlib import Path

import pytest

from truedraft_cluster.options import EngineOptions
from truedraft_cluster.placement.blueprint import plan_replica
from truedraft_cluster.placement.checks import check_options
from truedraft_cluster.placement.cores import plan_cores
from truedraft_cluster.placement.machine import Machine
from truedraft_cluster.placement.memory import kv_bytes_per_token
from truedraft_cluster.placement.transport import choose_transport
from truedraft_workers.checkpoint.types import Checkpoint, DecoderConfig, DFlashConfig
from truedraft_workers.errors import SetupError
from truedraft_workers.spec import Cores, Group, RankInfo

GB = 10**9
CONFIG = DecoderConfig("llama", 1000, 896, 2048, 32, 14, 2, 64, 8192, 1e-5, 1e4)
KV_HEAD_BYTES = 2 * 32 * 64 * 2
TARGET = Checkpoint("big", Path("big"), CONFIG, {}, 4 * GB)
DRAFT = Checkpoint(
    "small",
    Path("small"),
    replace(CONFIG, num_hidden_layers=16, max_position_embeddings=64),
    {},
    GB // 2,
)
DFLASH = replace(DRAFT, dflash=DFlashConfig(10, 0, (1,)))
# Two nodes of two cores, with hyperthreads 4 to 7.
MACHINE = Machine("cpu", tuple(range(8)), (0, 1, 2, 3), ((0, 2, 4, 6), (1, 3, 5, 7)), 0, 0)
RANK = RankInfo("avx2", "exact", True, "fma", 1, "fp-1", 1000, ())


def plan(draft=None, available_gb=100, **options):
    machine = replace(MACHINE, memory_available_bytes=int(available_gb * GB))
    return plan_replica(EngineOptions("big", **options), TARGET, draft, None, machine)


@pytest.mark.parametrize(
    ("ranks", "threads", "expected"),
    [
        (1, None, [(0, 2, 1, 3)]),
        (2, None, [(0, 2), (1, 3)]),
        (3, None, [(0,), (2,), (1,)]),
        (2, 1, [(0,), (1,)]),
        (2, 4, [(0, 2, 4, 6), (1, 3, 5, 7)]),
    ],
)
def test_ranks_get_cores_of_their_own_node_by_node(ranks, threads, expected, caplog):
    assert plan_cores(MACHINE, ranks, threads) == tuple(map(Cores, expected))
    assert caplog.messages == []


@pytest.mark.parametrize(("ranks", "threads"), [(9, None), (3, 3), (1, 16)])
def test_too_many_threads_share_the_cores_with_a_warning(ranks, threads, caplog):
    planned = plan_cores(MACHINE, ranks, threads)
    assert [(len(cores.ids), cores.shared) for cores in planned] == [(threads or 1, True)] * ranks
    assert {core for cores in planned for core in cores.ids} == set(MACHINE.cores)
    assert "share 8 allowed cores" in caplog.text


@pytest.mark.parametrize(
    ("options", "models", "kv_heads"),
    [
        ({}, [TARGET], 2),
        ({"tp": 2}, [TARGET], 2),
        ({"tp": 3}, [TARGET], 4),
        ({"tp": 20}, [TARGET], 14),
        ({"dtype": "float32"}, [TARGET], 4),
        ({}, [TARGET, DRAFT], 3),
    ],
)
def test_kv_bytes_count_replicated_heads_and_the_drafter(options, models, kv_heads):
    assert kv_bytes_per_token(EngineOptions("big", **options), models) == kv_heads * KV_HEAD_BYTES


def test_the_pool_is_no_larger_than_the_running_requests_can_fill(caplog):
    limits = plan(DRAFT, max_running_requests=4).limits
    assert (limits.context_length, limits.pages) == (8192, 4 * 512)
    assert caplog.messages == []


def test_the_pool_takes_about_half_of_what_the_weights_leave():
    pool_bytes = plan(available_gb=10).limits.pages * 16 * 2 * KV_HEAD_BYTES
    assert 2 * GB < pool_bytes < 3 * GB


def test_a_default_context_is_lowered_to_the_pool(caplog):
    limits = plan(kv_cache_tokens=100).limits
    assert (limits.context_length, limits.pages, limits.prefill_tokens) == (112, 7, 112)
    assert "lowered from 8192 to 112" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"available_gb": 4.5}, "not enough memory for big: 4.0 GB of weights .* 4.5 GB is"),
        ({"available_gb": 5.5, "draft": DRAFT}, "not enough memory for big with small"),
        ({"available_gb": 8, "tp": 16}, "at --tp 16"),
        ({"kv_cache_tokens": 10**8}, "--kv-cache-tokens 100000000 needs 1638.4 GB"),
        ({"kv_cache_tokens": 100, "context_length": 113}, "does not fit the KV cache of 112"),
        ({"context_length": 8193}, "beyond the 8192 tokens that big supports"),
    ],
)
def test_what_does_not_fit_is_refused(options, message):
    with pytest.raises(SetupError, match=message):
        plan(**options)


@pytest.mark.parametrize(
    ("draft", "wanted", "width"),
    [(None, None, 0), (DRAFT, None, 6), (DRAFT, 16, 16), (DFLASH, None, 9), (DFLASH, 4, 4)],
)
def test_width_follows_the_drafter(draft, wanted, width, caplog):
    assert plan(draft, width=wanted).limits.width == width
    assert caplog.messages == []


@pytest.mark.parametrize("draft", [None, DRAFT, DFLASH], ids=["none", "model", "dflash"])
def test_a_width_of_zero_is_plain_decoding_with_any_drafter(draft):
    blueprint = plan(draft, width=0)
    check_options(replace(blueprint.options, draft=draft and draft.name))
    assert blueprint.limits.width == 0


def test_a_dflash_width_is_capped_by_its_block(caplog):
    assert plan(DFLASH, width=10).limits.width == 9
    assert "lowered from 10 to 9" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 0}, "--tp must be at least 1, not 0"),
        ({"threads": -1}, "--threads must be at least 1"),
        ({"threads": 10**6}, "--threads must be at most"),
        ({"context_length": 0}, "--context-length must be at least 1"),
        ({"max_running_requests": 0}, "--max-running-requests must be at least 1"),
        ({"prefill_chunk": 0}, "--prefill-chunk must be at least 1"),
        ({"kv_cache_tokens": 0}, "--kv-cache-tokens must be at least 1"),
        ({"draft": "small", "width": -1}, "--width must be from 0 to 64"),
        ({"draft": "small", "width": 65}, "--width must be from 0 to 64"),
        ({"width": 4}, "--width needs a drafter"),
        ({"draft_revision": "v1"}, "--draft-revision needs a drafter"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(SetupError, match=message):
        check_options(EngineOptions("big", **options))


def test_ranks_on_different_nodes_use_the_network():
    assert choose_transport("auto", ["a", "a"]) == "shm"
    assert choose_transport("auto", ["a", "b"]) == "gloo"
    assert choose_transport("gloo", ["a", "a"]) == "gloo"
    with pytest.raises(SetupError, match="needs all ranks on one host"):
        choose_transport("shm", ["a", "b"])


def test_ranks_with_different_fingerprints_are_refused():
    with pytest.raises(SetupError, match="fp-1, fp-2"):
        plan(tp=2).replica_info(Group(2), [RANK, replace(RANK, system_fingerprint="fp-2")])


def test_each_warning_of_the_ranks_is_logged_once(caplog):
    ranks = [replace(RANK, warnings=("a",)), replace(RANK, warnings=("a", "b"))]
    info = plan(DFLASH, tp=2).replica_info(Group(2), ranks)
    assert caplog.messages == ["a", "b"]
    assert (info.drafter_kind, info.transport) == ("dflash", "shm")
