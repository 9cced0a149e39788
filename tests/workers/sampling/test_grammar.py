"""llguidance's budgets run out at the same token, whatever else the ranks do or have done."""

import threading
from concurrent.futures import Future
from dataclasses import replace

import pytest
from llguidance import LLMatcher, LLParserLimits

from tests.support.coordinator import make_coordinator, make_request, run_requests
from tests.support.cost_models import COST_MODELS
from tests.support.ranks import LocalRanks
from tests.support.tiny import EOS_ID
from truedraft_workers.protocol.plan import CacheState, Plan, Step
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.sampling import grammar as store

LIMITS = Limits(context_length=256, sequences=8, width=6, prefill_tokens=24, pages=128)
# Nearly every letter leads to a lexer state that is new.
PATTERN = "Q[a-d]*a[a-d]{40}e"
GRAMMAR = LLMatcher.grammar_from_regex(PATTERN)
NO_END = ((ord("e"), -100.0),)
REQUESTS = [
    make_request(
        seed, [1], 200, sampling=SamplingParams(1.0, seed, logit_bias=NO_END), grammar=GRAMMAR
    )
    for seed in range(3)
]
FREE = make_request("free", [2], 20)


@pytest.fixture(scope="module", autouse=True)
def small_budget():
    with pytest.MonkeyPatch.context() as patch:
        limits = LLParserLimits(max_lexer_states=150, verbose_errors=False)
        patch.setattr("truedraft_workers.utils.llguidance._LIMITS", limits)
        yield


@pytest.fixture(scope="module")
def target(tiny):
    return tiny("qwen3", num_hidden_layers=2)


@pytest.fixture(scope="module")
def stranger(tiny):
    return tiny("llama", seed=1, num_hidden_layers=1)


class Unordered:
    """Ranks that compile all grammars at once, and each take them in another order."""

    def __init__(self, ranks, count, cost_model):
        self._ranks, self._count, self._cost_model = ranks, count, cost_model
        self._asked = {}

    def prepare_grammar(self, *arguments):
        prepared = self._asked[arguments] = Future()
        if len(self._asked) == self._count:
            calls = [
                rank.prepare_grammar(*arguments)
                for index, rank in enumerate(self._ranks.ranks)
                for arguments in sorted(self._asked, reverse=bool(index))
            ]
            assert {call.result() for call in calls} == {None}
            for each in self._asked.values():
                each.set_result(None)
        return prepared

    def run(self, plan):
        return self._ranks.run(replace(plan, cost_model=self._cost_model))


def run(ranks, requests, has_drafter=False, cost_model=None):
    runner = Unordered(ranks, sum(bool(request.grammar) for request in requests), cost_model)
    coordinator = make_coordinator(runner, ranks.limits, has_drafter=has_drafter, eos=[EOS_ID])
    return [(each.token_ids, each.error) for each in run_requests(coordinator, requests)]


@pytest.fixture(scope="module")
def plain(target):
    """Each on ranks that have never seen a grammar."""
    answers = []
    for request in (*REQUESTS, FREE):
        with LocalRanks(target, None, replace(LIMITS, width=0)) as ranks:
            answers += run(ranks, [request])
    for tokens, error in answers[:-1]:
        assert len(tokens) > 20 and "too complex" in error
    assert answers[-1][1] is None
    return answers


@pytest.mark.parametrize(
    ("tp", "costs"), [(1, None), pytest.param(2, None, marks=pytest.mark.full), (2, "deep")]
)
def test_neither_wrong_drafts_nor_other_requests_use_up_a_budget(
    target, stranger, plain, tp, costs
):
    cost_model = COST_MODELS[costs][0] if costs else None
    with LocalRanks(target, stranger, LIMITS, tp) as ranks:
        for _ in range(2):
            assert run(ranks, [*REQUESTS, FREE], True, cost_model) == plain


def test_a_resumed_grammar_has_spent_what_decoding_had(target, plain):
    request, (tokens, error) = REQUESTS[0], plain[0]
    with LocalRanks(target, None, LIMITS) as ranks:
        for count in (1, 12, len(tokens)):
            assert ranks.prepare_grammar("key", GRAMMAR, tokens[:count]).result() is None
            sequence, result = (*request.prompt_ids, *tokens[:count]), None
            while not (result and result.error):
                length = result.target_length if result else 0
                end = min(len(sequence), length + LIMITS.prefill_tokens)
                state, samples = CacheState(tuple(range(16)), length), end == len(sequence)
                step = Step(sequence[length:end], end, state, None, samples, 0, request.sampling)
                (result,) = ranks.run(Plan((replace(step, grammar="key"),))).steps
                sequence += result.tokens
            assert (sequence[1:-1], result.error) == (tokens, error)


@pytest.mark.parametrize("token", [ord("z"), EOS_ID, -1, 10**6])
def test_an_emitted_token_that_the_grammar_forbids_is_an_error(target, token):
    with LocalRanks(target, None, LIMITS) as ranks:
        error = ranks.prepare_grammar("key", GRAMMAR, (*b"Qa", token)).result()
        assert error == f"the grammar forbids emitted token {token}, at index 2"
        assert len(ranks.ranks[0].grammars) == 0


def test_drafts_go_without_masks_once_their_own_budget_is_spent(target):
    with LocalRanks(target, None, LIMITS) as ranks:
        ranks.prepare_grammar("key", GRAMMAR, b"Q")
        grammar = ranks.ranks[0].grammars.get("key")
    assert not grammar.allows(tuple(b"a"), ord("z"))
    for number in range(256):
        grammar.mask_after(tuple(b"ab"[number >> bit & 1] for bit in range(8)))
    grammar.commit(ord("b"))
    assert grammar.mask_after(tuple(b"a")) is None
    assert grammar.allows(tuple(b"a"), ord("z"))
    assert [token for token in range(256) if grammar.allows((), token)] == [*b"abcd"]


def test_many_requests_with_a_slow_grammar_do_not_hold_up_another(target, monkeypatch):
    compile_grammar, go_on = store.new_matcher, threading.Event()

    def slowly(vocabulary, grammar):
        assert grammar != GRAMMAR or go_on.wait(30)
        return compile_grammar(vocabulary, grammar)

    monkeypatch.setattr(store, "new_matcher", slowly)
    with LocalRanks(target, None, LIMITS) as ranks:
        (rank,) = ranks.ranks
        slow = [rank.prepare_grammar(str(n), GRAMMAR) for n in range(2 * store._COMPILING_THREADS)]
        try:
            quick = LLMatcher.grammar_from_regex("quick")
            assert rank.prepare_grammar("quick", quick).result(20) is None
        finally:
            go_on.set()
        assert {call.result() for call in slow} == {None}
