"""A miswired MTP or EAGLE-3 drafter gives the right text. A trained one's acceptance shows it."""

import pytest

from tests.support.cost_models import COST_MODELS
from tests.support.decoding import LIMITS, Job, decode
from tests.support.inprocess import inprocess_server
from tests.support.ranks import LocalRanks
from tests.support.server import serve
from tests.support.tiny_chains import CHAINS
from tests.support.trained import OUTPUT_TOKENS, WIDTH, trained_target
from tests.support.trained_chains import trained_chain
from truedraft_workers.loader.checkpoint import open_checkpoint

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def plain():
    with inprocess_server(trained_target().folder, draft=None) as served:
        return answer_held_out_prompts(served.client)


def answer_held_out_prompts(client):
    return [
        client.generate(prompt, max_tokens=OUTPUT_TOKENS, temperature=0, trace=True)
        for prompt in trained_target().held_out_prompts
    ]


def tokens_per_round(completions, plain):
    for completion, expected in zip(completions, plain, strict=True):
        assert completion.token_ids == expected.token_ids
        assert completion.logits_digest == expected.logits_digest
    rounds = sum(completion.spec_verify_ct for completion in completions)
    return 1 + sum(completion.spec_num_correct_drafts for completion in completions) / rounds


@pytest.mark.parametrize("kind", CHAINS)
def test_it_gets_more_than_two_tokens_a_round_and_fewer_with_its_taps_zeroed(plain, kind):
    rates = []
    for each in trained_chain(kind):
        # A fixed width turns lookup off.
        with inprocess_server(each.model, each.draft, width=WIDTH) as served:
            rates.append(tokens_per_round(answer_held_out_prompts(served.client), plain))
    trained, zeroed = rates
    assert trained > 2 and zeroed < trained - 1


@pytest.mark.parametrize("kind", CHAINS)
def test_so_it_does_on_two_ranks_of_a_real_server(plain, kind):
    trained, _ = trained_chain(kind)
    # An MTP head is the default.
    draft = () if kind == "mtp" else ("--draft", trained.draft)
    flags = ("--model", trained.model, *draft, "--width", WIDTH, "--tp", 2)
    with serve(*flags) as server, server.client() as client:
        assert tokens_per_round(answer_held_out_prompts(client), plain) > 2


@pytest.mark.parametrize("kind", CHAINS)
def test_rounds_without_drafts_take_no_pass_and_acceptance_comes_back(kind):
    trained, _ = trained_chain(kind)
    target = open_checkpoint(str(trained.model))
    draft = target.mtp_head or open_checkpoint(trained.draft)
    job = Job(tuple(trained_target().held_out_prompts[0].encode()), OUTPUT_TOKENS)
    shallow, none = COST_MODELS["shallow"], COST_MODELS["none"]
    cost_model = shallow * 2 + none * 8 + shallow * OUTPUT_TOKENS
    rounds = []
    with LocalRanks(target, draft, LIMITS) as ranks:
        run = ranks.run
        ranks.run = lambda plan: rounds.append(run(plan)) or rounds[-1]
        decode(ranks, [job], width=WIDTH, cost_model=cost_model)
    assert [(r.draft_passes, r.steps[0].proposed) for r in rounds[2:10]] == [((), 0)] * 8
    assert len(rounds[1].steps[0].tokens) > 2 and len(rounds[10].steps[0].tokens) > 2
