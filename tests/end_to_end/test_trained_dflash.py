"""A miswired drafter still gives the right text. Only a trained one's acceptance shows it."""

import pytest

from tests.support.server import serve
from tests.support.trained import BLOCK_SIZE, OUTPUT_TOKENS, trained_pair


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return trained_pair(tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def plain(pair):
    return answer_held_out_prompts(pair, "--draft", "none")


@pytest.fixture(scope="module", params=[1, 2], ids="tp{}".format)
def tp(request):
    return request.param


@pytest.fixture(scope="module")
def drafted(pair, tp):
    return answer_with_drafter(pair, pair.draft, tp)


def answer_held_out_prompts(pair, *flags):
    with serve("--model", pair.target, *flags) as server, server.client() as client:
        return [
            client.generate(prompt, max_tokens=OUTPUT_TOKENS, temperature=0, trace=True)
            for prompt in pair.held_out_prompts
        ]


def answer_with_drafter(pair, draft, tp):
    return answer_held_out_prompts(pair, "--draft", draft, "--width", BLOCK_SIZE - 1, "--tp", tp)


def outputs(completions):
    return [(completion.token_ids, completion.logits_digest) for completion in completions]


def tokens_per_round(completions):
    rounds = sum(completion.spec_verify_ct for completion in completions)
    return 1 + sum(completion.spec_num_correct_drafts for completion in completions) / rounds


def test_the_prompts_are_held_out(pair, plain):
    for prompt, completion in zip(pair.held_out_prompts, plain, strict=True):
        for text in pair.training_texts:
            assert prompt not in text
            # Nor the same question in other filler, which would have had the same answer.
            assert not text.endswith(completion.text)


def test_the_output_does_not_loop(plain):
    assert {len(set(completion.token_ids)) for completion in plain} == {OUTPUT_TOKENS}


def test_a_trained_drafter_gets_more_than_two_tokens_a_round(plain, drafted):
    assert outputs(drafted) == outputs(plain)
    assert tokens_per_round(drafted) > 2


def test_zeroing_the_tapped_states_lowers_acceptance(pair, tp, plain, drafted):
    zeroed = answer_with_drafter(pair, pair.zeroed_draft, tp)
    assert outputs(zeroed) == outputs(plain)
    assert tokens_per_round(zeroed) < tokens_per_round(drafted) - 1
