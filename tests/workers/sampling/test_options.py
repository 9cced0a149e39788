"""Each option gives what plain decoding gives, at any TP size, and drafters follow it too."""

import re
from dataclasses import replace

import pytest
import torch
from llguidance import LLMatcher

from tests.support.coordinator import make_coordinator, make_request, run_requests
from tests.support.cost_models import COST_MODELS
from tests.support.decoding import random_prompt
from tests.support.grid import grid
from tests.support.logits import load_reference
from tests.support.ranks import LocalRanks
from tests.support.tiny import EOS_ID
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams

LIMITS = Limits(context_length=256, sequences=8, width=6, prefill_tokens=24, pages=64)
PLAIN = replace(LIMITS, width=0, prefill_tokens=256)
PATTERN = r'\{"name": "[a-z]{3,6}", "favourite_number": [0-9]{2}\}'
GRAMMAR = LLMatcher.grammar_from_regex(PATTERN)
PENALTIES = {"presence_penalty": 1.5, "frequency_penalty": 0.5, "repetition_penalty": 1.4}
# Four tokens are far ahead of the rest, so that penalties decide among them.
FAVOURITES = ((97, 9.0), (98, 9.0), (99, 9.0), (200, 9.0))

OPTIONS = {
    "top_k": {"sampling": SamplingParams(3.0, 1, top_k=3)},
    "top_p": {"sampling": SamplingParams(3.0, 2, top_p=0.4)},
    "min_p": {"sampling": SamplingParams(3.0, 3, min_p=0.4)},
    "penalties": {"sampling": SamplingParams(logit_bias=FAVOURITES, **PENALTIES)},
    "min_tokens": {"sampling": SamplingParams(logit_bias=((EOS_ID, 100.0),)), "min_tokens": 9},
    "grammar": {"grammar": GRAMMAR},
    "logprobs": {"sampling": SamplingParams(1.0, 4), "logprobs": 3, "prompt_logprobs": 2},
    "everything": {
        "sampling": SamplingParams(1.5, 5, top_k=20, top_p=0.9, min_p=0.01, **PENALTIES),
        "grammar": GRAMMAR,
        "min_tokens": 60,
        "logprobs": 20,
    },
}
REQUESTS = [
    make_request(name, random_prompt(30 + index, index), 60, **fields)
    for index, (name, fields) in enumerate(OPTIONS.items())
]


class WithCostModels:
    """Ranks whose rounds take some cost models in turn."""

    def __init__(self, ranks, costs):
        self.prepare_grammar = ranks.prepare_grammar
        self._ranks, self._market, self._rounds = ranks, costs, 0

    def run(self, plan):
        self._rounds += 1
        return self._ranks.run(
            replace(plan, cost_model=self._market[self._rounds % len(self._market)])
        )


def run(ranks, requests, costs=None, has_drafter=False, **options):
    runner = WithCostModels(ranks, COST_MODELS[costs]) if costs else ranks
    coordinator = make_coordinator(
        runner, ranks.limits, has_drafter=has_drafter, eos=[EOS_ID], prefix_cache=False, **options
    )
    return run_requests(coordinator, requests)


@pytest.fixture(scope="module")
def target(tiny):
    return tiny("qwen3", num_hidden_layers=2)


@pytest.fixture(scope="module")
def plain_ranks(target):
    with LocalRanks(target, None, PLAIN) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def plain(plain_ranks):
    return {request.id: run(plain_ranks, [request])[0] for request in REQUESTS}


def test_each_option_changes_the_answer(plain_ranks, plain):
    for request in REQUESTS:
        sampling = SamplingParams(request.sampling.temperature, request.sampling.seed)
        if request.id in ("penalties", "min_tokens"):
            sampling = replace(sampling, logit_bias=request.sampling.logit_bias)
        bare = make_request("bare", request.prompt_ids, request.max_tokens, sampling=sampling)
        same = run(plain_ranks, [bare])[0].token_ids == plain[request.id].token_ids
        assert same == (request.id == "logprobs"), request.id
    assert plain["min_tokens"].token_ids.index(EOS_ID) == 9
    for name in ("grammar", "everything"):
        assert re.fullmatch(PATTERN, plain[name].text)
        assert plain[name].finish.reason == "stop"


