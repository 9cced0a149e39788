import math

import pytest
import torch
from scipy import stats

from tests.workers.ops.harness import make_ops, normal, pick, same_bytes
from truedraft_workers.ops import kernel_sets
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.sampling.sampler import noise_key

# The keys are fixed, so a statistical test passes or fails the same way every time.
SIGNIFICANCE = 1e-3
NO_RUNNERS_UP = [-math.inf, -1] * 3
SCORES, IDS = [0, 3, 5, 7], [1, 4, 6, 8]


def keys_for(positions, seed=1):
    sampling = SamplingParams(temperature=1.0, seed=seed)
    return [noise_key(sampling, position) for position in range(positions)]


def noise(ops, keys, token):
    """The best score among one logit of zero is that token's noise."""
    return pick(ops, torch.zeros(len(keys), 1), 1.0, keys, token)[:, 0].double()


def uniform_behind(gumbel):
    return (-(-gumbel).exp()).exp()


@pytest.mark.parametrize("width", [1, 15, 1024, 1025, 5003])
def test_greedy_gives_the_best_logit_its_id_and_the_softmax_mass(ops, width):
    logits = 3 * normal(7, width, seed=0) - 20
    logits[0, -1] = 0

    score, token, mass = pick(ops, logits, keys=keys_for(7), first_id=250_000).T[:3]

    assert torch.equal(score, logits.amax(1))
    assert torch.equal(token.long(), 250_000 + logits.argmax(1))
    torch.testing.assert_close(1 / mass, logits.double().softmax(1).amax(1).float())


@pytest.mark.parametrize("kernel_set", kernel_sets.available())
def test_a_tie_goes_to_the_lower_id(kernel_set):
    ties = [(0, 1), (3, 16), (15, 17), (5, 1024), (1023, 2049), (2048, 2049)]
    logits = torch.full((len(ties), 2050), -1.0)
    for row, tie in enumerate(ties):
        logits[row, tie] = torch.tensor([-0.0, 0.0])

    assert pick(make_ops(kernel_set), logits)[:, 1].tolist() == [low for low, _ in ties]


@pytest.mark.parametrize("kernel_set", kernel_sets.available())
@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_logit_that_is_no_number_makes_the_mass_nan(kernel_set, temperature, bad):
    logits = normal(5, 2050, seed=0)
    logits[:, 1500] = 200
    logits[range(4), [0, 1023, 1501, 2049]] = bad

    mass = pick(make_ops(kernel_set), logits, temperature, keys_for(5))[:, 2]

    assert mass.isnan().tolist() == [True, True, True, True, False]


@pytest.mark.parametrize("temperature", [0.0, 1000.0])
def test_a_masked_token_is_never_picked(ops, temperature):
    logits = torch.full((2, 3000), -math.inf)
    logits[0, 2500] = -1e30

    one_left, none_left = pick(ops, logits, temperature, keys_for(2)).tolist()

    assert one_left[1:] == [2500, 1, *NO_RUNNERS_UP]
    assert none_left == [-math.inf, -1, 0, *NO_RUNNERS_UP]


def test_an_empty_shard_cannot_win(ops):
    (row,) = pick(ops, torch.zeros(1, 0), 1.0, first_id=64).tolist()

    assert row == [-math.inf, -1, 0, *NO_RUNNERS_UP]


@pytest.mark.parametrize("temperature", [1e-45, 1e-38, 1e-12])
def test_a_temperature_near_zero_picks_as_greedy_does(ops, temperature):
    logits = 10 * normal(9, 100, seed=0)

    assert same_bytes(pick(ops, logits, temperature, keys_for(9)), pick(ops, logits))


def test_noise_follows_the_id_however_the_vocabulary_is_split(ops):
    logits, keys = normal(64, 2500, seed=0), keys_for(64)
    spans = [(0, 7), (7, 1100), (1100, 2500)]

    shards = torch.stack([pick(ops, logits[:, a:b], 0.8, keys, a) for a, b in spans])

    best = shards[shards[:, :, 0].argmax(0), range(64)]
    assert same_bytes(best[:, :2], pick(ops, logits, 0.8, keys)[:, :2])


