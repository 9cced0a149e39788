import hashlib

import pytest

from tests.support.coordinator import make_coordinator, make_request, run_requests
from tests.support.fake_ranks import FakeRanks, hashed_model, plain_tokens, scripted_model
from truedraft_cluster.protocol.engine import SpecStats
from truedraft_workers.protocol.plan import NO_TOKEN
from truedraft_workers.protocol.rank_config import Limits

PROMPT = (1, 2, 3)
LETTERS = tuple(b"abcdefghijklmnopqrstuvwxyz")


def run_script(tokens, width, *, max_tokens=None, eos=(), right_drafts=None, **fields):
    limits = Limits(context_length=128, sequences=4, width=width, prefill_tokens=32, pages=8)
    ranks = FakeRanks(limits, scripted_model(len(PROMPT), tokens))
    if right_drafts:
        ranks.right_drafts = right_drafts
    coordinator = make_coordinator(ranks, limits, has_drafter=width > 0, eos=eos)
    request = make_request("a", PROMPT, max_tokens or len(tokens), **fields)
    return run_requests(coordinator, [request])[0]


@pytest.mark.parametrize("slot", range(8))
def test_eos_ends_the_output_at_any_slot_of_an_accepted_block(slot):
    eos = [LETTERS[1 + slot], 256]
    output = run_script(LETTERS, 7, eos=eos)
    assert output.token_ids == LETTERS[: slot + 2]
    assert output.text == bytes(LETTERS[: slot + 1]).decode()
    assert output.finish.reason == "stop"
    assert output.answer == run_script(LETTERS, 0, eos=eos).answer
    assert output.finish.spec.num_correct_drafts == min(slot + 1, 7)
    assert output.finish.spec.num_proposed_drafts == 7


def test_eos_can_be_ignored():
    output = run_script((97, 256, 98), 4, eos=[256], ignore_eos=True)
    assert (output.token_ids, output.text, output.finish.reason) == ((97, 256, 98), "ab", "length")


def test_eos_as_the_last_allowed_token_is_a_stop():
    assert run_script((97, 256), 4, eos=[256]).finish.reason == "stop"


@pytest.mark.parametrize("first_block", range(11))
def test_characters_survive_a_block_boundary_at_any_byte(first_block):
    def right_drafts(step):
        return first_block if step.end == len(PROMPT) + 1 else step.width

    output = run_script(tuple("a🎉世界".encode()), 16, right_drafts=right_drafts)
    assert output.text == "a🎉世界"


def test_output_cut_inside_a_character_is_flushed():
    assert run_script(tuple("a世".encode()), 4, max_tokens=3).text == "a\ufffd"


def test_an_update_marks_the_text_that_its_drafts_completed():
    output = run_script(tuple("aéb世".encode()), 4, right_drafts=lambda step: 4)
    marks = [(u.text, u.accepted_drafts, u.accepted_text_length) for u in output.updates]
    assert marks == [("a", 0, 0), ("éb", 4, 2), ("世", 0, 0)]


def test_speculation_is_counted_pass_by_pass():
    accepted = iter([3, 0, 1, 1])
    output = run_script(LETTERS, 3, max_tokens=11, right_drafts=lambda step: next(accepted))
    # The fourth pass has room for two drafts, and the fifth for none.
    assert output.finish.spec == SpecStats(
        verify_ct=5,
        num_correct_drafts=5,
        num_proposed_drafts=11,
        accept_rate=5 / 11,
        accept_length=11 / 5,
        correct_drafts_histogram=(2, 2, 0, 1),
    )


def test_ratios_without_a_denominator_are_zero():
    assert run_script(LETTERS, 3, max_tokens=1).finish.spec == SpecStats(0, 0, 0, 0.0, 0.0, ())
    assert run_script(LETTERS, 0, max_tokens=3).finish.spec == SpecStats(2, 0, 0, 0.0, 1.5, (2,))


def test_the_digest_covers_exactly_the_emitted_positions():
    output = run_script(LETTERS, 7, eos=[LETTERS[3]])
    assert len(output.trace) == 4
    digests = b"".join(position.digest for position in output.trace)
    assert output.finish.logits_digest == hashlib.sha256(digests).hexdigest()


def test_an_untraced_request_has_no_digest():
    output = run_script(LETTERS, 7, trace=False)
    assert (output.trace, output.finish.logits_digest) == ((), None)


def test_logits_after_eos_need_not_be_finite():
    output = run_script((97, 98, 256, NO_TOKEN, 0, 0), 4, eos=[256])
    assert (output.error, output.finish.reason) == (None, "stop")


@pytest.mark.parametrize("width", [0, 4])
@pytest.mark.parametrize("good_tokens", [0, 1, 3])
def test_logits_that_are_not_finite_fail_that_request_alone(width, good_tokens):
    def model(context, sampling):
        broken = sampling.seed == 1 and len(context) == len(PROMPT) + good_tokens
        return NO_TOKEN if broken else hashed_model(context, sampling)

    limits = Limits(context_length=128, sequences=4, width=width, prefill_tokens=32, pages=8)
    coordinator = make_coordinator(FakeRanks(limits, model), limits, has_drafter=width > 0)
    requests = [make_request(seed, PROMPT, 20, seed=seed) for seed in (1, 2)]
    failed, neighbour = run_requests(coordinator, requests)
    assert f"position {3 + good_tokens} are not finite" in failed.error
    assert (failed.token_ids, failed.finish) == (plain_tokens(requests[0])[:good_tokens], None)
    assert neighbour.token_ids == plain_tokens(requests[1])
