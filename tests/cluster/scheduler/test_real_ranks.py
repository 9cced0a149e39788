"""The coordinator over a real rank, against plain solo runs: the same ids and the same logits."""

import os
from contextlib import closing, contextmanager

import pytest

from tests.support.coordinator import make_coordinator, make_request, metric, pools_of, run_requests
from tests.support.tiny import save_tiny, save_tiny_dflash
from tests.support.tiny_chains import CHAINS, tiny_chain
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.protocol.rank_config import Cores, Limits, RankSpec
from truedraft_workers.worker.rank import Rank

CONTEXT = 256


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """`twin` has the target's weights, so its drafts are right. Drafters have a short context."""
    root = tmp_path_factory.mktemp("checkpoints")
    target = save_tiny(root / "target", "qwen3", max_position_embeddings=CONTEXT)
    short = {"max_position_embeddings": 64}
    folders = {
        "target": target,
        "twin": save_tiny(root / "twin", "qwen3", **short),
        "stranger": save_tiny(root / "stranger", "qwen3", seed=1, **short),
        "dflash": save_tiny_dflash(root / "dflash", target, **short),
    }
    chains = {kind: tiny_chain(kind, root / kind, target, **short) for kind in CHAINS}
    return chains | {name: open_checkpoint(str(folder)) for name, folder in folders.items()}


@contextmanager
def serving(checkpoints, drafter=None, *, width=0, pages=32, prefill_tokens=128):
    """Yields a function that makes a new coordinator over one and the same rank."""
    limits = Limits(min(CONTEXT, pages * 16), 4, width, prefill_tokens, pages)
    cores = Cores((min(os.sched_getaffinity(0)),))
    spec = RankSpec(checkpoints["target"], checkpoints.get(drafter), limits, cores)
    with closing(Rank(spec)) as rank:
        options = pools_of(drafter) | {"has_drafter": bool(drafter)}
        yield lambda eos=(): make_coordinator(rank, limits, eos=eos, **options)


@pytest.fixture(scope="module")
def plain(checkpoints):
    with serving(checkpoints) as coordinator_with:
        yield lambda request, eos=(): run_requests(coordinator_with(eos), [request])[0]


def request_of(seed, prompt_tokens, max_tokens, temperature=1.0):
    prompt = [(7 * position + seed) % 256 for position in range(prompt_tokens)]
    return make_request(seed, prompt, max_tokens, temperature=temperature, seed=seed)


def test_eos_ends_the_output_at_any_slot_of_an_accepted_block(checkpoints, plain):
    request = request_of(0, 5, 20, temperature=2.0)
    tokens = plain(request).token_ids[:9]
    assert len(set(tokens)) == 9
    with serving(checkpoints, "twin", width=7) as coordinator_with:
        for slot, eos in enumerate(tokens[1:]):
            (output,) = run_requests(coordinator_with([eos]), [request])
            assert (output.token_ids, output.finish.reason) == (tokens[: slot + 2], "stop")
            assert output.finish.spec.verify_ct == 1
            assert output.answer == plain(request, [eos]).answer


@pytest.mark.parametrize("drafter", ["twin", "dflash", *CHAINS])
def test_requests_run_past_the_drafter_s_context_and_up_to_the_target_s(
    checkpoints, plain, drafter
):
    sizes = [(60, 40), (100, 40), (5, 40), (CONTEXT - 20, 20)]
    requests = [request_of(seed, *size) for seed, size in enumerate(sizes)]
    with serving(checkpoints, drafter, width=8) as coordinator_with:
        outputs = run_requests(coordinator_with(), requests)
    assert [output.answer for output in outputs] == [plain(r).answer for r in requests]


@pytest.mark.parametrize("drafter", [None, "twin", "stranger", "dflash", *CHAINS])
def test_four_requests_in_a_pool_for_two_equal_their_solo_runs(checkpoints, plain, drafter):
    requests = [request_of(seed, 10, 54) for seed in range(4)]
    width = 4 if drafter else 0
    with serving(checkpoints, drafter, width=width, pages=8, prefill_tokens=24) as coordinator_with:
        coordinator = coordinator_with()
        outputs = run_requests(coordinator, requests)
    assert [output.answer for output in outputs] == [plain(r).answer for r in requests]
    assert metric(coordinator, "preemptions_total") > 0
    if drafter == "twin":
        # Only acceptance shows whether the drafter's cache was rebuilt correctly.
        assert [output.finish.spec.accept_rate for output in outputs] == [1] * 4


def test_drafts_rejected_across_a_page_edge_leave_no_trace(checkpoints, plain):
    first = request_of(0, 14, 10, temperature=0.0)
    with serving(checkpoints, "stranger", width=4) as coordinator_with:
        coordinator = coordinator_with()
        (output,) = run_requests(coordinator, [first])
        follower = make_request("follower", first.prompt_ids + output.token_ids[:3], 10)
        (followed,) = run_requests(coordinator, [follower])
    assert output.updates[1].accepted_drafts == 0
    assert output.finish.spec.num_proposed_drafts >= 4
    assert (output.answer, followed.answer) == (plain(first).answer, plain(follower).answer)