@pytest.mark.parametrize("temperature", [0.5, 1.0, 2.0])
def test_samples_follow_the_softmax(ops, temperature):
    draws, logits = 20_000, torch.linspace(-1.5, 1.5, 21)

    tokens = pick(ops, logits.expand(draws, -1), temperature, keys_for(draws))[:, 1]

    expected = draws * (logits.double() / temperature).softmax(0)
    assert stats.chisquare(tokens.long().bincount(minlength=21), expected).pvalue > SIGNIFICANCE


def test_noise_is_gumbel_and_independent_between_tokens_and_positions(ops):
    keys = keys_for(20_001)
    first, second = (uniform_behind(noise(ops, keys, token)) for token in (1000, 1001))

    assert stats.kstest(first, "uniform").pvalue > SIGNIFICANCE
    for a, b in [(first, second), (first[:-1], first[1:])]:
        cells = (8 * a).long() * 8 + (8 * b).long()
        assert stats.chisquare(cells.bincount(minlength=64)).pvalue > SIGNIFICANCE


def test_every_bit_of_the_key_changes_the_noise(ops):
    keys = [0, *(1 << bit for bit in range(64))]

    assert len(noise(ops, keys, 5).unique()) == len(keys)


def test_equal_logits_give_every_part_of_a_large_vocabulary_its_share(ops):
    tokens = pick(ops, torch.zeros(1000, 4096), 1.0, keys_for(1000))[:, 1].long()

    for parts in (tokens // 256, tokens % 16):
        assert stats.chisquare(parts.bincount(minlength=16)).pvalue > SIGNIFICANCE


def key_that_hashes_to(target):
    """Undoes the kernel's last mixing step. For token 0 the step before it gives zero."""
    x = (target ^ target >> 16) * pow(0xC2B2AE35, -1, 2**32) % 2**32
    x = (x ^ x >> 13 ^ x >> 26) * pow(0x85EBCA6B, -1, 2**32) % 2**32
    return (x ^ x >> 16) << 32


def test_noise_is_finite_and_precise_up_to_the_extreme_hashes(ops):
    hashes = [0, 1 << 9, 0x12345678, 1 << 31, 0xFFFFFC00, 0xFFFFFFFF]
    uniforms = torch.tensor([((h >> 9) + 0.5) / 2**23 for h in hashes], dtype=torch.float64)

    gumbel = noise(ops, [key_that_hashes_to(h) for h in hashes], 0)

    torch.testing.assert_close(gumbel, -(-uniforms.log()).log(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("kernel_set", kernel_sets.available())
def test_the_score_is_the_picked_tokens_own(kernel_set):
    logits = torch.full((1, 40), -1.0)
    logits[0, 4], logits[0, 16] = -0.0, 0.0
    assert same_bytes(pick(make_ops(kernel_set), logits)[:, 0], logits[:, 4])


@pytest.mark.parametrize("kernel_set", kernel_sets.available())
@pytest.mark.parametrize("width", [4, 17, 1025, 5003])
def test_the_runners_up_are_the_next_best_and_ties_go_to_lower_ids(kernel_set, width):
    spread, rising = normal(6, width, seed=0), torch.arange(float(width))[None]
    logits = torch.cat([spread, spread.round(), rising, -rising, 0 * rising])

    picked = pick(make_ops(kernel_set), logits, first_id=70)

    scores, ids = logits.sort(descending=True, stable=True)
    assert torch.equal(picked[:, SCORES], scores[:, :4])
    assert torch.equal(picked[:, IDS].long(), 70 + ids[:, :4])


def test_a_sampled_runner_up_is_the_pick_once_better_tokens_are_masked(ops):
    logits, keys = normal(20, 2100, seed=0), keys_for(20)
    picked = pick(ops, logits, 0.9, keys)

    for score, token in zip(SCORES, IDS, strict=True):
        assert same_bytes(pick(ops, logits, 0.9, keys)[:, :2], picked[:, [score, token]])
        logits[range(20), picked[:, token].long()] = -math.inf
