"""Each family's drafters. Output cannot show their faults, so their logits are compared."""

from dataclasses import replace

import pytest

from tests.families.pairs import BLOCK_PAIRS, CHAIN_PAIRS, PAIRS, PLAIN_PAIRS
from tests.families.replicas import answers, replica
from tests.support import block_rows
from tests.support.coordinator import make_request, metric, run_requests
from tests.support.decoding import LIMITS, Job, random_prompt
from tests.support.drafts import decode_questions
from tests.support.grid import sampled
from tests.support.ranks import LocalRanks
from tests.support.tiny_chains import errors
from truedraft_workers.protocol.sampling_params import SamplingParams

# The noise that they share makes a random drafter agree with its target now and then.
JOB = Job(random_prompt(29, 0), 14, SamplingParams(6.0, 0))
RANKS = sampled([2, 1], 2)
# A chain and a block drafter, for a recurrent target and for one with windows.
CACHED_PAIRS = ("qwen3_5_moe mtp", "qwen3_5 dflash", "dots3_note mtp", "deepseek_v4 dspark")


@pytest.mark.parametrize("tp", RANKS)
@pytest.mark.parametrize("name", [*CHAIN_PAIRS, *PLAIN_PAIRS])
def test_a_chain_s_logits_match_over_rounds_with_rejections(pair_of, name, tp):
    pair = pair_of(name)
    with LocalRanks(pair.target, pair.draft, LIMITS, tp, dtype="float32") as ranks:
        rounds, asked = decode_questions(ranks, [JOB], width=3, chunk=11)
    accepted = [len(round_.tokens) - 1 for round_ in rounds]
    assert max(accepted) > 0 and min(accepted[:-1]) < 3
    assert max(errors(asked, pair.expected)) < 1e-4


@pytest.mark.parametrize("tp", RANKS)
@pytest.mark.parametrize("name", BLOCK_PAIRS)
def test_a_block_s_logits_match_over_rounds_with_rejections(pair_of, name, tp):
    pair = pair_of(name)
    rounds, rows = block_rows.drafted(pair.target, pair.draft, JOB, tp)
    accepted = [len(round_.tokens) - 1 for round_ in rounds]
    assert max(accepted) > 0 and min(accepted[:-1]) < 4
    assert max(block_rows.errors(pair, rows)) < 1e-4


@pytest.mark.parametrize("name", sampled(PAIRS, *CACHED_PAIRS, "muse_glimmer assistant"))
def test_drafts_are_the_same_after_a_cache_hit_and_the_output_is_plain_decoding_s(pair_of, name):
    pair = pair_of(name)
    request = make_request("first", random_prompt(300, 1), 60, temperature=6.0, seed=1)
    width = 15 if "assistant" in name else 4
    with replica(pair.target.folder, kv_dtype="int8") as coordinator:
        expected = run_requests(coordinator, [request])
    options = {"draft": pair.flag, "kv_dtype": "int8", "max_running_requests": 1}
    with replica(pair.target.folder, width=width, tp=3, **options) as coordinator:
        (first,) = run_requests(coordinator, [request])
        (again,) = run_requests(coordinator, [replace(request, id="again")])
        assert metric(coordinator, "spec_accepted_drafts_total") > 10
        pools = coordinator.pools
    assert answers([first, again]) == answers(expected) * 2
    assert again.finish.cached_tokens == 288
    assert again.finish.spec == first.finish.spec
    windowed = name.split()[0] in ("muse_glimmer", "dots3_note", "deepseek_v4")
    assert (pools["draft"].size < pools["target"].size) == windowed
    with replica(pair.target.folder, **options) as coordinator:
        assert answers(run_requests(coordinator, [request])) == answers(expected)
