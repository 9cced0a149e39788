"""Models with recurrent layers as drafters. Output cannot show a wrong state, so logits do."""

import functools
import random
from dataclasses import replace
from itertools import cycle

import pytest
import torch

from tests.families.replicas import SIZES, answers, replica
from tests.support.coordinator import make_coordinator, make_request, metric, run_requests
from tests.support.cost_models import COST_MODELS
from tests.support.decoding import LIMITS, random_prompt
from tests.support.drafts import nodes_below
from tests.support.grid import grid, sampled
from tests.support.inprocess import ranks_of
from tests.support.published import save_published
from tests.support.ranks import LocalRanks
from tests.support.tiny_families import family_model, oracle_logits
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.engine import plan_engine
from truedraft_workers.layers.batch import Feed
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.protocol.plan import NO_SLOT, CacheState, Recurrence, pages_for
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.spec_decode.search import FixedSearch

FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4_exp", "lfm2", "lfm3")
# The noise that they share makes a random drafter agree with its target now and then.
REQUESTS = [
    make_request(seed, random_prompt(length, seed), 30, temperature=6.0, seed=seed)
    for seed, length in enumerate([1, 21, 50])
]


@pytest.fixture(scope="module")
def sibling(tmp_path_factory):
    @functools.cache
    def save(family):
        model = family_model(family, seed=1)
        return save_published(tmp_path_factory.mktemp("sibling"), family, model), model

    return save


class Watched:
    """Ranks that keep their drafter's logits, by seed, position and path."""

    def __init__(self, ranks, cost_models):
        self._ranks, self._cost_models = ranks, cycle(cost_models)
        self.asked, self.passes = [], []
        (rank,) = ranks.ranks
        runner, propose = rank.drafter.runner, rank.drafter.propose

        def propose_and_keep(search):
            offer, seen = search.offer, []

            def offer_and_keep(tree, node, choices):
                seen.append(len(search.passes))
                logits = runner.logits()[seen.count(seen[-1]) - 1].copy()
                self.asked.append((tree.step.sampling.seed, tree.step.end, node.drafts, logits))
                offer(tree, node, choices)

            search.offer = offer_and_keep
            propose(search)

        rank.drafter.propose = propose_and_keep

    def run(self, plan):
        result = self._ranks.run(replace(plan, cost_model=next(self._cost_models)))
        self.passes.append([rows for rows, _ in result.draft_passes])
        return result


def watch(target, draft, batches, cost_models, **options):
    """The drafter is unquantized, even if it is the target's own copy."""
    options = SIZES | {"draft": str(draft), "width": 6} | options
    spec = plan_engine(EngineOptions(str(target), **options))
    spec = replace(spec, options=replace(spec.options, draft_quantize="none"))
    with ranks_of(spec) as ranks:
        for pool in ranks.ranks[0].drafter.runner.cache.pools:
            pool.view(torch.uint8).fill_(255)
        watched = Watched(ranks, cost_models)
        coordinator = make_coordinator(watched, spec.limits, has_drafter=draft != "self")
        watched.outputs = [run_requests(coordinator, batch) for batch in batches]
        watched.preemptions = metric(coordinator, "preemptions_total")
    texts = {
        request.sampling.seed: (*request.prompt_ids, *output.token_ids)
        for batch, outputs in zip(batches, watched.outputs, strict=True)
        for request, output in zip(batch, outputs, strict=True)
    }
    watched.asked = [((*texts[seed][:end], *path), row) for seed, end, path, row in watched.asked]
    return watched


def assert_prefill_gives_the_same_bytes(folder, asked):
    assert asked
    with LocalRanks(open_checkpoint(str(folder)), None, LIMITS) as ranks:
        runner = ranks.ranks[0].target
        for tokens, logits in asked:
            pages = tuple(range(pages_for(len(tokens))))
            feed, state = Feed(), CacheState(pages, 0, recurrence=Recurrence(NO_SLOT, 0))
            feed.add_output(feed.resume(state, 0, tokens)[-1], SamplingParams(), 0)
            runner.run(feed)
            assert runner.logits().tobytes() == logits.tobytes(), len(tokens)


@pytest.mark.parametrize("search", ["chain", "changing"])
@pytest.mark.parametrize("drafter", ["sibling", "self"])
@pytest.mark.parametrize("family", sampled(FAMILIES, "qwen3_5"))
def test_every_draft_has_the_logits_of_a_prefill(published, sibling, family, drafter, search):
    folder = sibling(family)[0] if drafter == "sibling" else published(family)
    draft = folder if drafter == "sibling" else "self"
    watched = watch(published(family), draft, [REQUESTS], COST_MODELS.get(search, [None]))
    assert_prefill_gives_the_same_bytes(folder, watched.asked)


