"""Request options and the prefix cache on real ranks, against plain runs without a cache."""

import math
from dataclasses import replace
from functools import cache

import pytest
from llguidance import LLMatcher

from tests.support.coordinator import make_coordinator, make_request, metric, pools_of, run_requests
from tests.support.oracle import OracleDrafter
from tests.support.ranks import LocalRanks
from tests.support.simulated import costs_of
from tests.support.tiny import EOS_ID, save_tiny, save_tiny_dflash
from tests.support.tiny_chains import CHAINS, tiny_chain
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams

LIMITS = Limits(256, sequences=4, width=4, prefill_tokens=48, pages=16, request_width=8)
PRINTABLE = tuple((token, 30.0) for token in range(33, 127))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    target = save_tiny(root / "self")
    folders = {
        "self": target,
        "model": save_tiny(root / "model", rms_norm_eps=0.1),
        "dflash": save_tiny_dflash(root / "dflash", target),
    }
    chains = {kind: tiny_chain(kind, root / kind, target) for kind in CHAINS}
    return chains | {name: open_checkpoint(str(folder)) for name, folder in folders.items()}


class Replica:
    """Keeps the drafts of each pass, with the drafter's confidence in its first drafts."""

    def __init__(self, ranks, drafter):
        self.ranks, self.drafter, self.drafts = ranks, drafter, []
        (self.rank,) = ranks.ranks
        propose = self.rank.drafter.propose

        def propose_and_keep(search):
            propose(search)
            for tree, draft in zip(search.trees, search.drafts(), strict=True):
                if tree.step.width:
                    self.drafts.append((draft, tree.root.choices))

        self.rank.drafter.propose = propose_and_keep

    def coordinator(self, **options):
        return make_coordinator(
            self.ranks,
            self.ranks.limits,
            looks_up=self.drafter == "lookup",
            **pools_of(self.drafter),
            **options,
        )

    def spoil_free_pages(self, coordinator):
        owner = getattr(self.rank.drafter, "runner", self.rank.drafter)
        for kind, pool in coordinator.pools.items():
            pools = (self.rank.target if kind == "target" else owner).cache.pools
            free = [pool.allocate() for _ in range(pool.available - pool.cached)]
            for pages in pools:
                pages[:, free] = math.nan
            if kind == "draft" and self.drafter in CHAINS:
                owner.waiting[free] = math.nan
            for page in free:
                pool.free(page)


@pytest.fixture(scope="module", params=["none", "lookup", "self", "model", "dflash", *CHAINS])
def replica(request, checkpoints):
    drafter = request.param
    limits = replace(LIMITS, width=0) if drafter == "none" else LIMITS
    spec = {"drafts_itself": True, "draft_quantize": "int4"} if drafter == "self" else {}
    with LocalRanks(checkpoints["self"], checkpoints.get(drafter), limits, **spec) as ranks:
        yield Replica(ranks, drafter)


@pytest.fixture(scope="module")
def plain(checkpoints):
    @cache
    def answer(request, eos=()):
        options = {"has_drafter": False, "eos": eos, "prefix_cache": False}
        coordinator = make_coordinator(ranks, ranks.limits, **options)
        return run_requests(coordinator, [replace(request, width=0)])[0]

    with LocalRanks(checkpoints["self"], None, replace(LIMITS, width=0)) as ranks:
        yield answer


@pytest.fixture(scope="module")
def with_oracle(checkpoints, plain):
    """Runs a request whose drafts are right unless `is_wrong(position)`, and checks its answer."""

    def run(request, is_wrong, unstopped=None, eos=()):
        known = request.prompt_ids + plain(unstopped or request, eos).token_ids
        ranks.use_drafter(lambda: OracleDrafter({request.sampling.seed: known}, is_wrong))
        coordinator = make_coordinator(ranks, LIMITS, has_drafter=False, eos=eos)
        (output,) = run_requests(coordinator, [request])
        assert output.answer == plain(request, eos).answer
        return output

    with LocalRanks(checkpoints["self"], None, LIMITS) as ranks:
        yield run


def prompt_of(tokens, stem=0):
    return [(7 * position + stem) % 256 for position in range(tokens)]


@pytest.mark.parametrize("boundary", [None, 7], ids=["in one block", "over two blocks"])
def test_a_stop_string_in_accepted_drafts_cuts_everything(plain, with_oracle, boundary):
    sampling = SamplingParams(temperature=1.0, seed=3, logit_bias=PRINTABLE)
    whole = make_request("a", prompt_of(5), 12, sampling=sampling, logprobs=2, width=5)
    text = plain(whole).text
    request = replace(whole, stop=(text[2:4],))
    output = with_oracle(request, lambda position: position == boundary, unstopped=whole)
    assert (output.text, output.finish.completion_tokens) == (text[:2], 4)
    assert output.joined("logprobs") == plain(whole).joined("logprobs")[:4]
    assert output.finish.spec.verify_ct == (2 if boundary else 1)


@pytest.mark.parametrize("wrong_every", [1, 3, 100])
def test_min_tokens_and_penalties_advance_a_token_at_a_time(with_oracle, wrong_every):
    sampling = SamplingParams(frequency_penalty=2.0, logit_bias=((EOS_ID, 100.0), (65, 12.0)))
    request = make_request("a", prompt_of(5), 20, sampling=sampling, min_tokens=6)
    output = with_oracle(request, lambda position: position % wrong_every == 0, eos=(EOS_ID,))
    assert (output.token_ids.index(EOS_ID), output.finish.matched_stop) == (6, EOS_ID)