@pytest.mark.parametrize(
    "cell",
    grid(
        {
            "drafter": ["twin", "stranger", "padded", "dflash", "self", "lookup"],
            "tp": [1, 2, 3],
            "costs": [None, "deep", "changing"],
        },
        {"transport": ["shm", "shm", "gloo"], "threads": [1, 2]},
    ),
)
def test_options_give_what_plain_decoding_gives(tiny, tiny_dflash, target, plain, cell):
    name, costs = cell["drafter"], cell["costs"]
    draft = {
        "twin": lambda: target,
        "self": lambda: target,
        "stranger": lambda: tiny("llama", seed=1, num_hidden_layers=1),
        "padded": lambda: tiny("llama", seed=2, num_hidden_layers=1, vocab_size=300),
        "dflash": lambda: tiny_dflash(target),
        "lookup": lambda: None,
    }[name]()
    settings = {"transport": cell["transport"], "threads": cell["threads"]}
    with LocalRanks(
        target, draft, LIMITS, cell["tp"], drafts_itself=name == "self", **settings
    ) as ranks:
        has_pool = name not in ("self", "lookup")
        outputs = run(ranks, REQUESTS, costs, has_pool, looks_up=bool(costs) or not draft)
    for request, output in zip(REQUESTS, outputs, strict=True):
        assert output.answer == plain[request.id].answer, request.id
        if request.grammar:
            assert output.finish.spec.num_correct_drafts > 5
        # Only acceptance shows whether the drafter was given the same options.
        if name in ("twin", "self") and not costs and output.finish.reason == "length":
            assert output.finish.spec.accept_rate == 1, request.id


@pytest.mark.parametrize("name", ["min_tokens", "grammar", "everything"])
def test_a_drafter_follows_the_grammar_and_min_tokens(target, plain, name):
    (request,) = (request for request in REQUESTS if request.id == name)
    with LocalRanks(target, target, LIMITS) as ranks:
        (output,) = run(ranks, [request], has_drafter=True)
    assert output.finish.spec.verify_ct == -(-(len(output.token_ids) - 1) // (LIMITS.width + 1))


def test_a_block_drafter_follows_the_options(target, tiny_dflash):
    # With two tokens far ahead and a high penalty, the output alternates, whatever the model says.
    sampling = SamplingParams(frequency_penalty=40.0, logit_bias=((7, 9000.0), (8, 8980.0)))
    with LocalRanks(target, tiny_dflash(target), LIMITS) as ranks:
        request = make_request(0, [1, 2], 22, sampling=sampling)
        (output,) = run(ranks, [request], has_drafter=True)
    assert output.token_ids == (7, 8) * 11
    assert output.finish.spec.accept_rate == 1


@pytest.mark.parametrize("costs", [None, "deep"])
def test_forced_tokens_are_drafted_without_a_drafter(target, costs):
    text = "The quick brown fox jumps."
    request = make_request(0, [1, 2], 60, grammar=LLMatcher.grammar_from_regex(re.escape(text)))
    with LocalRanks(target, None, replace(LIMITS, width=31)) as ranks:
        (output,) = run(ranks, [request], costs)
    assert (output.text, output.finish.spec.verify_ct) == (text, 1)


@pytest.mark.parametrize("costs", [None, "deep"])
@pytest.mark.parametrize("drafter", [False, True])
def test_a_prediction_is_drafted_from_also_after_it_goes_wrong(
    tiny, target, plain_ranks, drafter, costs
):
    request = make_request(0, random_prompt(40, 0), 60, temperature=3.0, ignore_eos=True)
    (plain,) = run(plain_ranks, [request])
    tokens = plain.token_ids
    request = replace(request, prediction=(*tokens[:25], 1, 2, 3, *tokens[27:]))
    draft = tiny("llama", seed=1, num_hidden_layers=1) if drafter else None
    with LocalRanks(target, draft, LIMITS) as ranks:
        (output,) = run(ranks, [request], costs, drafter)
    assert output.answer == plain.answer
    assert output.finish.spec.num_correct_drafts >= 40


def test_logprobs_agree_with_transformers(target):
    request = make_request(0, random_prompt(50, 0), 10, temperature=1.0, logprobs=5)
    request = replace(request, prompt_logprobs=5)
    with LocalRanks(target, None, LIMITS, dtype="float32") as ranks:
        (output,) = run(ranks, [request])
    tokens = [*request.prompt_ids, *output.token_ids]
    expected = load_reference(target.folder)(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)
    entries = output.joined("prompt_logprobs") + output.joined("logprobs")
    assert [entry.token for entry in entries] == tokens[1:]
    for entry, row in zip(entries, expected, strict=True):
        assert entry.logprob == pytest.approx(float(row[entry.token]), abs=1e-4)
        assert [token for token, _ in entry.top] == row.topk(5).indices.tolist()


def test_a_grammar_that_does_not_compile_fails_alone(plain_ranks, plain):
    bad = make_request("bad", [1], 5, grammar="start: /[/")
    failed, fine = run(plain_ranks, [bad, REQUESTS[0]])
    assert "does not compile" in failed.error
    assert fine.answer == plain[REQUESTS[0].id].answer
