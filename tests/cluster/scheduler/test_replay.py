"""Requests that go on after ids which an earlier run emitted."""

import itertools
import random
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from tests.support.coordinator import (
    Output,
    make_coordinator,
    make_request,
    metric,
    pools_of,
    run_requests,
)
from tests.support.fake_ranks import FakeRanks, plain_tokens, scripted_model
from tests.support.ranks import LocalRanks
from tests.support.tiny import EOS_ID, save_tiny, save_tiny_dflash
from tests.support.tiny_chains import CHAINS, tiny_chain
from truedraft_cluster.scheduler.output_processor import REPLAY_TOKENS
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams

LIMITS = Limits(256, sequences=4, width=4, prefill_tokens=24, pages=16, request_width=8)
LONG = Limits(8192, sequences=4, width=4, prefill_tokens=8192, pages=1024)
GRAMMARS = [
    LLMatcher.grammar_from_regex(regex) for regex in ("(ab|ba|é|世){3,9} [0-9]{2}", "[a-c]{3}-x+")
]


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


@pytest.fixture(scope="module")
def plain(checkpoints):
    limits = replace(LIMITS, width=0)
    with LocalRanks(checkpoints["self"], None, limits) as ranks:
        yield make_coordinator(ranks, limits, has_drafter=False, eos=[EOS_ID], prefix_cache=False)


def resumed(request, whole, cut):
    digests = tuple(position.digest for position in whole.trace[:cut])
    return replace(request, emitted=whole.token_ids[:cut], emitted_digests=digests)


def random_request(rng, name, plain):
    favoured = rng.sample([*b"abc \xc3\xa9\xe4\xb8\x96", EOS_ID], 6)
    sampling = SamplingParams(
        temperature=rng.choice([0.0, 0.7, 2.0]),
        seed=rng.getrandbits(48),
        top_k=rng.choice([0, 0, 5]),
        presence_penalty=rng.choice([0.0, 2.0]),
        frequency_penalty=rng.choice([0.0, 0.7]),
        repetition_penalty=rng.choice([1.0, 1.0, 1.5]),
        logit_bias=tuple((token, rng.choice([4.0, 6.0])) for token in favoured),
    )
    max_tokens = rng.choice([1, 2, rng.randint(3, 40), rng.randint(20, 60)])
    request = make_request(
        name,
        rng.choices(b"ab", k=rng.randint(1, 50)),
        max_tokens,
        sampling=sampling,
        trace=rng.random() < 0.8,
        min_tokens=rng.choice([0, rng.randint(0, max_tokens)]),
        logprobs=rng.choice([None, 2]),
        prompt_logprobs=rng.choice([None, 1]),
        grammar=rng.choice([None, None, None, *GRAMMARS]),
    )
    (output,) = run_requests(plain, [request])
    start = rng.randrange(len(output.text) + 1)
    stop = output.text[start : start + rng.randint(1, 5)] + rng.choice(["", "~"])
    stop_token_ids = frozenset(rng.choices(output.token_ids, k=rng.random() < 0.2))
    return replace(request, stop=(stop,) if stop else (), stop_token_ids=stop_token_ids)


def assert_goes_on(output, whole, cut):
    first, *rest = output.updates
    pieces = whole.joined("pieces")[:cut]
    assert (first.replayed, first.finish, first.error) == (True, None, None)
    assert (first.token_ids, first.pieces) == (whole.token_ids[:cut], pieces)
    assert not any(update.replayed for update in rest)
    assert output.answer[:-3] == whole.answer[:-3]
    assert output.joined("logprobs") == whole.joined("logprobs")[cut:]
    assert (output.trace, output.joined("prompt_logprobs")) == (whole.trace[cut:], ())
    spec, new_tokens = output.finish.spec, len(whole.token_ids) - cut
    assert spec.accept_length == (new_tokens / spec.verify_ct if spec.verify_ct else 0)


@pytest.mark.parametrize("drafter", ["none", "lookup", "self", "model", "dflash", *CHAINS])
def test_the_rest_is_that_of_the_undisturbed_run(checkpoints, plain, drafter):
    rng = random.Random(drafter)
    requests = [random_request(rng, name, plain) for name in range(16)]
    wholes = run_requests(plain, requests)
    limits = replace(LIMITS, width=0) if drafter == "none" else LIMITS
    spec = {"drafts_itself": True, "draft_quantize": "int4"} if drafter == "self" else {}
    with LocalRanks(checkpoints["self"], checkpoints.get(drafter), limits, **spec) as ranks:
        coordinator = make_coordinator(
            ranks,
            limits,
            looks_up=drafter == "lookup",
            eos=[EOS_ID],
            **pools_of(drafter),
        )
        for _ in ("cold", "partly cached"):
            cuts = [rng.randint(1, len(whole.token_ids)) for whole in wholes]
            outputs = run_requests(coordinator, list(map(resumed, requests, wholes, cuts)))
            for output, whole, cut in zip(outputs, wholes, cuts, strict=True):
                assert_goes_on(output, whole, cut)
        assert len(ranks.ranks[0].grammars) == 0


