"""The same bytes in every family, whatever is done to make it fast."""

import functools
from dataclasses import replace

import pytest

from tests.families.replicas import answers, replica
from tests.support.coordinator import make_request, metric, run_requests
from tests.support.decoding import random_prompt
from tests.support.grid import grid, sampled
from tests.support.oracle import OracleDrafter, TreeOracleDrafter
from tests.support.published import save_published
from tests.support.tiny import save_tiny
from tests.support.tiny_families import CACHE_FAMILIES, PLAIN_FAMILIES, family_model
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.ops import kernel_sets

# Their answers cross the windows, both indexers' budgets, a compressor's groups and a segment.
REQUESTS = [
    make_request(seed, random_prompt(length, seed), 45, temperature=temperature, seed=seed)
    for seed, (length, temperature) in enumerate([(1, 0.0), (50, 1.0), (230, 0.0)])
]
FORMATS = {
    "bf16": {},
    "float32": {"dtype": "float32"},
    "int8 kv": {"kv_dtype": "int8"},
    "int4": {"quantize": "int4"},
    "coded": {},
}


@pytest.fixture(scope="module")
def folder_of(published, tmp_path_factory):
    @functools.cache
    def coded(family):
        return save_published(
            tmp_path_factory.mktemp("coded"), family, family_model(family), coded=True
        )

    return lambda family, form="bf16": coded(family) if form == "coded" else published(family)


@pytest.fixture(scope="module")
def plain(folder_of):
    @functools.cache
    def decode(family, form="bf16", requests=tuple(REQUESTS)):
        with replica(folder_of(family, form), prefix_cache=False, **FORMATS[form]) as coordinator:
            return [run_requests(coordinator, [request])[0] for request in requests]

    return decode


def sequences(outputs, requests=REQUESTS):
    return {
        request.sampling.seed: (*request.prompt_ids, *output.token_ids)
        for request, output in zip(requests, outputs, strict=True)
    }


@pytest.mark.parametrize("kind", sampled([OracleDrafter, TreeOracleDrafter], TreeOracleDrafter))
def test_a_rejection_at_every_position_leaves_no_trace(published, plain, family, kind):
    expected, period = plain(family), 5
    oracle = kind(sequences(expected))
    with replica(published(family), draft="lookup", width=9, oracle=oracle) as coordinator:
        for phase in range(period):
            oracle.is_wrong = lambda position, phase=phase: position % period == phase
            assert answers(run_requests(coordinator, REQUESTS)) == answers(expected)
        passes = metric(coordinator, "spec_verify_passes_total")
        accepted = metric(coordinator, "spec_accepted_drafts_total")
    # A tree goes on past a mistake, where a chain stops.
    assert accepted / passes > (5 if kind is TreeOracleDrafter else 3)


DEALT = {
    "width": [1, 4, 16],
    "prefill_chunk": [7, 33, 128, 600],
    "threads": [1, 2, 3],
    "isa": kernel_sets.available(),
    "wrong_every": [1, 3, 1000],
}


@pytest.mark.parametrize(
    "cell",
    [
        *grid({"family": CACHE_FAMILIES, "form": FORMATS, "tp": [1, 2, 3]}, DEALT),
        *(
            pytest.param(*cell.values, id=cell.id, marks=pytest.mark.full)
            for cell in grid({"family": PLAIN_FAMILIES}, DEALT | {"form": FORMATS, "tp": [2, 3]})
        ),
    ],
)
def test_the_grid(folder_of, plain, cell):
    options = dict(cell)
    family, form, period = options.pop("family"), options.pop("form"), options.pop("wrong_every")
    expected = plain(family, form)
    oracle = TreeOracleDrafter(sequences(expected), lambda position: position % period == 0)
    options |= FORMATS[form] | {"draft": "lookup", "oracle": oracle}
    with replica(folder_of(family, form), **options) as coordinator:
        assert answers(run_requests(coordinator, REQUESTS)) == answers(expected)


def test_ranks_without_heads(published, plain, family):
    with replica(published(family), tp=5) as coordinator:
        assert answers(run_requests(coordinator, REQUESTS[1:2])) == answers(plain(family)[1:2])


@pytest.mark.parametrize("family", sampled(CACHE_FAMILIES, "qwen3_5_moe"))
def test_ranks_without_shared_memory(published, plain, family):
    with replica(published(family), tp=2, transport="gloo") as coordinator:
        assert answers(run_requests(coordinator, REQUESTS[1:2])) == answers(plain(family)[1:2])


@pytest.mark.parametrize("prefix_cache", sampled([True, False], True))
def test_preemption(published, plain, family, prefix_cache):
    requests = [replace(REQUESTS[1], id=name, cache_salt=name) for name in "abcd"]
    sizes = {"context_length": 128, "kv_cache_tokens": 176, "prefix_cache": prefix_cache}
    oracle = OracleDrafter(sequences(plain(family)), lambda position: position % 4 == 0)
    with replica(published(family), draft="lookup", width=5, oracle=oracle, **sizes) as coordinator:
        assert answers(run_requests(coordinator, requests)) == answers(plain(family)[1:2]) * 4
        assert metric(coordinator, "preemptions_total") > 0


