"""Trees, lookup and `self` on real ranks under the real coordinator, against plain solo runs."""

from dataclasses import replace

import pytest

from tests.support.coordinator import make_coordinator, make_request, metric, pools_of, run_requests
from tests.support.ranks import LocalRanks
from tests.support.simulated import costs_of
from tests.support.tiny import save_tiny, save_tiny_dflash
from tests.support.tiny_chains import CHAINS, tiny_chain
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.protocol.rank_config import Limits

CONTEXT = 128
LIMITS = Limits(CONTEXT, sequences=4, width=31, prefill_tokens=24, pages=CONTEXT // 16)
CHEAP_ROWS = costs_of(lambda rows: 1 + rows / 200, lambda rows: 0.01)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    target = save_tiny(root / "self", max_position_embeddings=CONTEXT)
    folders = {
        "self": target,
        "model": save_tiny(root / "model", rms_norm_eps=0.1),
        "dflash": save_tiny_dflash(root / "dflash", target),
    }
    chains = {kind: tiny_chain(kind, root / kind, target) for kind in CHAINS}
    return chains | {name: open_checkpoint(str(folder)) for name, folder in folders.items()}


class Replica:
    """Reports the times of `CHEAP_ROWS`, so that trees are large and the same in every run."""

    def __init__(self, ranks, drafter, adapts):
        self._ranks, self.drafter, self.adapts = ranks, drafter, adapts
        self.results = []

    def coordinator(self, eos=()):
        self.results.clear()
        coordinator = make_coordinator(
            self,
            self._ranks.limits,
            **pools_of(self.drafter),
            eos=eos,
            clock=lambda: 0.0,
            looks_up=self.adapts or self.drafter == "lookup",
        )
        if self.adapts:
            coordinator.adapt(CHEAP_ROWS)
        return coordinator

    def run(self, plan):
        result = self._ranks.run(plan)
        self.results += result.steps
        rows = sum(1 + step.proposed for step in result.steps)
        passes = tuple((count, CHEAP_ROWS.draft.at(count)) for count, _ in result.draft_passes)
        return replace(result, verify_seconds=CHEAP_ROWS.verify.at(rows), draft_passes=passes)


@pytest.fixture(
    scope="module",
    params=[
        "model auto",
        "self auto",
        "lookup auto",
        "dflash auto",
        "mtp auto",
        "eagle3 auto",
        "self 4",
        "lookup 4",
    ],
)
def replica(request, checkpoints):
    drafter, width = request.param.split()
    limits = LIMITS if width == "auto" else replace(LIMITS, width=int(width))
    spec = {"drafts_itself": True, "draft_quantize": "int4"} if drafter == "self" else {}
    with LocalRanks(checkpoints["self"], checkpoints.get(drafter), limits, **spec) as ranks:
        yield Replica(ranks, drafter, width == "auto")


@pytest.fixture(scope="module")
def plain(checkpoints):
    known = {}

    def answer(request, eos=()):
        if (request, eos) not in known:
            coordinator = make_coordinator(ranks, ranks.limits, has_drafter=False, eos=eos)
            (known[request, eos],) = run_requests(coordinator, [request])
        return known[request, eos]

    with LocalRanks(checkpoints["self"], None, replace(LIMITS, width=0)) as ranks:
        yield answer


def request_of(seed, prompt_tokens, max_tokens):
    """Even seeds are greedy."""
    prompt = [(7 * position + seed) % 256 for position in range(prompt_tokens)]
    return make_request(seed, prompt, max_tokens, temperature=seed % 2 * 0.8, seed=seed)


def test_preempted_requests_equal_their_solo_runs(replica, plain):
    requests = [request_of(seed, 10, 54) for seed in range(4)]
    coordinator = replica.coordinator()
    outputs = run_requests(coordinator, requests)
    assert [output.answer for output in outputs] == [plain(r).answer for r in requests]
    assert metric(coordinator, "preemptions_total") > 0
    assert metric(coordinator, "spec_proposed_drafts_total") > 0
    if replica.drafter in ("model", "self"):
        assert metric(coordinator, "spec_accepted_drafts_total") > 50
        assert any(result.branches for result in replica.results) == replica.adapts

    def by_position(name):
        name = f"spec_position_{name}_drafts_total"
        return [metric(coordinator, name, position=str(p)) or 0 for p in range(1, 32)]

    proposed, accepted = by_position("proposed"), by_position("accepted")
    assert proposed[0] == sum(result.proposed > 0 for result in replica.results)
    assert sum(accepted) == metric(coordinator, "spec_accepted_drafts_total")
    assert all(right <= tried for right, tried in zip(accepted, proposed, strict=True))


@pytest.mark.parametrize("seed", [0, 1])
def test_eos_anywhere_in_a_draft_ends_the_output(replica, plain, seed):
    request = request_of(seed, 5, 20)
    for eos in plain(request).token_ids[1:7]:
        (output,) = run_requests(replica.coordinator([eos]), [request])
        assert output.finish.reason == "stop"
        assert output.answer == plain(request, (eos,)).answer


def test_drafts_stop_at_max_tokens_and_at_the_end_of_the_context(replica, plain):
    sizes = [(14, 1), (14, 2), (14, 3), (14, 4), (CONTEXT - 12, 12), (CONTEXT - 3, 3)]
    requests = [request_of(seed, *size) for seed, size in enumerate(sizes)]
    outputs = run_requests(replica.coordinator(), requests)
    assert [output.answer for output in outputs] == [plain(r).answer for r in requests]
