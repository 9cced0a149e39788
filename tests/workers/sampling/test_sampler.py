"""Tokens follow the target's distribution, whatever the drafter's is and however ids are split."""

import math
from collections import defaultdict

import numpy as np
import pytest
from scipy.stats import binomtest, chisquare

from tests.support.constant import constant_model
from tests.support.decoding import LIMITS, Job, decode
from tests.support.drafts import decode_trees
from tests.support.grid import sampled
from tests.support.oracle import OracleDrafter
from tests.support.ranks import LocalRanks
from truedraft_workers.protocol.plan import NO_TOKEN, CacheState, Plan, Step
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams

BATCH = 500
WIDE = Limits(context_length=16, sequences=BATCH, width=1, prefill_tokens=BATCH, pages=BATCH)
# Seeds are fixed, so a test passes or fails every time. A real bias gives far smaller values.
SIGNIFICANCE = 1e-3

PAIRS = {
    "three": np.array([[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]]),
    "ten": np.random.default_rng(0).dirichlet([2] * 10, size=2),
}


def one_round_each(ranks, samplings, width=0):
    """The tokens of a first round, for each way of sampling."""
    states = [CacheState((page,), 0) for page in range(BATCH)]
    tokens = []
    for first in range(0, len(samplings), BATCH):
        steps = [
            Step((0,), 1, state, state, samples=True, width=width, sampling=sampling)
            for state, sampling in zip(states, samplings[first:], strict=False)
        ]
        tokens += [result.tokens for result in ranks.run(Plan(tuple(steps))).steps]
    return tokens


def fits(tokens, p):
    counts = np.bincount(tokens, minlength=len(p))
    return chisquare(counts, p * len(tokens)).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("seeds", sampled([20_000, 100_000], 20_000))
@pytest.mark.parametrize("pair", sampled(PAIRS, "ten"))
def test_drafted_tokens_follow_the_target(tmp_path, pair, seeds):
    p, q = PAIRS[pair]
    target = constant_model(tmp_path / "p", np.log(p))
    draft = constant_model(tmp_path / "q", np.log(q))
    with LocalRanks(target, draft, WIDE) as ranks:
        rounds = one_round_each(
            ranks, [SamplingParams(1.0, seed) for seed in range(seeds)], width=1
        )
    bonuses = [tokens[1] for tokens in rounds if len(tokens) == 2]
    assert fits([tokens[0] for tokens in rounds], p)
    assert fits(bonuses, p)
    # The chance that the same Gumbel noise picks the same token from both.
    agreement = sum(1 / np.maximum(p / p[i], q / q[i]).sum() for i in range(len(p)))
    assert binomtest(len(bonuses), seeds, agreement).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("option", [{"min_p": 0.3}, {"top_p": 0.85}, {"top_k": 2}], ids=str)
def test_a_draft_that_a_filter_removes_is_never_accepted(tmp_path, option):
    target = constant_model(tmp_path, np.log([0.6, 0.3, 0.1]))
    with LocalRanks(target, None, WIDE) as ranks:
        ranks.use_drafter(lambda: OracleDrafter(defaultdict(lambda: (0, 2))))
        samplings = [SamplingParams(1.0, seed, **option) for seed in range(5000)]
        rounds = one_round_each(ranks, samplings, width=1)
        unfiltered = one_round_each(
            ranks, [SamplingParams(1.0, seed) for seed in range(BATCH)], width=1
        )
    assert set(rounds) == {(0,), (1,)}
    assert fits([token for (token,) in rounds], np.array([2 / 3, 1 / 3]))
    assert any(len(tokens) == 2 for tokens in unfiltered)


@pytest.mark.parametrize("temperature", [0.6, 2.5])
def test_temperature_divides_the_logits(tmp_path, temperature):
    p = PAIRS["ten"][0]
    tempered = p ** (1 / temperature) / (p ** (1 / temperature)).sum()
    with LocalRanks(constant_model(tmp_path, np.log(p)), None, WIDE) as ranks:
        rounds = one_round_each(ranks, [SamplingParams(temperature, seed) for seed in range(5000)])
    tokens = [token for (token,) in rounds]
    assert fits(tokens, tempered) and not fits(tokens, p)


