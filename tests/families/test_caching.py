"""Prefill is paid once in every family: over turns, retries, evictions and restarts."""

import hashlib
import math
import os
import random
import resource
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from tests.families.pairs import PAIRS
from tests.families.replicas import answers, replica
from tests.support.coordinator import (
    Output,
    assert_no_page_in_use,
    make_request,
    metric,
    run_requests,
)
from tests.support.decoding import random_prompt
from tests.support.golden import CASES, JOBS, save_golden
from tests.support.grid import sampled
from tests.support.tiny_families import CACHE_FAMILIES
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.checks import check_options
from truedraft_cluster.scheduler import block_tables
from truedraft_workers.ops import kernel_sets
from truedraft_workers.spec_decode.search import FixedSearch
from truedraft_workers.utils.startup import SetupError
from truedraft_workers.worker import disk_store

# One has recurrent layers, and the other windows and compressed entries.
FAMILIES = sampled(CACHE_FAMILIES, "qwen3_5_moe", "deepseek_v4")
DRAFTED = [*PAIRS, "qwen3_5 model", "muse_glimmer model", "qwen3_5 self"]
REQUEST = make_request("a", random_prompt(100, 1), 24, temperature=6.0, seed=1)


def one_by_one(folder, requests, **options):
    with replica(folder, **options) as coordinator:
        return [run_requests(coordinator, [request])[0] for request in requests]


def hits(outputs):
    return [output.finish.cached_tokens for output in outputs]


def entries(cache_dir):
    """The files from the most recently used."""
    files = cache_dir.glob("*/" + "?" * 64)
    return sorted(files, key=lambda file: -file.stat().st_mtime_ns)


@pytest.fixture
def drafted(pair_of, published):
    def options(name):
        family, kind = name.split()
        if kind in ("model", "self"):
            folder = published(family)
            return folder, {"draft": "self" if kind == "self" else str(folder), "width": 4}
        return pair_of(name).target.folder, {"draft": pair_of(name).flag, "width": 4}

    return options


@pytest.mark.parametrize("family", FAMILIES)
def test_every_turn_of_an_agent_hits_up_to_its_new_text(published, family):
    system, thinks = random_prompt(200, 0), (7, 7, 7)
    requests, outputs = [], []

    def turn(history, user_end, max_tokens=40):
        """The template opens the reasoning, and leaves that out of finished turns."""
        points = len(system), user_end, len(history)
        requests.append(make_request("turn", history + thinks, max_tokens, branch_points=points))
        outputs.extend(run_requests(coordinator, requests[-1:]))
        return requests[-1].prompt_ids + outputs[-1].token_ids

    with replica(published(family)) as coordinator:
        asked = system + random_prompt(87, 1)
        verbatim = turn(asked, len(asked)) + random_prompt(88, 2)
        turn(verbatim, len(asked), max_tokens=150)
        turn(verbatim + random_prompt(90, 3), len(asked))
        without_reasoning = asked + random_prompt(120, 4)
        turn(without_reasoning, len(without_reasoning))
        turn(system + random_prompt(30, 5), len(system) + 30)
    assert (len(asked), len(verbatim)) == (287, 418)
    assert hits(outputs) == [0, 320, 416, 272, 192]
    assert answers(outputs) == answers(one_by_one(published(family), requests, prefix_cache=False))


@pytest.mark.parametrize("family", sampled(["qwen3_5", "muse_glimmer"], "muse_glimmer"))
def test_long_prompts_do_not_flush_a_system_prompt_from_a_small_pool(
    published, monkeypatch, family
):
    monkeypatch.setattr(block_tables, "SNAPSHOT_INTERVAL", 64)
    system = random_prompt(100, 0)
    requests = [
        make_request("a", system + random_prompt(20, 1), 1, branch_points=(100,)),
        make_request("long", random_prompt(2000, 2), 1),
        make_request("b", system + random_prompt(20, 3), 1),
    ]
    sizes = {"context_length": 2048, "kv_cache_tokens": 4096, "max_running_requests": 2}
    assert hits(one_by_one(published(family), requests, prefill_chunk=32, **sizes)) == [0, 0, 96]


