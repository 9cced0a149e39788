"""A position's logits do not depend on its place in a pass, and only the target's tokens pass."""

import itertools
import math
from dataclasses import replace

import pytest

from tests.support.constant import constant_model
from tests.support.coordinator import make_coordinator, make_request, run_requests
from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.grid import sampled
from tests.support.oracle import OracleDrafter, TreeOracleDrafter, other_than
from tests.support.ranks import LocalRanks
from truedraft_workers.protocol.plan import CacheState, Step
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.spec_decode.tree import ANCHOR, Draft
from truedraft_workers.spec_decode.verify import verify


@pytest.fixture(scope="module", params=["auto", "float32"])
def ranks(tiny, request):
    target = tiny("qwen3", num_hidden_layers=2)
    with LocalRanks(target, None, LIMITS, threads=3, dtype=request.param) as ranks:
        yield ranks


def decode_plainly(ranks, prompt_tokens, max_tokens):
    """Returns the job, its output, and both together. Any drafter is idle at width 0."""
    job = Job(random_prompt(prompt_tokens, 0), max_tokens, SamplingParams(1.0))
    ranks.use_drafter(lambda: OracleDrafter([()]))
    (plain,) = decode(ranks, [job])
    return job, plain, (*job.prompt, *plain.tokens)


@pytest.mark.parametrize("edge", sampled([16, 32, 64, 96, 256, 512], 16, 64, 256))
def test_a_position_is_the_same_in_decode_verify_and_prefill(ranks, edge):
    job, plain, sequence = decode_plainly(ranks, edge - 9, 19)
    ranks.use_drafter(lambda: OracleDrafter([sequence]))
    for width in range(1, 17):
        (verified,) = decode(ranks, [job], width=width)
        assert verified == plain, width
        assert verified.passes == -(-18 // (width + 1))
    for end in range(edge - 2, edge + 3):
        (prefilled,) = decode(ranks, [replace(job, prompt=sequence[:end], max_tokens=2)])
        assert prefilled.trace == plain.trace[end - len(job.prompt) :][:2], end


def test_a_chain_is_accepted_up_to_its_first_wrong_draft(ranks):
    job, plain, sequence = decode_plainly(ranks, 12, 8)
    for wrong in itertools.product([False, True], repeat=5):
        positions = {13 + index for index in range(5) if wrong[index]}
        ranks.use_drafter(lambda at=positions: OracleDrafter([sequence], at.__contains__))
        rounds = []
        (output,) = decode(ranks, [job], width=5, after_round=lambda _, r, to=rounds: to.extend(r))
        assert output == plain
        assert (rounds[1].proposed, len(rounds[1].tokens)) == (5, (*wrong, True).index(True) + 1)


@pytest.mark.parametrize("prompt_tokens", [10, 250])
def test_a_path_of_second_choices_is_accepted_and_moved_into_place(ranks, prompt_tokens):
    job, plain, sequence = decode_plainly(ranks, prompt_tokens, 40)
    ranks.use_drafter(lambda: TreeOracleDrafter([sequence], lambda position: True))
    rounds = []
    assert decode(ranks, [job], width=16, after_round=lambda _, r: rounds.extend(r)) == [plain]
    assert [len(result.tokens) for result in rounds[:4]] == [1, 9, 9, 9]


class Decoy(OracleDrafter):
    """The right tokens hang below a wrong one, and the one right draft follows them."""

    def propose(self, search):
        (tree,) = search.trees
        if tree.step.width >= 4:
            first, second = self.sequences[0][tree.step.end :][:2]
            wrong = tree.root.child(other_than(first))
            wrong.child(first)
            wrong.child(second if second != first else other_than(first))
            tree.root.child(first)


def test_a_right_token_below_a_wrong_parent_is_rejected(ranks):
    job, plain, sequence = decode_plainly(ranks, 10, 20)
    ranks.use_drafter(lambda: Decoy([sequence]))
    (output,) = decode(ranks, [job], width=4)
    assert output == plain
    assert output.proposed == 4 * output.accepted > 0


def test_a_right_token_below_a_wrong_parent_is_rejected_after_a_right_draft(ranks):
    job, _, sequence = decode_plainly(ranks, 10, 3)
    first, second, _ = sequence[10:]
    step = Step(job.prompt, 10, CacheState((0,), 0), None, True, 3, job.sampling)
    draft = Draft([other_than(first), first, second], [ANCHOR, ANCHOR, 0])
    (verification,) = verify(ranks.ranks[0].target, [step], [draft], [None], {})
    assert verification.tokens == (first, second)


def test_the_first_position_that_is_not_finite_is_named_whatever_the_chunk(tmp_path):
    model = constant_model(tmp_path, [0.0] * 256 + [math.nan])
    request = make_request(0, [0] * 20, 2, prompt_logprobs=0)
    for chunk in (3, 20):
        limits = replace(LIMITS, prefill_tokens=chunk)
        with LocalRanks(model, None, limits) as ranks:
            (output,) = run_requests(make_coordinator(ranks, limits, has_drafter=False), [request])
        assert output.error == "the model's logits for position 1 are not finite"
