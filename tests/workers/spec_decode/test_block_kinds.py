"""Every kind of block drafter against the package that defines it, on checkpoints that it saves."""

import functools
from dataclasses import replace

import pytest
import torch

from tests.support.block_rows import JOB, WIDTH, drafted, errors
from tests.support.cost_models import COST_MODELS
from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.logits import error_over_range
from tests.support.ranks import LocalRanks
from tests.support.tiny import YARN
from tests.support.tiny_blocks import Glimmer, Speculators, ZLab, dflash2, sliding
from tests.workers.ops.harness import make_ops, pick
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.sampling.sampler import noise_key

SHORT_JOB = replace(JOB, max_tokens=7)

KINDS = {
    "causal window": lambda target: ZLab(target, **sliding(8, "sliding", "full")),
    "open window": lambda target: ZLab(target, is_causal=False, **sliding(8)),
    "glimmer": lambda target: Glimmer(target, sliding_window=8),
    "dflash2": lambda target: ZLab(target, dflash2(), is_causal=False, **sliding(8)),
    "reduced dflash": lambda target: Speculators(
        target, "DFlash", sliding(8), draft_vocab_size=230
    ),
    "reduced dspark": lambda target: Speculators(
        target, "DSpark", sliding(8, "full", "sliding"), draft_vocab_size=230, markov_rank=24
    ),
}
RARER_KINDS = {
    "yarn": lambda target: ZLab(target, rope_parameters=YARN | {"truncate": False}),
    "causal without a window": lambda target: ZLab(target, is_causal=True),
    "own mask": lambda target: ZLab(target, {"input_embedding_scale": 0.5}, own_mask=True),
    "capped dflash2 of other sizes": lambda target: ZLab(
        target, dflash2(size=3, group=6, rank=96) | {"final_logit_softcapping": 5.0}
    ),
    "own matrices": lambda target: Speculators(target, "DFlash", own_matrices=True),
    "dflash from the anchor": lambda target: Speculators(
        target, "DFlash", sliding(2), sample_from_anchor=True, sliding_window_non_causal=True
    ),
    "speculators dflash2": lambda target: Speculators(target, "DFlash2", sliding(8), **dflash2()),
    "dspark after the anchor": lambda target: Speculators(
        target,
        "DSpark",
        markov_rank=96,
        sample_from_anchor=False,
        confidence_head_with_markov=False,
    ),
    "dspark without confidence": lambda target: Speculators(
        target, "DSpark", markov_rank=24, enable_confidence_head=False
    ),
    "dspark without markov": lambda target: Speculators(
        target, "DSpark", markov_rank=0, confidence_head_with_markov=False
    ),
}
FEW_CANDIDATES = {"few candidates": lambda target: ZLab(target, dflash2(top_k=16))}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def target(tiny):
    return tiny("qwen3")


@pytest.fixture(scope="module")
def kinds(target, tmp_path_factory):
    @functools.cache
    def make(kind):
        oracle = (KINDS | RARER_KINDS | FEW_CANDIDATES)[kind](target)
        return oracle, oracle.checkpoint(tmp_path_factory.mktemp("block"))

    return make


@pytest.fixture(scope="module")
def plain(target):
    with LocalRanks(target, None, LIMITS, dtype="float32") as ranks:
        return decode(ranks, [JOB])[0]


@pytest.mark.parametrize("tp", [full(1), 2, full(3)])
@pytest.mark.parametrize("kind", [*KINDS, *map(full, RARER_KINDS)])
def test_logits_match_over_rounds_with_rejections(target, kinds, plain, kind, tp):
    oracle, draft = kinds(kind)

    rounds, rows = drafted(target, draft, tp=tp, same_as=plain)

    accepted = [len(round_.tokens) - 1 for round_ in rounds[:-1]]
    assert sum(count < draft.most_drafts for count in accepted) > 1 and max(accepted) > 1
    assert max(len(row.path) for row in rows) + 1 == 3 + oracle.from_anchor
    assert max(errors(oracle, rows)) < 1e-4


def with_masks(change):
    return lambda dflash: {"masks": tuple(change(m) if m.reach else m for m in dflash.masks)}


FAULTS = {
    "wider window": with_masks(lambda mask: replace(mask, reach=mask.reach + 1)),
    "narrower window": with_masks(lambda mask: replace(mask, reach=mask.reach - 1)),
    "other causality": with_masks(lambda mask: replace(mask, causal=not mask.causal)),
    "other origin": with_masks(lambda mask: replace(mask, from_anchor=not mask.from_anchor)),
    "tap": lambda dflash: {"taps": tuple(tap - (tap == 3) for tap in dflash.taps)},
    "offset": lambda dflash: {"sample_from_anchor": not dflash.sample_from_anchor},
}


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        (kind, fault) if row == column else full(kind, fault)
        for row, kind in enumerate(KINDS)
        for column, fault in enumerate(FAULTS)
    ],
)
def test_a_misread_config_fails_the_comparison(target, kinds, kind, fault):
    oracle, draft = kinds(kind)
    misread = replace(draft, drafter=replace(draft.drafter, **FAULTS[fault](draft.drafter)))

    _, rows = drafted(target, misread, SHORT_JOB, width=3)

    assert max(errors(oracle, rows)) > 1e-2


