"""Penalties, biases and filters, against transformers' processors and OpenAI's formula."""

import math
import random
from array import array

import pytest
import torch
from transformers import (
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.workers.ops.harness import blank, contents, holding, make_ops, normal, run, same_bytes
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.operands import TOP_LOGITS_WIDTH, LogitsParams, LogitsTable
from truedraft_workers.protocol.plan import MAX_TOP_LOGPROBS, CacheState, Step
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS, SamplingParams
from truedraft_workers.sampling.logits_processor import LogitsProcessor, RawRow

VOCABULARIES = [3, 257, 49152]


def process(ops, logits, sampling, prompt=(0,), output=(), drafts=(), allowed=None, **fields):
    """Every row gets the same options."""
    seen = (*prompt, *output)
    fields |= {"prompt_length": len(prompt), "seen": array("i", seen).tobytes()}
    step = Step(seen, len(seen), CacheState((), 0), None, True, 0, sampling, **fields)
    params = LogitsProcessor(step).row(0, drafts, allowed, logits.shape[1]).params
    return apply(ops, logits, params)


def apply(ops, logits, params):
    table, out = LogitsTable(len(logits) + 1), blank(*logits.shape)
    for row in range(len(logits)):
        table[row] = params
    run(ops, "process_logits", holding(logits), table, out)
    return contents(out)


def top_logits(ops, logits):
    out = blank(len(logits), TOP_LOGITS_WIDTH)
    run(ops, "top_logits", holding(logits), out)
    return contents(out)


def kept_by_transformers(logits, sampling, slack=0.0):
    """In float64. `slack` moves the two thresholds, in favour of keeping if it is positive."""
    warpers = [TemperatureLogitsWarper(sampling.temperature)]
    if sampling.top_k:
        warpers.append(TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        warpers.append(TopPLogitsWarper(sampling.top_p + slack))
    if sampling.min_p:
        warpers.append(MinPLogitsWarper(min(1.0, sampling.min_p * (1 - slack))))
    scores = logits.double()
    for warper in warpers:
        scores = warper(None, scores)
    return scores.isfinite()


def mask_of(tokens, columns):
    return sum(1 << token for token in set(tokens)).to_bytes(-(-columns // 32) * 4, "little")


FILTERS = [
    *({"top_k": k} for k in (1, 2, 50, 256, 5000)),
    *({"top_p": p} for p in (0.01, 0.5, 0.9, 0.999)),
    *({"min_p": p} for p in (1e-4, 0.05, 0.5, 1.0)),
    {"top_k": 20, "top_p": 0.8},
    {"top_p": 0.95, "min_p": 0.02},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.1},
]


@pytest.mark.parametrize("options", FILTERS, ids=str)
@pytest.mark.parametrize("columns", VOCABULARIES)
def test_filters_keep_what_transformers_keeps(ops, columns, options):
    logits = normal(3, columns, seed=columns) * torch.tensor([[0.3], [2.0], [6.0]])
    for temperature in (0.3, 1.0, 2.5):
        sampling = SamplingParams(temperature, **options)
        scores = process(ops, logits, sampling)
        kept = scores.isfinite()
        # A token may fall on a threshold more closely than fp32 can tell.
        assert (kept >= kept_by_transformers(logits, sampling, -1e-5)).all()
        assert (kept <= kept_by_transformers(logits, sampling, 1e-5)).all()
        assert torch.equal(scores[kept], logits[kept])


def test_ties_at_a_cut_go_to_the_lower_ids(ops):
    logits = torch.zeros(1, 1000)
    logits[0, 700] = 1e-6
    for sampling in (SamplingParams(1.0, top_k=4), SamplingParams(1.0, top_p=0.0035)):
        kept = process(ops, logits, sampling)[0].isfinite()
        assert kept.nonzero().ravel().tolist() == [0, 1, 2, 700]


@pytest.mark.parametrize("name", sorted(SAMPLING_OPTIONS.keys() - {"temperature"}))
def test_any_option_calls_for_processing_but_greedy_decoding_skips_filters(name):
    option = SAMPLING_OPTIONS[name]
    greedy, sampled = (SamplingParams(each, **{name: option.example}) for each in (0.0, 1.0))
    assert sampled.changes_logits and not SamplingParams(1.0).changes_logits
    assert greedy.changes_logits == (option.role != "filter")
    assert sampled.penalizes == (option.role == "penalty")


@pytest.mark.parametrize("name", sorted(SAMPLING_OPTIONS.keys() - {"temperature"}))
def test_any_option_alone_changes_the_logits(ops, name):
    """The self-test then holds the GPU kernel to the same result."""
    logits = normal(1, 257, seed=1) * 3
    sampling = SamplingParams(1.0, **{name: SAMPLING_OPTIONS[name].example})
    assert not torch.equal(process(ops, logits, sampling, output=(5, 5, 9)), logits)


def test_a_drafter_s_top_k_replaces_the_filters_and_keeps_the_penalties(ops):
    sampling = SamplingParams(top_k=1, top_p=0.1, min_p=0.9, presence_penalty=2.0)
    params = LogitsParams(sampling, array("i", [0]).tobytes()).with_only_top_k(2)
    scores = apply(ops, torch.tensor([[3.0, 2.5, 2.0, 0.0]]), params)
    assert scores.tolist() == [[-math.inf, 2.5, 2.0, -math.inf]]


@pytest.mark.parametrize("temperature", [1e-6, 100.0])
@pytest.mark.parametrize("options", [{"top_p": 1e-300}, {"top_p": 0.0}, {"min_p": 1.0}], ids=str)
def test_the_best_token_always_stays(ops, temperature, options):
    logits = normal(2, 257, seed=1) * 30
    kept = process(ops, logits, SamplingParams(temperature, **options)).isfinite()
    assert torch.equal(kept, logits == logits.amax(1, keepdim=True))


@pytest.mark.parametrize("penalty", [0.5, 1.05, 1.8])
def test_repetition_penalty_equals_transformers(ops, penalty):
    logits, seen = normal(1, 257, seed=2), [5, 9, 5, 200, 256, 0, 9, 9, 31]
    expected = RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([seen]), logits)
    sampling = SamplingParams(repetition_penalty=penalty)
    assert same_bytes(process(ops, logits, sampling, seen[:4], seen[4:7], seen[7:]), expected)


@pytest.mark.parametrize(("presence", "frequency"), [(0.7, 0.0), (0.0, 0.3), (-2.0, 2.0)])
def test_presence_and_frequency_follow_openai_s_formula_over_the_output(ops, presence, frequency):
    logits, output = normal(1, 257, seed=3), [9, 9, 4, 9, 256, 4, 77]
    counts = torch.tensor(output).bincount().float()
    expected = logits - counts * frequency - (counts > 0).float() * presence
    sampling = SamplingParams(presence_penalty=presence, frequency_penalty=frequency)
    assert same_bytes(process(ops, logits, sampling, [1, 9, 1], output[:5], output[5:]), expected)


def test_logit_bias_equals_transformers(ops):
    logits, biases = normal(1, 257, seed=4), ((1, -100.0), (256, 0.37), (17, 100.0))
    processor = SequenceBiasLogitsProcessor([[[token], bias] for token, bias in biases])
    expected = processor(torch.tensor([[0]]), logits)
    assert same_bytes(process(ops, logits, SamplingParams(logit_bias=biases)), expected)


@pytest.mark.parametrize("generated", [0, 2, 3, 4])
def test_min_tokens_equals_transformers(ops, generated):
    logits, tokens = normal(1, 257, seed=5), [7] * (2 + generated)
    expected = MinNewTokensLengthLogitsProcessor(2, 3, [256, 40])(torch.tensor([tokens]), logits)
    stops = {"stop_ids": frozenset({256, 40}), "stops_from": 5}
    assert same_bytes(
        process(ops, logits, SamplingParams(), tokens[:2], (), tokens[2:], **stops), expected
    )


@pytest.mark.parametrize(("allowed", "left"), [([3, 256], [3]), ([256], [256])])
def test_min_tokens_gives_way_to_a_grammar_that_has_ended(ops, allowed, left):
    stops = {"stop_ids": frozenset({256}), "stops_from": 5}
    scores = process(
        ops, torch.zeros(1, 257), SamplingParams(), allowed=mask_of(allowed, 257), **stops
    )
    assert scores[0].isfinite().nonzero().ravel().tolist() == left


def test_options_apply_in_the_stated_order(ops):
    logits, output, allowed = normal(1, 257, seed=6) * 2, [*range(0, 257, 3)] * 2, range(1, 257, 2)
    biases = tuple((token, 1.5) for token in range(0, 257, 9))
    penalties = {"repetition_penalty": 1.5, "presence_penalty": -1.0, "frequency_penalty": 0.25}
    sampling = SamplingParams(0.8, top_k=30, top_p=0.9, min_p=0.03, logit_bias=biases, **penalties)
    expected = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([[1, *output]]), logits)
    expected[0, ::3] = expected[0, ::3] - 0.5 + 1.0
    expected[0, ::9] += 1.5
    expected[0, ::2] = -math.inf
    expected[~kept_by_transformers(expected, sampling)] = -math.inf
    scores = process(ops, logits, sampling, [1], output, allowed=mask_of(allowed, 257))
    assert same_bytes(scores, expected)
    assert 1 < scores.isfinite().sum() < 30


def test_ids_beyond_a_drafter_s_vocabulary_are_ignored(ops):
    logits = normal(1, 40, seed=7)
    sampling = SamplingParams(repetition_penalty=2.0, logit_bias=((40, 1.0),))
    assert same_bytes(process(ops, logits, sampling, [40], [45]), logits)


@pytest.mark.parametrize("columns", VOCABULARIES)
def test_logprobs_are_the_log_softmax_of_the_logits(ops, columns):
    logits = normal(3, columns, seed=8) * torch.tensor([[0.1], [3.0], [40.0]])
    for row, ranked in zip(logits, top_logits(ops, logits).tolist(), strict=True):
        expected = row.double().log_softmax(0)
        values, ids = expected.topk(min(columns, MAX_TOP_LOGPROBS))
        own = RawRow(row.numpy(), ranked).logprob(1, MAX_TOP_LOGPROBS)
        assert own.logprob == pytest.approx(float(expected[1]), abs=2e-6, rel=2e-7)
        assert [token for token, _ in own.top] == ids.tolist()
        assert [value for _, value in own.top] == pytest.approx(values.tolist(), abs=2e-6, rel=2e-7)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_that_is_not_finite_has_no_logprobs(ops, bad):
    logits = normal(1, 3000, seed=9)
    logits[0, 2000] = bad
    assert not RawRow(logits[0].numpy(), top_logits(ops, logits)[0].tolist()).is_finite


@pytest.mark.parametrize("kernel_set", kernel_sets.available())
def test_every_kernel_set_and_thread_count_gives_the_same_bytes(kernel_set):
    ops, portable = make_ops(kernel_set, threads=3), make_ops(kernel_sets.PORTABLE)
    rng = random.Random(0)
    logits = normal(5, 5003, seed=10) * 3
    seen = rng.choices(range(5003), k=400)
    assert same_bytes(top_logits(ops, logits), top_logits(portable, logits))
    for options in FILTERS:
        penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.1, "presence_penalty": 0.2}
        allowed = mask_of(rng.choices(range(5003), k=4000), 5003)
        sampling = SamplingParams(0.9, **options, **penalties)
        arguments = logits, sampling, seen[:50], seen[50:], (), allowed
        assert same_bytes(process(ops, *arguments), process(portable, *arguments))