@pytest.mark.parametrize("name", sampled(DRAFTED, "qwen3_5 dflash"))
@pytest.mark.parametrize("restarts", sampled([False, True], True))
def test_a_retry_finds_the_finished_part_of_a_prefill(drafted, tmp_path, name, restarts):
    folder, options = drafted(name)
    options |= {"prefill_chunk": 35, "cache_dir": tmp_path if restarts else None}
    request = replace(REQUEST, progress=True)
    with replica(folder, **options) as coordinator:
        coordinator.send([request])
        while not any(update.prefill.done == 70 for update in coordinator.run_round()):
            pass
        if not restarts:
            coordinator.send(cancelled=[request.id])
            coordinator.run_round()
            retried = run_requests(coordinator, [request])
    if restarts:
        retried = one_by_one(folder, [request], **options)
    assert hits(retried) == [64]
    assert answers(retried) == answers(one_by_one(folder, [REQUEST]))


@pytest.mark.parametrize("name", sampled(DRAFTED, "qwen3_5_moe mtp", "deepseek_v4 dspark"))
def test_a_hit_from_disk_has_the_bits_and_the_drafts_of_a_hit_in_memory(drafted, tmp_path, name):
    def run(coordinator):
        """Also returns the drafter's choices, whose confidences show any wrong bit of its state."""
        with mock.patch.object(
            FixedSearch, "offer", autospec=True, side_effect=usual_offer
        ) as offer:
            (output,) = run_requests(coordinator, [REQUEST])
        return output, sorted(list(call.args[-1]) for call in offer.call_args_list)

    usual_offer, (folder, options) = FixedSearch.offer, drafted(name)
    options |= {"cache_dir": tmp_path, "tp": 2, "kv_dtype": "int8"}
    with replica(folder, **options) as coordinator:
        (cold, _), (in_memory, expected) = run(coordinator), run(coordinator)
    with replica(folder, **options) as coordinator:
        on_disk, choices = run(coordinator)
        assert metric(coordinator, "disk_cache_loaded_tokens_total") == 96
    assert hits([cold, in_memory, on_disk]) == [0, 96, 96]
    assert on_disk.answer == cold.answer
    assert on_disk.finish.spec == in_memory.finish.spec
    assert choices == expected != []


@pytest.mark.full
@pytest.mark.parametrize("family", CACHE_FAMILIES)
def test_a_conversation_outlives_eviction_and_a_restart(published, tmp_path, monkeypatch, family):
    monkeypatch.setattr(disk_store, "LOAD_SECONDS", 0)
    sizes = {"context_length": 160, "kv_cache_tokens": 160, "max_running_requests": 1}
    options = {"cache_dir": tmp_path, "tp": 3, "transport": "gloo", **sizes}
    with replica(published(family), **options) as coordinator:
        (first,) = run_requests(coordinator, [replace(REQUEST, max_tokens=40)])
        later = make_request("later", (*REQUEST.prompt_ids, *first.token_ids, 1), 4)
        run_requests(coordinator, [make_request("other", random_prompt(150, 2), 1)])
        coordinator.flush()
        evicted = run_requests(coordinator, [later])
        assert metric(coordinator, "disk_cache_loaded_tokens_total") == 128
    outputs = evicted + one_by_one(published(family), [later], **options)
    assert hits(outputs) == [128, 128]
    assert answers(outputs) == answers(one_by_one(published(family), [later])) * 2


def test_what_changes_the_bytes_or_the_owner_is_a_miss(published, tmp_path):
    folder, request = published("qwen3_moe"), replace(REQUEST, max_tokens=1)
    salted = replace(request, cache_salt="another tenant")
    assert hits(one_by_one(folder, [request], cache_dir=tmp_path)) == [0]
    # Its pages have the same shape, and other values.
    assert hits(one_by_one(folder, [request], cache_dir=tmp_path, quantize="int8")) == [0]
    options = {"cache_dir": tmp_path, "draft": "self", "prefill_chunk": 7}
    assert hits(one_by_one(folder, [salted, request], **options)) == [0, 96]