@pytest.mark.parametrize("tp", [full(1), 2])
@pytest.mark.parametrize("kind", ["few candidates", "reduced dspark"])
def test_each_node_of_a_tree_gets_the_row_for_its_own_token(target, kinds, kind, tp):
    oracle, draft = kinds(kind)
    lookup = {SHORT_JOB: tuple(range(256))}

    rounds, rows = drafted(
        target, draft, SHORT_JOB, tp, 16, cost_model=COST_MODELS["deep"], lookup=lookup
    )

    places = [(row.committed, len(row.path)) for row in rows]
    assert len(set(places)) < len(places), "a depth must have been finished for several tokens"
    roots = [round_.tree.root for round_ in rounds if round_.tree.root.choices]
    assert any(len(root.children) > len(root.choices) for root in roots), "lookup must add drafts"
    assert max(errors(oracle, rows)) < 1e-4


@pytest.mark.parametrize("kind", ["reduced dflash", "reduced dspark", "few candidates"])
def test_drafts_have_the_noise_of_the_target_s_ids_and_positions(target, kinds, kind):
    oracle, draft = kinds(kind)
    _, rows = drafted(target, draft, SHORT_JOB, tp=2)

    logits = torch.stack([oracle.expected(*row[:3])[0] for row in rows])
    keys = [noise_key(JOB.sampling, len(row.committed) + len(row.path)) for row in rows]
    expected = pick(make_ops(), logits, JOB.sampling.temperature, keys)[:, 1].tolist()
    assert [row.choices[0].token for row in rows] == expected != logits.argmax(1).tolist()


@pytest.mark.parametrize("tp", [full(1), 2])
@pytest.mark.parametrize(
    "kind", ["reduced dspark", full("dspark after the anchor"), full("dspark without markov")]
)
def test_dspark_s_confidence_is_its_head_s(target, kinds, kind, tp):
    oracle, draft = kinds(kind)
    _, rows = drafted(target, draft, SHORT_JOB, tp)

    expected = torch.tensor([oracle.expected(*row[:3])[1] for row in rows]).sigmoid()
    assert expected.max() - expected.min() > 0.05
    assert [row.choices[0].confidence for row in rows] == pytest.approx(expected.tolist(), abs=1e-4)
    assert all(sum(choice.confidence for choice in row.choices) <= 1 + 1e-9 for row in rows)


@pytest.mark.parametrize("kind", ["few candidates", full("dspark without confidence")])
def test_without_that_head_confidence_is_the_finished_row_s_softmax(target, kinds, kind):
    oracle, draft = kinds(kind)
    _, rows = drafted(target, draft, replace(SHORT_JOB, sampling=SamplingParams()))

    expected = [float(oracle.expected(*row[:3])[0].softmax(0).max()) for row in rows]
    assert [row.choices[0].confidence for row in rows] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("quantize", "within"), [("int8", 0.05), full("int4", 0.5)])
@pytest.mark.parametrize("kind", ["reduced dspark", "dflash2", full("glimmer"), full("own mask")])
def test_quantized_rows_stay_close_and_do_not_depend_on_tp(target, kinds, kind, quantize, within):
    oracle, draft = kinds(kind)
    spec = {"draft_quantize": quantize}
    (_, alone), (_, sharded) = (drafted(target, draft, SHORT_JOB, tp, spec=spec) for tp in (1, 3))

    for row, twin in zip(alone, sharded, strict=True):
        assert torch.equal(row.logits, twin.logits)
        expected, _ = oracle.expected(*row[:3])
        kept = expected.isfinite() & row.logits.isfinite()
        ours, theirs = row.logits[None, kept], expected[None, kept]
        assert 1e-4 < error_over_range(ours - ours.mean(), theirs - theirs.mean()) < within


@pytest.mark.parametrize("kind", ["dflash2", "reduced dspark", full("glimmer")])
def test_a_batch_accepts_what_its_requests_accept_alone(target, kinds, kind):
    """With more requests than rows are finished at once."""
    jobs = [Job(random_prompt(1 + seed, seed), 9, SamplingParams(8.0, seed)) for seed in range(35)]
    with LocalRanks(target, kinds(kind)[1], replace(LIMITS, sequences=35)) as ranks:
        alone = [decode(ranks, [job], width=WIDTH)[0] for job in jobs]
        together = decode(ranks, jobs, width=WIDTH, chunk=1024 // 35)
        plain = decode(ranks, jobs)
    assert [(o.proposed, o.accepted) for o in together] == [(o.proposed, o.accepted) for o in alone]
    assert sum(output.accepted for output in together) > 20
    assert together == plain