@pytest.mark.parametrize("drafter", ["sibling", "self"])
@pytest.mark.parametrize("family", sampled(FAMILIES, "qwen3_5", "lfm2"))
def test_so_has_every_node_of_a_tree_that_grows_at_random(
    published, sibling, monkeypatch, family, drafter
):
    generator = random.Random(0)

    def grow(tree):
        expanded = [node for node, _ in nodes_below(tree.root) if node.choices]
        if not expanded:
            return [tree.root]
        parents = generator.choices(expanded[-3:], k=generator.randint(1, 2))
        nodes = dict.fromkeys(each.child(generator.choice(each.choices).token) for each in parents)
        return [node for node in nodes if node.choices is None]

    def next_pass(search):
        trees = [tree for tree in search.trees if tree.step.width == 24 and len(search.passes) < 6]
        return {tree: nodes for tree in trees if (nodes := grow(tree))}

    monkeypatch.setattr(FixedSearch, "next_pass", next_pass)
    folder = sibling(family)[0] if drafter == "sibling" else published(family)
    draft = folder if drafter == "sibling" else "self"
    watched = watch(published(family), draft, [REQUESTS[:2]], [None], width=24)
    assert_prefill_gives_the_same_bytes(folder, watched.asked)


def test_a_sibling_s_logits_are_those_of_transformers(published, sibling):
    folder, model = sibling("qwen3_5")
    watched = watch(
        published("qwen3_5"), folder, [REQUESTS[1:2]], COST_MODELS["deep"], dtype="float32"
    )
    for tokens, logits in watched.asked[::20]:
        expected = oracle_logits(model, tokens)[-1]
        torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=0, atol=1e-3)


def test_a_chain_computes_each_draft_once(published):
    folder = published("qwen3_5")
    watched = watch(folder, folder, [REQUESTS[1:2]], [None])
    # The last draft and the target's token, then the root again with the first draft.
    assert watched.passes[2:5] == [[2, 2, 1, 1, 1, 1]] * 3


@pytest.mark.parametrize("search", ["chain", "changing"])
@pytest.mark.parametrize("agrees", [True, False])
def test_its_snapshots_are_right_in_the_prefix_cache(published, sibling, agrees, search):
    """The answer crosses the 512th position, where a snapshot is taken among the drafts."""
    target = published("qwen3_5")
    folder = target if agrees else sibling("qwen3_5")[0]
    first = make_request(0, random_prompt(500, 0), 24, temperature=6.0)
    with replica(target) as coordinator:
        (answer,) = run_requests(coordinator, [first])
    later = [
        make_request(seed, prompt, 4, temperature=6.0, seed=seed)
        for seed, prompt in [(1, first.prompt_ids), (2, (*first.prompt_ids, *answer.token_ids))]
    ]
    watched = watch(target, folder, [[first], later], COST_MODELS.get(search, [None]), width=7)
    assert [output.finish.cached_tokens for output in watched.outputs[1]] == [496, 512]
    assert_prefill_gives_the_same_bytes(folder, watched.asked[-8:])
    if search == "chain":
        assert max(max(rows, default=0) for rows in watched.passes[-4:]) < 32


def test_its_state_survives_preemption(published, sibling):
    folder = sibling("qwen3_5")[0]
    requests = [
        make_request(i, random_prompt(40, i), 30, temperature=6.0, seed=i) for i in range(4)
    ]
    sizes = {"context_length": 128, "kv_cache_tokens": 176}
    watched = watch(published("qwen3_5"), folder, [requests], [None], width=3, **sizes)
    assert watched.preemptions
    assert_prefill_gives_the_same_bytes(folder, watched.asked[::3])


@pytest.mark.parametrize(
    "cell",
    grid(
        {"family": FAMILIES, "drafter": ["sibling", "copy", "self"]},
        {
            "tp": [1, 2, 3],
            "width": [1, 4, 16, None],
            "prefill_chunk": [7, 128],
            "kv_dtype": ["auto", "int8"],
        },
    ),
)
def test_the_grid(published, sibling, cell):
    options = dict(cell)
    family, drafter = options.pop("family"), options.pop("drafter")
    target = published(family)
    draft = {"sibling": sibling(family)[0], "copy": target, "self": "self"}[drafter]
    with replica(target, kv_dtype=options["kv_dtype"]) as coordinator:
        expected = run_requests(coordinator, REQUESTS)
    with replica(target, draft=str(draft), **options) as coordinator:
        assert answers(run_requests(coordinator, REQUESTS)) == answers(expected)
        if options["width"]:
            assert metric(coordinator, "spec_accept_length") > (
                1.1 if drafter == "sibling" else 1.6
            )