@pytest.mark.full
def test_another_drafter_does_not_get_the_first_one_s_pages(drafted, tmp_path):
    folder, options = drafted("qwen3_moe eagle3")
    outputs = [
        one_by_one(folder, [REQUEST], cache_dir=tmp_path, draft_quantize=form, **options)[0]
        for form in ("int8", "none", "int8")
    ]
    assert hits(outputs) == [0, 0, 96]


PAGE_DIGESTS = {
    "llama-bf16": "824c7843a218e84c",
    "llama-bf16-float32": "f56cb9aca3453ff8",
    "llama-bf16-kv-int8": "8a001ff4eb1f9133",
    "qwen3_5-bf16": "da123a57dcfa64e6",
    "deepseek_v4-bf16": "076623e9668cc0bb",
}


@pytest.mark.parametrize("case", PAGE_DIGESTS)
@pytest.mark.parametrize("isa", sampled(kernel_sets.available(), kernel_sets.available()[0]))
def test_every_kernel_set_and_build_writes_the_same_bytes(tmp_path, case, isa):
    """Others need a new FORMAT_VERSION or NUMERICS_VERSION, or old files would be misread."""
    (folder := tmp_path / "model").mkdir()
    save_golden(folder, case)
    request = make_request("a", JOBS["greedy"].prompt[:40], 1)
    one_by_one(folder, [request], cache_dir=tmp_path, isa=isa, **CASES[case][2])
    contents = sorted(file.read_bytes()[32:] for file in entries(tmp_path))
    assert hashlib.sha256(b"".join(contents)).hexdigest()[:16] == PAGE_DIGESTS[case]


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "flipped": flip_a_bit,
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 2),
    "longer": lambda file: os.truncate(file, file.stat().st_size + 1),
    "missing": os.unlink,
    "another entry": lambda file: shutil.copyfile(entries(file.parent.parent)[0], file),
}


@pytest.mark.parametrize("damage", sampled(DAMAGE, "flipped"))
def test_one_rank_s_damaged_file_is_a_miss_on_all_and_is_written_again(published, tmp_path, damage):
    folder, request = published("qwen3_moe"), replace(REQUEST, max_tokens=2)
    (cold,) = one_by_one(folder, [request], cache_dir=tmp_path, tp=2)
    # Each page has two files, and the earlier pages count as the more recent.
    for file in entries(tmp_path)[6::4]:
        DAMAGE[damage](file)
    with replica(folder, cache_dir=tmp_path, tp=2) as coordinator:
        outputs = run_requests(coordinator, [request])
        damaged = metric(coordinator, "disk_cache_files_total", outcome="damaged")
    outputs += one_by_one(folder, [request], cache_dir=tmp_path, tp=2)
    assert hits(outputs) == [48, 96]
    assert answers(outputs) == answers([cold]) * 2
    assert damaged == (damage != "missing")


@pytest.mark.full
def test_a_damaged_snapshot_falls_back_to_an_earlier_one(published, tmp_path):
    folder = published("qwen3_5")
    request = make_request("a", random_prompt(200, 0), 2, branch_points=(50,))
    (cold,) = one_by_one(folder, [request], cache_dir=tmp_path)
    files = entries(tmp_path)
    _, last = (file for file in files if file.stat().st_size != files[0].stat().st_size)
    flip_a_bit(last)
    outputs = one_by_one(folder, [request], cache_dir=tmp_path)
    assert (hits(outputs), answers(outputs)) == ([48], answers([cold]))