def test_choices_positions_and_a_seed_s_high_bits_each_give_new_noise(tmp_path):
    p = PAIRS["three"][0]
    with LocalRanks(constant_model(tmp_path / "p", np.log(p)), None, WIDE) as ranks:
        by_choice = one_round_each(
            ranks, [SamplingParams(1.0, 7, choice) for choice in range(1000)]
        )
        by_seed = one_round_each(ranks, [SamplingParams(1.0, high << 54) for high in range(1000)])
    with LocalRanks(constant_model(tmp_path / "again", np.log(p)), None, LIMITS) as ranks:
        (by_position,) = decode(ranks, [Job((0,), 1000, SamplingParams(1.0, 7))])
    for tokens in (by_choice, by_seed, by_position.tokens):
        first, second = np.reshape(tokens, (-1, 2)).T
        assert fits(3 * first + second, np.outer(p, p).ravel())


@pytest.mark.parametrize("tp", sampled([1, 2, 3, 4], 1, 4))
@pytest.mark.parametrize("tied", [(5, 200), (159, 160), (70, 71, 256)])
def test_a_tie_goes_to_the_lower_id_on_every_rank(tmp_path, tied, tp):
    model = constant_model(tmp_path, [float(token in tied) for token in range(257)])
    with LocalRanks(model, model, LIMITS, tp) as ranks:
        (output,) = decode(ranks, [Job((1, 2), 9)], width=3)
    assert output.tokens == [tied[0]] * 9
    assert output.accepted == output.proposed > 0
    assert {(row.top_ids, row.top_logits) for row in output.trace} == {(tied[:2], (1.0, 1.0))}


@pytest.mark.parametrize(
    ("vocabulary", "tp"),
    [(257, 1), (257, 3), pytest.param(257, 4, marks=pytest.mark.full), (33, 4)],
)
@pytest.mark.parametrize("quantize", sampled([None, "int8", "int4"], None, "int8"))
def test_padding_is_never_sampled(tmp_path, vocabulary, tp, quantize):
    """A padded column's logit would be zero, far above all of these."""
    model = constant_model(tmp_path, [-100.0] * vocabulary)
    with LocalRanks(model, None, WIDE, tp, quantize=quantize) as ranks:
        rounds = one_round_each(
            ranks, [SamplingParams(), *(SamplingParams(1.0, seed) for seed in range(4000))]
        )
    assert {token for (token,) in rounds} == set(range(vocabulary))


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_logits_that_are_not_finite_give_no_token_and_no_draft(tmp_path, broken, tp):
    sound = constant_model(tmp_path / "sound", [0.0, 1.0] + [0.0] * 255)
    unsound = constant_model(tmp_path / "unsound", [0.0, 1.0] + [0.0] * 200 + [broken] + [0.0] * 54)
    with LocalRanks(unsound, None, WIDE, tp) as ranks:
        assert one_round_each(ranks, [SamplingParams(), SamplingParams(1.0)]) == [(NO_TOKEN,)] * 2
    with LocalRanks(sound, unsound, LIMITS, tp) as ranks:
        (output,) = decode(ranks, [Job((0,), 6)], width=3)
    assert (output.tokens, output.proposed) == ([1] * 6, 0)


@pytest.mark.parametrize("tp", sampled([1, 2, 3, 4], 1, 4))
@pytest.mark.parametrize(
    ("raised", "best"),
    [
        ({256: 4, 3: 3, 130: 2, 70: 1}, [256, 3, 130, 70]),
        ({9: 4, 8: 3, 7: 2, 6: 1.5, 200: 1}, [9, 8, 7, 6]),
        ({250: 2, 1: 1, 2: 1, 100: 1, 256: 1}, [250, 1, 2, 100]),
    ],
)
def test_a_drafter_s_choices_are_the_best_of_all_shards(tmp_path, raised, best, tp):
    logits = np.array([raised.get(token, 0.0) for token in range(257)])
    model = constant_model(tmp_path, logits)
    with LocalRanks(model, model, LIMITS, tp) as ranks:
        (searched,) = decode_trees(ranks, [Job((1,), 3)], width=1)
    tokens, confidences = zip(*searched.tree.root.choices, strict=True)
    assert list(tokens) == best
    assert confidences == pytest.approx(np.exp(logits[best]) / np.exp(logits).sum(), rel=1e-4)
