"""Block drafters under a real coordinator: request options, lookup and the prefix cache."""

from dataclasses import replace

import pytest
from llguidance import LLMatcher

from tests.support.coordinator import make_coordinator, make_request, run_requests
from tests.support.decoding import random_prompt
from tests.support.drafts import nodes_below
from tests.support.inprocess import inprocess_server
from tests.support.ranks import LocalRanks
from tests.support.tiny import EOS_ID
from tests.support.tiny_blocks import Glimmer, Speculators, ZLab, dflash2, sliding
from tests.support.tiny_chains import some_ids
from tests.workers.sampling.test_options import LIMITS, PLAIN, REQUESTS, run
from truedraft_workers.protocol.sampling_params import SamplingParams

KINDS = {
    "reduced dflash": lambda target: Speculators(target, "DFlash", draft_vocab_size=230),
    "dspark": lambda target: Speculators(
        target, "DSpark", sliding(8), draft_vocab_size=230, markov_rank=24
    ),
    "dflash2": lambda target: ZLab(target, dflash2(top_k=8), is_causal=False, **sliding(8)),
    "glimmer": lambda target: Glimmer(target, sliding_window=8),
}
KEPT_IDS = some_ids(257, 230).tolist()


@pytest.fixture(scope="module")
def target(tiny):
    return tiny("qwen3")


@pytest.fixture(scope="module")
def plain(target):
    with LocalRanks(target, None, PLAIN) as ranks:
        return [output.answer for output in run(ranks, REQUESTS)]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(kind, marks=() if kind in ("dspark", "dflash2") else pytest.mark.full)
        for kind in KINDS
    ],
)
def draft(request, target, tmp_path_factory):
    return KINDS[request.param](target).checkpoint(tmp_path_factory.mktemp("block"))


@pytest.fixture(scope="module")
def ranks(target, draft):
    """`ranks.trees` collects the first rank's."""
    limits = replace(LIMITS, width=draft.most_drafts)
    with LocalRanks(target, draft, limits, 2, draft_quantize="int8") as ranks:
        drafter, ranks.trees = ranks.ranks[0].drafter, []

        def propose_and_keep(search):
            type(drafter).propose(drafter, search)
            ranks.trees += search.trees

        drafter.propose = propose_and_keep
        yield ranks


def choices_in(ranks):
    """Takes the collected trees, and gives the network's choices by position and drafts."""
    trees, ranks.trees = ranks.trees, []
    nodes = [(tree, node) for tree in trees for node, _ in nodes_below(tree.root)]
    return {(tree.step.end, node.drafts): node.choices for tree, node in nodes if node.choices}


@pytest.mark.parametrize("costs", [pytest.param(None, marks=pytest.mark.full), "changing"])
def test_options_give_what_plain_decoding_gives(ranks, plain, costs):
    outputs = run(ranks, REQUESTS, costs, has_drafter=True, lockstep=True, looks_up=bool(costs))
    assert [output.answer for output in outputs] == plain


def test_drafts_follow_biases_and_penalties(ranks):
    # With two tokens far ahead and a high penalty, the output alternates, whatever the model says.
    first, second = KEPT_IDS[100], KEPT_IDS[200]
    sampling = SamplingParams(
        frequency_penalty=200.0, logit_bias=((first, 9000.0), (second, 8900.0))
    )
    request = make_request(0, [1, 2], 22, sampling=sampling)

    (output,) = run(ranks, [request], has_drafter=True, lockstep=True)

    assert output.token_ids == (first, second) * 11
    assert output.finish.spec.accept_rate == 1


def test_drafts_follow_the_grammar_and_go_on_past_what_it_forces(ranks):
    assert ord("-") not in KEPT_IDS, "the reduced heads must lack the forced token"
    grammar = LLMatcher.grammar_from_regex("([a-f]-){12}")
    ranks.trees.clear()

    request = make_request(0, [1, 2], 30, temperature=8.0, grammar=grammar)
    (output,) = run(ranks, [request], has_drafter=True, lockstep=True)

    assert output.finish.spec.accept_length > 2
    choices = choices_in(ranks)
    assert {pick.token for each in choices.values() for pick in each} <= {*b"abcdef-", EOS_ID}
    after_a_dash = [each for (_, path), each in choices.items() if path[-1:] == (ord("-"),)]
    assert sum(len(each) == 4 for each in after_a_dash) > 3


def test_a_cached_prefix_gives_the_same_drafts(ranks):
    coordinator = make_coordinator(ranks, ranks.limits, has_drafter=True, lockstep=True)
    request = make_request(0, random_prompt(50, 0), 12, temperature=8.0)
    ranks.trees.clear()

    (cold,), cold_choices = run_requests(coordinator, [request]), choices_in(ranks)
    (warm,), first_rows = run_requests(coordinator, [request]), ranks.trees[0].step.target.length

    assert first_rows == 48
    assert warm.answer == cold.answer
    assert choices_in(ranks) == cold_choices != {}


@pytest.mark.full
@pytest.mark.parametrize("width", [None, 16])
def test_a_server_gives_plain_decoding_s_output(target, draft, width):
    answers = []
    for options in ({}, {"draft_folder": draft.folder, "width": width, "tp": 2}):
        with inprocess_server(target.folder, **options) as served:
            settings = {"max_tokens": 40, "temperature": 8.0, "seed": 1, "ignore_eos": True}
            answers.append(served.client.generate("abc" * 12, **settings))
    assert answers[0].token_ids == answers[1].token_ids