@pytest.mark.full
def test_the_prefix_used_longest_ago_leaves_the_folder_first_and_from_its_end(published, tmp_path):
    folder = published("qwen3_moe")
    young, old, new = (make_request(seed, random_prompt(161, seed), 1) for seed in range(3))
    one_by_one(folder, [young, old, young], cache_dir=tmp_path)
    blocks = -(-entries(tmp_path)[0].stat().st_size // 4096)
    options = {"cache_dir": tmp_path, "cache_dir_gib": 27 * blocks * 4096 / 2**30}
    one_by_one(folder, [new], **options)
    found = hits(one_by_one(folder, [young, new, old], cache_dir=tmp_path))
    assert found[:2] == [160, 160]
    assert 0 < found[2] <= 7 * 16


@pytest.mark.full
def test_writes_that_fail_are_counted_and_change_no_answer(published, tmp_path):
    with replica(published("qwen3_5"), cache_dir=tmp_path) as coordinator:
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))
        try:
            outputs = run_requests(coordinator, [REQUEST])
            coordinator.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert entries(tmp_path) == []
        outputs += run_requests(coordinator, [REQUEST])
        assert metric(coordinator, "disk_cache_files_total", outcome="failed") == 7 + 2
    outputs += one_by_one(published("qwen3_5"), [REQUEST], cache_dir=tmp_path)
    assert (hits(outputs), answers(outputs)) == ([0, 96, 96], answers(outputs[:1]) * 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cache_dir_gib": 1}, "--cache-dir-gib needs a folder"),
        ({"cache_dir": Path("c"), "cache_dir_gib": math.nan}, "must be a number above 0, not nan"),
        ({"cache_dir": Path("c"), "prefix_cache": False}, "which is turned off"),
    ],
)
def test_options_that_cannot_work_are_refused(options, cause):
    with pytest.raises(SetupError, match=cause):
        check_options(EngineOptions("model", **options))


@pytest.mark.full
def test_a_disk_that_cannot_keep_up_loses_only_cache_and_catches_up(
    published, tmp_path, monkeypatch
):
    with replica(published("qwen3_moe"), cache_dir=tmp_path) as coordinator:
        with monkeypatch.context() as patch:
            patch.setattr(disk_store, "QUEUE_BYTES", 0)
            (first,) = run_requests(coordinator, [REQUEST])
        assert metric(coordinator, "disk_cache_files_total", outcome="dropped") == 7
        assert entries(tmp_path) == []
        shutil.rmtree(tmp_path)
        run_requests(coordinator, [REQUEST])
    outputs = one_by_one(published("qwen3_moe"), [REQUEST], cache_dir=tmp_path)
    assert (hits(outputs), answers(outputs)) == ([96], answers([first]))


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_5 model", "qwen3_5 dflash", "deepseek_v4 mtp"])
def test_any_traffic_over_small_pools_and_a_bad_disk_gives_solo_answers(drafted, tmp_path, name):
    chance, (folder, options) = random.Random(0), drafted(name)
    requests = []
    for index in range(30):
        prompt = random_prompt(150, chance.randrange(3))[: chance.randint(1, 110)]
        points = (chance.randrange(len(prompt)),)
        requests.append(make_request(index, prompt, chance.randint(1, 80), branch_points=points))
    outputs, unsent = {request.id: Output() for request in requests}, list(requests)
    options |= {"context_length": 192, "kv_cache_tokens": 208, "prefill_chunk": 40}
    with replica(folder, cache_dir=tmp_path, **options) as coordinator:
        while unsent or not coordinator.idle:
            if unsent and chance.random() < 0.2:
                coordinator.send([unsent.pop(0)])
            if chance.random() < 0.1:
                coordinator.send(cancelled=[chance.choice(requests).id])
            if chance.random() < 0.03 and (files := entries(tmp_path)):
                flip_a_bit(chance.choice(files))
            for update in coordinator.run_round():
                outputs[update.request_id].updates.append(update)
            assert coordinator.audit() == []
        assert_no_page_in_use(coordinator)
        assert metric(coordinator, "disk_cache_loaded_tokens_total") > 0
        assert metric(coordinator, "preemptions_total") > 0
    solo = one_by_one(folder, requests, prefix_cache=False)
    for output, expected in zip(outputs.values(), solo, strict=True):
        assert output.finish.reason == "abort" or output.answer == expected.answer
