"""MTP and EAGLE-3 draft the same at a position, to the bit, however a request came there."""

from dataclasses import replace

import pytest
from llguidance import LLMatcher

from tests.support.coordinator import make_coordinator, make_request, metric, pools_of, run_requests
from tests.support.decoding import random_prompt
from tests.support.drafts import nodes_below
from tests.support.ranks import LocalRanks
from tests.support.tiny import EOS_ID, save_tiny
from tests.support.tiny_chains import CHAINS, tiny_chain
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams

LIMITS = Limits(128, sequences=8, width=3, prefill_tokens=24, pages=24)
# The noise that they share makes a random drafter agree with its target now and then.
REQUESTS = [
    make_request(seed, random_prompt(10 + seed, seed), 50, temperature=4.0, seed=seed)
    for seed in range(4)
]


class Replica:
    """Keeps the drafter's choices after each root, by seed and position."""

    def __init__(self, ranks, kind):
        self._ranks, self._kind = ranks, kind
        self.choices, self.trees, self.rounds = {}, [], []
        drafter = ranks.ranks[0].drafter
        propose = drafter.propose

        def propose_and_keep(search):
            propose(search)
            self.rounds.append((len(search.trees), len(search.passes)))
            self.trees += search.trees
            for tree in (tree for tree in search.trees if tree.root.choices is not None):
                self.choices[tree.step.sampling.seed, tree.step.end] = tree.root.choices

        drafter.propose = propose_and_keep

    def coordinator(self, limits=LIMITS, **options):
        self.choices, self.trees, self.rounds = {}, [], []
        return make_coordinator(self._ranks, limits, **pools_of(self._kind), **options)


@pytest.fixture(scope="module", params=CHAINS)
def replica(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    target = save_tiny(root / "target")
    draft = tiny_chain(request.param, root / "draft", target)
    with LocalRanks(open_checkpoint(str(target)), draft, LIMITS, draft_quantize="int8") as ranks:
        yield Replica(ranks, request.param)


@pytest.fixture(scope="module")
def outputs(replica):
    return run_requests(replica.coordinator(), REQUESTS)


@pytest.fixture(scope="module")
def cold(replica, outputs):
    """The choices at every position, each just after a prefill of all the text before it."""
    requests = [
        replace(
            request,
            id=f"{request.id} {cut}",
            prompt_ids=request.prompt_ids + output.token_ids[:cut],
            max_tokens=3,
        )
        for request, output in zip(REQUESTS, outputs, strict=True)
        for cut in range(request.max_tokens - 2)
    ]
    run_requests(replica.coordinator(prefix_cache=False), requests)
    return replica.choices


def assert_as_cold(replica, cold):
    assert len(replica.choices) > 5 and all(replica.choices.values())
    assert replica.choices == {place: cold[place] for place in replica.choices}


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_after_a_preemption(replica, cold, prefix_cache):
    coordinator = replica.coordinator(replace(LIMITS, pages=8), prefix_cache=prefix_cache)
    run_requests(coordinator, REQUESTS)
    assert metric(coordinator, "preemptions_total") > 0
    assert metric(coordinator, "spec_accepted_drafts_total") > 20
    assert_as_cold(replica, cold)


@pytest.mark.parametrize("cut", [1, 7, 22, 23, 24])
def test_when_resumed_cold_and_from_pages_that_rounds_of_drafts_filled(replica, cold, outputs, cut):
    resumed = replace(REQUESTS[0], trace=False, emitted=outputs[0].token_ids[:cut])
    coordinator = replica.coordinator()
    for _ in ("cold", "cached"):
        replica.choices.clear()
        (output,) = run_requests(coordinator, [resumed])
        assert output.token_ids == outputs[0].token_ids
        assert_as_cold(replica, cold)


def test_after_a_crowd_left_no_room_for_drafts(replica, cold):
    coordinator = replica.coordinator(replace(LIMITS, round_drafts=3))
    coordinator.send(REQUESTS[:1])
    for _ in range(3):
        coordinator.run_round()
    before = len(replica.choices)
    run_requests(coordinator, [make_request(n, [n], 20, seed=9) for n in range(10, 17)])
    _prefill, *crowded = (passes for running, passes in replica.rounds if running == 8)
    assert crowded == [0] * 19
    assert 0 < before < len(replica.choices)
    assert_as_cold(replica, cold)


def test_drafts_follow_the_grammar_and_go_on_past_what_it_forces(replica):
    grammar = LLMatcher.grammar_from_regex("([a-f]-){12}")
    request = make_request("a", [1, 2], 30, temperature=8.0, grammar=grammar)
    (output,) = run_requests(replica.coordinator(eos=[EOS_ID]), [request])
    assert output.finish.spec.accept_length > 2
    nodes = [node for tree in replica.trees for node, _ in nodes_below(tree.root) if node.choices]
    assert {choice.token for node in nodes for choice in node.choices} <= {*b"abcdef-", EOS_ID}
    assert any(node.parent and node.parent.is_forced for node in nodes)


def test_drafts_follow_the_request_s_biases_and_penalties(replica):
    biases = tuple((token, 100.0 - 7 * rank) for rank, token in enumerate(b"acdef"))
    sampling = SamplingParams(frequency_penalty=2.0, logit_bias=biases)
    (output,) = run_requests(replica.coordinator(), [make_request("a", [1], 30, sampling=sampling)])
    assert len(set(output.token_ids)) > 2
    drafted_tokens = {node.token for tree in replica.trees for node in tree.fed}
    assert len(drafted_tokens) > 2 and drafted_tokens <= set(b"acdef")