@pytest.mark.parametrize("max_tokens", [2, 9], ids=["at the end", "midway"])
def test_ids_that_the_grammar_forbids_fail_alone(plain, max_tokens):
    good = make_request("good", b"ab", max_tokens, trace=False, grammar=GRAMMARS[1])
    requests = [replace(good, emitted=tuple(b"ab")), replace(good, id="bad", emitted=tuple(b"az"))]
    served, failed = run_requests(plain, requests)
    assert served.finish and served.text.startswith("ab")
    assert failed.updates[0].replayed and "grammar" in failed.error


def fake(limits=LIMITS, *model, **options):
    return make_coordinator(FakeRanks(limits, *model), limits, has_drafter=True, **options)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": 3}, "ends after 3 of the 4 ids"),
        ({"stop": ("ab",)}, "ends after 2 of the 4 ids"),
        ({"stop_token_ids": frozenset(b"a")}, "ends after 1 of the 4 ids"),
        ({"trace": True, "emitted_digests": (b"x",)}, "1 digests for the 4 ids"),
        ({"max_tokens": 999}, "more than the replica can hold"),
    ],
)
def test_ids_that_cannot_be_its_output_fail_alone(fields, cause):
    good = make_request("good", [1], 9, trace=False)
    bad = replace(good, id="bad", emitted=tuple(b"abcd"), **fields)
    failed, served = run_requests(fake(), [bad, good])
    assert [update.replayed for update in failed.updates] == [True, False]
    assert cause in failed.error and served.token_ids == plain_tokens(good)


def test_figures_cover_only_what_is_new():
    coordinator = fake(clock=itertools.count().__next__)
    request = make_request("a", range(20), 40)
    (whole,) = run_requests(coordinator, [request])
    (output,) = run_requests(coordinator, [resumed(request, whole, 29)])
    finish = output.finish
    assert (finish.cached_tokens, finish.completion_tokens) == (20, 40)
    assert (finish.spec.verify_ct, finish.spec.num_correct_drafts) == (2, 8)
    assert finish.ttft_seconds > 0 and finish.decode_seconds > 0
    assert metric(coordinator, "generation_tokens_total") == 40 + 11
    assert metric(coordinator, "prompt_tokens_total") == 20
    assert metric(coordinator, "cached_prompt_tokens_total") == 0
    assert metric(coordinator, "time_to_first_token_seconds_count") == 1


def test_a_long_replay_is_spread_over_rounds_in_which_others_go_on():
    coordinator = fake(LONG)
    emitted = (97,) * (3 * REPLAY_TOKENS + 100)
    long = make_request("long", [1], len(emitted), trace=False, emitted=emitted)
    coordinator.send([long, make_request("short", [2], 99, trace=False, emitted=(97,))])
    rounds = [{update.request_id for update in coordinator.run_round()} for _ in range(4)]
    assert rounds == [{"short"}] * 3 + [{"short", "long"}]


def test_an_abort_during_the_replay_follows_it_with_the_text_held_back():
    coordinator = fake(LONG)
    emitted = (97,) * REPLAY_TOKENS + (98,)
    request = make_request("a", [1], 4000, trace=False, emitted=emitted, stop=("bc",))
    coordinator.send([request], [request.id])
    output = Output(coordinator.run_round() + coordinator.run_round())
    assert [update.text for update in output.updates] == ["a" * REPLAY_TOKENS, "b"]
    assert (output.finish.reason, output.finish.completion_tokens) == ("abort", len(emitted))
    assert coordinator.idle


def test_it_keeps_its_place_before_later_arrivals():
    limits = replace(LIMITS, sequences=1)
    coordinator = fake(limits, scripted_model(1, b"abcdefgh"), clock=itertools.count().__next__)
    later = make_request("later", [1], 4, trace=False)
    coordinator.send([replace(later, id="resumed", emitted=(97,)), later])
    assert [update.request_id for update in coordinator.run_round()] == ["resumed"] * 2
