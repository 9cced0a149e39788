"""The adaptive search on made-up costs. Tokens are letters, and a table stands for the network."""

from dataclasses import replace

import pytest

from tests.support.cost_models import cost_model
from truedraft_workers.protocol.cost_model import (
    FIRST_CHOICE,
    FIRST_CHOICE_RATE,
    PRIORS,
    Curve,
    lookup_bucket,
)
from truedraft_workers.protocol.plan import CacheState, Step
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.sampling.sampler import Pick
from truedraft_workers.spec_decode.adaptive_search import AdaptiveSearch
from truedraft_workers.spec_decode.tree import ANCHOR

SURE = {"a": 1.0}
# Chances of about 0.56 and 0.42, and of 0.26 for each token below.
FORKED = {"": {"a": 0.55, "b": 0.45}, "a": dict.fromkeys("cdef", 0.25)}
REPEATING = "abcdefghijklmnopqrstuvwxyz" * 2


def step(width=8, history="", end=100, **fields):
    return Step(
        (0,),
        end,
        CacheState((), end - 1),
        None,
        True,
        width,
        SamplingParams(),
        False,
        history,
        **fields,
    )


def picks(shares):
    return [Pick(ord(letter), share) for letter, share in shares.items()]


def spelled(node):
    return spelled(node.parent) + chr(node.token) if node.parent else ""


def ask(search, *networks, chains=True):
    """Answers from each step's `network(path)`. Returns the paths that each pass asked about."""
    passes = []
    while wanted := search.next_pass(chains=chains):
        passes.append([spelled(node) for nodes in wanted.values() for node in nodes])
        for tree, nodes in wanted.items():
            for node in nodes:
                assert node.parent in (None, tree.root, *tree.fed)
                tree.fed += [node] * (node is not tree.root)
                network = networks[search.trees.index(tree)]
                search.offer(tree, node, picks(network(spelled(node)) or {}))
    return passes


def draft_paths(search):
    """For each step, the path to each draft that is to be verified."""
    steps = []
    for draft in search.drafts():
        paths = []
        for token, parent in zip(draft.tokens, draft.parents, strict=True):
            paths.append(("" if parent == ANCHOR else paths[parent]) + chr(token))
        steps.append(paths)
    return steps


def always(shares):
    return lambda path: shares


@pytest.mark.parametrize(
    ("row", "width", "expected"),
    [
        (0.001, 1, ["a"]),
        (0.001, 2, ["a", "b"]),
        (0.001, 3, ["a", "ac", "b"]),
        (0.2, 8, ["a", "b"]),
        (0.5, 8, ["a"]),
        (0.9, 8, []),
    ],
)
def test_a_likely_second_choice_comes_before_a_doubtful_deep_draft(row, width, expected):
    search = AdaptiveSearch([step(width)], cost_model(row))
    ask(search, FORKED.get)
    assert draft_paths(search) == [expected]


def test_rows_go_to_the_request_with_the_best_drafts():
    # Two committed rows and four drafts are free, and any further row is dear.
    model = cost_model(0.0)
    costs = replace(model.costs, verify=Curve((1, 6, 7), (1.0, 1.0, 3.0)))
    search = AdaptiveSearch([step(), step(history=REPEATING)], replace(model, costs=costs))
    search.offer(search.trees[0], search.trees[0].root, picks(FORKED[""]))
    assert draft_paths(search) == [[], ["a", "ab", "abc", "abcd"]]


def test_a_prefill_that_fills_the_pass_leaves_no_rows_for_drafts():
    model = cost_model(0.0)
    model = replace(model, costs=replace(model.costs, verify=Curve((1, 16, 17), (1, 1, 3))))
    prefill = replace(step(0), target=CacheState((), 0), samples=False)
    assert len(draft_paths(AdaptiveSearch([step(history=REPEATING)], model))[0]) == 8
    assert draft_paths(AdaptiveSearch([step(history=REPEATING), prefill], model)) == [[], []]


def test_a_long_context_makes_a_row_dearer():
    steps = [step(history=REPEATING, end=end) for end in (100, 8000, 20_000)]
    counts = [
        len(paths) for paths in draft_paths(AdaptiveSearch(steps, cost_model(0.0, row_key=1e-4)))
    ]
    assert counts == [8, 3, 0]


def test_the_drafter_goes_on_while_it_is_sure_and_stops_when_it_is_not():
    search = AdaptiveSearch([step(16)], cost_model(0.1, 0.3))
    doubtful = dict.fromkeys("wxyz", 0.02)
    passes = ask(search, lambda path: SURE if len(path) < 3 else doubtful)
    assert passes == [[""], ["a"], ["aa"], ["aaa"]]
    assert draft_paths(search) == [["a", "aa", "aaa"]]


def test_one_pass_takes_several_branches_further():
    assert ask(AdaptiveSearch([step()], cost_model(0.2, 0.05)), FORKED.get) == [[""], ["a", "b"]]


def test_a_pass_too_dear_for_one_request_pays_for_several():
    assert ask(AdaptiveSearch([step()], cost_model(0.0, 1.0)), always(SURE)) == []
    assert ask(AdaptiveSearch([step(1)] * 2, cost_model(0.0, 1.0)), *[always(SURE)] * 2)[0] == [
        "",
        "",
    ]