def test_cache_hits(published, plain, family):
    """Recurrent state is kept at a prompt's last page, an answer's, and where prompts part."""
    first = make_request("first", random_prompt(490, 3), 45)
    (answer,) = plain(family, requests=(first,))
    requests = (
        first,
        replace(first, id="again"),
        make_request("next turn", (*first.prompt_ids, *answer.token_ids, 1, 2), 5),
        make_request("parts", (*first.prompt_ids[:460], *random_prompt(40, 4)), 5),
        make_request("parts too", (*first.prompt_ids[:460], *random_prompt(40, 5)), 5),
    )
    oracle = TreeOracleDrafter(sequences([answer], [first]), lambda position: position % 3 == 0)
    with replica(published(family), draft="lookup", width=8, oracle=oracle) as coordinator:
        outputs = [run_requests(coordinator, [request])[0] for request in requests]
    assert answers(outputs) == answers(plain(family, requests=requests))
    recurs = open_checkpoint(str(published(family))).stack.is_recurrent
    hits = [0, 480, 528, 0, 448] if recurs else [0, 480, 528, 448, 448]
    assert [output.finish.cached_tokens for output in outputs] == hits


def test_a_large_chunk_loses_no_snapshot_of_recurrent_state(published):
    stem = random_prompt(70, 0)
    request = make_request("parts", stem + random_prompt(330, 1), 1)
    with replica(published("qwen3_5"), prefill_chunk=512) as coordinator:
        run_requests(coordinator, [make_request("first", stem + random_prompt(40, 2), 1)])
        outputs = [run_requests(coordinator, [request])[0] for _ in range(2)]
    assert [output.finish.cached_tokens for output in outputs] == [0, 384]


def test_a_row_has_the_same_logits_whether_or_not_the_rows_before_it_are_outputs(published, family):
    """Rows that are not outputs stop at the last layer's cache."""
    request, rows = make_request(0, random_prompt(70, 0), 3), []
    with replica(published(family), prefix_cache=False, prefill_chunk=50, tp=2) as coordinator:
        whole = coordinator._ranks.ranks[0].target._batch
        last = whole.followers[0].__self__
        whole.followers.append(lambda _: rows.append((last.to_cache.rows.get(), last.rows.get())))
        (skipping,) = run_requests(coordinator, [replace(request, width=0)])
        (scoring,) = run_requests(coordinator, [replace(request, width=0, prompt_logprobs=0)])
    assert rows == [(50, 0), (20, 1), (0, 1), (0, 1), (0, 50), (0, 20), (0, 1), (0, 1)]
    assert skipping.trace == scoring.trace


def test_equal_prompts_in_one_batch_are_prefilled_once(published, plain, family):
    requests = [replace(REQUESTS[2], id=name) for name in "abc"]
    with replica(published(family), prefill_chunk=50) as coordinator:
        outputs = run_requests(coordinator, requests)
    assert answers(outputs) == answers(plain(family)[2:]) * 3
    assert [output.finish.cached_tokens for output in outputs] == [0, 224, 224]


@pytest.mark.parametrize("family", ["muse_glimmer", "dots3_note", "deepseek_v4"])
def test_windows_give_their_old_pages_back(published, family):
    with replica(published(family), max_running_requests=1, prefill_chunk=32) as coordinator:
        coordinator.send([make_request("long", random_prompt(900, 0), 40)])
        used = []
        while not coordinator.idle:
            coordinator.run_round()
            assert coordinator.audit() == []
            used.append({kind: pool.used for kind, pool in coordinator.pools.items()})
    assert max(each["target"] for each in used) == 59
    assert max(each["window"] for each in used) <= 3
    assert coordinator.pools["window"].size < 20


@pytest.mark.parametrize(
    "family",
    sampled(
        ["qwen3_moe", "muse_glimmer", "dots3_note", "deepseek_v4"], "muse_glimmer", "deepseek_v4"
    ),
)
@pytest.mark.parametrize("drafter", ["self", "model"])
def test_a_family_drafts_for_itself(published, plain, family, drafter):
    folder = published(family)
    with replica(
        folder, draft=drafter if drafter == "self" else str(folder), draft_quantize="int8", width=4
    ) as coordinator:
        assert answers(run_requests(coordinator, REQUESTS)) == answers(plain(family))
        assert metric(coordinator, "spec_accept_length") > 2


def test_a_drafter_that_routes_by_token_takes_ids_beyond_its_table(published, tmp_path):
    target, requests = save_tiny(tmp_path, vocab_size=40000), [make_request(0, (39999, 300, 1), 6)]
    with replica(target) as coordinator:
        expected = run_requests(coordinator, requests)
    with replica(target, draft=str(published("deepseek_v4")), width=3) as coordinator:
        assert answers(run_requests(coordinator, requests)) == answers(expected)