def test_accepted_corrected_and_bonus_tokens_all_have_plain_s_logprobs(with_oracle):
    request = make_request("a", prompt_of(5), 20, temperature=0.8, logprobs=3)
    output = with_oracle(request, lambda position: position % 7 == 0)
    logprobs = output.joined("logprobs")
    assert tuple(entry.token for entry in logprobs) == output.token_ids and len(logprobs) == 20
    assert all(entry.logprob < 0 and len(entry.top) == 3 for entry in logprobs)
    histogram = output.finish.spec.correct_drafts_histogram
    assert histogram[LIMITS.width] and sum(histogram[: LIMITS.width])


@pytest.mark.parametrize("prompt_tokens", [200, 193])
def test_a_warm_prompt_gives_the_same_logits_drafts_and_acceptance(replica, plain, prompt_tokens):
    request = make_request("a", prompt_of(prompt_tokens), 24, temperature=0.8)
    coordinator, runs = replica.coordinator(), []
    for cached_tokens in (0, 192):
        replica.spoil_free_pages(coordinator)
        replica.drafts.clear()
        (output,) = run_requests(coordinator, [request])
        assert output.answer == plain(request).answer
        assert output.finish.cached_tokens == cached_tokens
        runs.append((list(replica.drafts), output.finish.spec))
    assert runs[0] == runs[1]
    if replica.drafter not in ("none", "lookup"):
        assert all(draft.tokens and choices for draft, choices in replica.drafts)


@pytest.mark.parametrize("own_tokens", [1, 20])
def test_prompts_that_part_at_a_page_s_edge_get_the_drafts_of_a_cold_run(replica, own_tokens):
    first = make_request("first", prompt_of(40), 4)
    second = make_request("second", prompt_of(32) + prompt_of(own_tokens, stem=1), 8)
    runs = []
    for earlier, cached_tokens in [([], 0), ([first], 32)]:
        coordinator = replica.coordinator()
        run_requests(coordinator, earlier)
        replica.spoil_free_pages(coordinator)
        replica.drafts.clear()
        (output,) = run_requests(coordinator, [second])
        assert output.finish.cached_tokens == cached_tokens
        runs.append((list(replica.drafts), output.answer))
    assert runs[0] == runs[1]


def test_a_follower_reuses_committed_tokens_and_no_rejected_draft(replica, plain):
    first = make_request("first", prompt_of(14), 20)
    coordinator = replica.coordinator()
    (output,) = run_requests(coordinator, [first])
    tokens = first.prompt_ids + output.token_ids
    for length, cached_tokens in [(17, 16), (34, 32)]:
        replica.spoil_free_pages(coordinator)
        follower = make_request("follower", tokens[:length], 10)
        (followed,) = run_requests(coordinator, [follower])
        assert followed.answer == plain(follower).answer
        assert followed.finish.cached_tokens == cached_tokens


@pytest.mark.parametrize("adapts", [False, True], ids=["fixed", "auto"])
def test_eviction_and_preemption_change_no_bit(replica, plain, adapts):
    requests = [
        make_request(
            seed,
            prompt_of(50 + 9 * seed, stem=seed % 3),
            40,
            sampling=SamplingParams(0.8, seed, top_p=0.9, repetition_penalty=1 + seed % 2 / 4),
            prompt_logprobs=1 if seed == 4 else None,
            width=0 if seed == 1 else None,
        )
        for seed in range(7)
    ]
    coordinator = replica.coordinator(clock=lambda: 0.0)
    if adapts:
        coordinator.adapt(costs_of(lambda rows: 1 + rows / 200, lambda rows: 0.01))
    outputs = run_requests(coordinator, requests)
    assert [output.answer for output in outputs] == [plain(r).answer for r in requests]
    assert metric(coordinator, "preemptions_total") > 0
    assert metric(coordinator, "cached_prompt_tokens_total") > 0


def test_a_right_prediction_is_accepted_under_any_drafter(replica, plain):
    request = make_request("a", prompt_of(9), 30, temperature=1.0)
    predicted = replace(request, prediction=plain(request).token_ids)
    (output,) = run_requests(replica.coordinator(), [predicted])
    assert output.answer == plain(request).answer
    assert output.finish.spec.accept_rate > 0.9 and output.finish.spec.verify_ct <= 7


def test_grammars_constrain_fail_alone_and_are_released(replica, plain):
    grammar = LLMatcher.grammar_from_regex("[a-c]{3}-[0-9]{2}")
    good = make_request("good", prompt_of(9), 20, temperature=1.0, grammar=grammar)
    bad = replace(good, id="bad", grammar=LLMatcher.grammar_from_regex("("))
    served, failed = run_requests(replica.coordinator(eos=[EOS_ID]), [good, bad])
    assert served.answer == plain(good, (EOS_ID,)).answer
    assert (len(served.text), served.text[3], served.finish.reason) == (6, "-", "stop")
    assert "does not compile" in failed.error
    assert len(replica.rank.grammars) == 0