def test_the_drafter_is_not_asked_what_lookup_already_knows():
    search = AdaptiveSearch([step(4, REPEATING)], cost_model(0.01, 0.3))
    assert ask(search, always(SURE)) == []
    assert draft_paths(search) == [["a", "ab", "abc", "abcd"]]


@pytest.mark.parametrize(("row_cost", "asks"), [(0.001, False), (0.2, True)])
def test_the_drafter_gives_a_second_opinion_on_a_guess_if_rows_are_dear(row_cost, asks):
    """The guess is a stop id, so that there is nothing past it to gain."""
    search = AdaptiveSearch([step(stop_ids={ord("a")})], cost_model(row_cost, 0.3))
    search.trees[0].root.child(ord("a")).acceptance_rate = 0.7
    assert bool(ask(search, always(SURE))) == asks


def test_nothing_is_drafted_at_or_past_a_stop_id():
    stop_ids = frozenset({ord("c")})
    search = AdaptiveSearch([step(history=REPEATING, stop_ids=stop_ids)], cost_model(0.001))
    assert draft_paths(search) == [["a", "ab"]]
    search = AdaptiveSearch([step(stop_ids=stop_ids)], cost_model(0.001))
    assert ask(search, lambda path: {"abcd"[len(path)]: 1.0}) == [[""], ["a"], ["ab"]]
    assert draft_paths(search) == [["a", "ab"]]


@pytest.mark.parametrize("history", ["", "a" * 52])
@pytest.mark.parametrize("shares", [SURE, {"a": 0.5, "b": 0.3, "c": 0.2}])
def test_neither_drafts_nor_the_drafter_s_slots_exceed_the_width(history, shares):
    widths = [0, 1, 2, 7, 31]
    search = AdaptiveSearch([step(width, history) for width in widths], cost_model(0.0))
    ask(search, *[always(shares)] * len(widths))
    counts = [len(paths) for paths in draft_paths(search)]
    assert counts[:3] == widths[:3] and 2 < counts[3] <= 7 < counts[4] <= 31
    assert all(len(tree.fed) <= tree.step.width for tree in search.trees)


@pytest.mark.parametrize(
    ("lags", "explore", "tried"),
    [((9, 3), False, None), ((9, 3), True, 1), ((5000, 6000), True, 0)],
)
def test_exploring_is_one_pass_for_the_least_lagging_request(lags, explore, tried):
    search = AdaptiveSearch([step(), step()], cost_model(0.0, 10.0, 1.0, explore=explore))
    for tree, lag in zip(search.trees, lags, strict=True):
        tree.lag = lag
    assert ask(search, *[always(SURE)] * 2) == ([] if tried is None else [[""]])
    assert draft_paths(search) == [["a"] * (index == tried) for index in range(2)]
    assert search.explored == explore


@pytest.mark.parametrize(
    ("chains", "pass_cost", "passes"),
    [(True, 0.5, [["", "a"]]), (False, 0.5, []), (False, 0.2, [[""], ["a"]])],
)
def test_what_lies_past_a_known_draft_must_repay_every_pass_on_the_way(chains, pass_cost, passes):
    search = AdaptiveSearch([step(2)], cost_model(0.001, pass_cost))
    search.trees[0].root.child(ord("a"))
    assert ask(search, always(SURE), chains=chains)[: len(passes) or None] == passes


def test_a_pass_that_pays_is_not_exploration():
    search = AdaptiveSearch([step()], cost_model(0.0, 0.1, explore=True))
    assert ask(search, always(SURE))
    assert not search.explored


def test_blocks_go_to_the_requests_that_lookup_leaves_in_doubt():
    steps = [step(history=REPEATING), step(3), step(0), step(20)]
    search = AdaptiveSearch(steps, cost_model(0.01, 0.1, 0.05))
    assert search.block_sizes(15) == {search.trees[1]: 3, search.trees[3]: 15}
    assert AdaptiveSearch(steps, cost_model(0.01, 10.0)).block_sizes(15) == {}


def test_the_target_s_tokens_settle_even_the_drafts_that_were_not_verified():
    search = AdaptiveSearch([step(1)], cost_model(0.001))
    ask(search, FORKED.get)
    assert draft_paths(search) == [["a"]]
    (tree,) = search.trees
    a, b = tree.root.children.values()
    assert a.bucket != b.bucket
    assert search.observations(tree, [ord("b")]) == (
        (a.bucket, 0),
        (b.bucket, 1),
        (FIRST_CHOICE, 0),
    )
    right = search.observations(tree, [ord("a"), ord("z")])
    assert right[:4] == (
        (a.bucket, 1),
        (b.bucket, 0),
        (FIRST_CHOICE, 1),
        (FIRST_CHOICE_RATE, a.acceptance_rate),
    )
    assert len(right) > 4 and not any(came_true for _, came_true in right[4:])


def test_learned_acceptance_rates_replace_the_priors():
    acceptance_rates = list(PRIORS)
    acceptance_rates[lookup_bucket(26)] = 0.05
    assert draft_paths(AdaptiveSearch([step(1, REPEATING)], cost_model(0.1))) == [["a"]]
    assert draft_paths(
        AdaptiveSearch(
            [step(1, REPEATING)], cost_model(0.1, acceptance_rates=tuple(acceptance_rates))
        )
    ) == [[]]
