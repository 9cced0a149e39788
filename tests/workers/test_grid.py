"""Tokens and logits are the same bytes as plain decoding's, however they are computed."""

import functools
from contextlib import contextmanager

import pytest

from tests.support.cost_models import COST_MODELS
from tests.support.decoding import LIMITS, Job, decode, decode_alone, random_prompt
from tests.support.grid import grid, sampled
from tests.support.oracle import OracleDrafter, TreeOracleDrafter, other_than
from tests.support.ranks import LocalRanks
from tests.support.tiny import LLAMA_FAMILIES
from tests.support.tiny_chains import CHAINS, tiny_chain
from truedraft_workers.ops import kernel_sets
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams

ORACLES = {"chain": OracleDrafter, "tree": TreeOracleDrafter}
DRAFTERS = ("none", "model", "dflash", *CHAINS, "self", "lookup", *ORACLES)
QUANTIZATIONS = (None, "int8", "int4")
WIDTHS = range(1, 17)

# An axis that `test_a_cell_equals_plain` does not name is a keyword of `LocalRanks`, so a field of
# `RankSpec` joins the grid with one line. One that changes the logits also goes in `NUMERICS`.
CROSSED = {
    "drafter": DRAFTERS,
    "group": [(1, "shm"), *((tp, transport) for tp in (2, 3, 4) for transport in ("shm", "gloo"))],
    "isa": kernel_sets.available(),
    "dtype": ("auto", "float32"),
}
DEALT = {
    "family": LLAMA_FAMILIES,
    "width": WIDTHS,
    "threads": (1, 2, 3, 5),
    "chunk": (13, 16, 33, 100, 256),
    "batch": ("solo", "mixed"),
    "quantize": QUANTIZATIONS,
    "draft_quantize": QUANTIZATIONS,
}
NUMERICS = ("dtype", "quantize")

ADAPTIVE_CROSSED = {
    "drafter": ("model", "dflash", *CHAINS, "self", "lookup"),
    "costs": COST_MODELS,
    "tp": (1, 2, 3, 4),
    "quantize": QUANTIZATIONS,
}
ADAPTIVE_DEALT = {
    **{axis: CROSSED[axis] for axis in ("isa", "dtype")},
    **{axis: DEALT[axis] for axis in ("family", "threads", "chunk", "batch", "draft_quantize")},
    "width": (3, 8, 16),
    "with_lookup": (False, True),
}

# Outputs have room for the widest draft. They cross page edges, and the long one a segment's.
# One is so hot that even a random drafter is often right.
JOBS = [
    Job(random_prompt(length, seed), 19, SamplingParams(temperature, seed))
    for seed, (length, temperature) in enumerate([(1, 0.0), (246, 0.7), (29, 8.0)])
]


@pytest.fixture(scope="module")
def model_of(tiny):
    return functools.partial(tiny, num_hidden_layers=2)


@pytest.fixture(scope="module")
def plain(model_of):
    @functools.cache
    def outputs(family, **numerics):
        target = model_of(family)
        with LocalRanks(target, None, LIMITS, isa=kernel_sets.PORTABLE, **numerics) as ranks:
            return decode_alone(ranks, JOBS)

    return outputs


@pytest.fixture(scope="module")
def start(model_of, tiny_dflash, plain, tmp_path_factory):
    """Yields ranks with a drafter of `DRAFTERS`, and what they must give for `JOBS`."""

    @functools.cache
    def draft_of(family, drafter):
        if drafter == "dflash":
            return tiny_dflash(model_of(family), target_layer_ids=[0, 1])
        if drafter in CHAINS:
            folder, taps = tmp_path_factory.mktemp(drafter), [0, 1, 1]
            return tiny_chain(
                drafter, folder, model_of(family).folder, eagle_aux_hidden_state_layer_ids=taps
            )
        if drafter == "self":
            return model_of(family)
        # The target's weights with blunter norms, so that only some drafts are right.
        return model_of(family, rms_norm_eps=0.3) if drafter == "model" else None

    @contextmanager
    def ranks_with(family, drafter, **options):
        expected = plain(family, **{name: options[name] for name in NUMERICS if name in options})
        if drafter == "self":
            # A copy as fine as the target would never be wrong.
            coarse = "int8" if options.get("quantize") == "int4" else "int4"
            options |= {"drafts_itself": True, "draft_quantize": coarse}
        with LocalRanks(model_of(family), draft_of(family, drafter), LIMITS, **options) as ranks:
            # A fallback to other kernels would hide the very fault that is sought.
            assert ranks.info.warnings == ()
            if oracle := ORACLES.get(drafter):
                pairs = zip(JOBS, expected, strict=True)
                sequences = [(*job.prompt, *output.tokens) for job, output in pairs]
                ranks.use_drafter(lambda: oracle(sequences, lambda at: at % 11 in (1, 2, 6)))
            yield ranks, expected

    return ranks_with


def misquoted(outputs):
    """For lookup to find: each job's prompt and output, with a few tokens wrong."""
    return {
        job: (*job.prompt, *(other_than(t) if at % 9 == 7 else t for at, t in enumerate(o.tokens)))
        for job, o in zip(JOBS, outputs, strict=True)
    }


def check_drafts(drafter, outputs):
    """Equality means little unless drafts were both kept and thrown away."""
    accepted, proposed = sum(o.accepted for o in outputs), sum(o.proposed for o in outputs)
    if drafter == "none":
        assert proposed == 0
    else:
        assert 0 < accepted < proposed


@pytest.mark.parametrize("cell", grid(CROSSED, DEALT))
def test_a_cell_equals_plain(start, cell):
    def check(family, drafter, group, width, chunk, batch, **spec):
        tp, transport = group
        run = decode if batch == "mixed" else decode_alone
        with start(family, drafter, tp=tp, transport=transport, **spec) as (ranks, expected):
            assert ranks.info.kernel_set == spec["isa"]
            lookup = misquoted(expected) if drafter == "lookup" else None
            outputs = run(ranks, JOBS, width=width, chunk=chunk, lookup=lookup)
        assert outputs == expected
        check_drafts(drafter, outputs)

    check(**cell)


@pytest.mark.parametrize("cell", grid(ADAPTIVE_CROSSED, ADAPTIVE_DEALT))
def test_an_adaptive_cell_equals_plain(start, cell):
    def check(family, drafter, costs, width, chunk, batch, with_lookup, **spec):
        run = decode if batch == "mixed" else decode_alone
        with start(family, drafter, adaptive=True, **spec) as (ranks, expected):
            lookup = misquoted(expected) if with_lookup or drafter == "lookup" else None
            cost_model = COST_MODELS[costs]
            # Exploring starts at the first job, and a random drafter is right only on the hot one.
            jobs = JOBS[::-1]
            outputs = run(
                ranks, jobs, width=width, chunk=chunk, lookup=lookup, cost_model=cost_model
            )
        assert outputs[::-1] == expected
        check_drafts("none" if costs == "none" else drafter, outputs)
        if costs == "deep" and drafter != "lookup":
            assert any(output.branches for output in outputs)

    check(**cell)


@pytest.mark.parametrize(
    ("prompts", "tokens"), [(4, 32), pytest.param(50, 256, marks=pytest.mark.full)]
)
@pytest.mark.parametrize("quantize", QUANTIZATIONS)
@pytest.mark.parametrize("dtype", sampled(CROSSED["dtype"], "auto"))
def test_many_long_greedy_outputs_equal_plain(model_of, dtype, quantize, prompts, tokens):
    """A rare near tie shows only over many prompts."""
    jobs = [Job(random_prompt(5 + seed, seed), tokens) for seed in range(prompts)]
    limits = Limits(320, prompts, width=6, prefill_tokens=1024, pages=20 * prompts)
    target, draft = model_of("llama"), model_of("llama", rms_norm_eps=0.3)
    spec = {"dtype": dtype, "quantize": quantize, "draft_quantize": "int8"}
    with LocalRanks(target, draft, limits, **spec) as ranks:
        expected = decode(ranks, jobs)
        for cost_model in ([None], COST_MODELS["changing"]):
            outputs = decode(ranks, jobs, width=6, cost_model=cost_model)
            assert outputs == expected
            check_drafts("model", outputs)


@pytest.mark.parametrize("drafter", sampled(DRAFTERS[1:], "dflash", "tree"))
@pytest.mark.parametrize("family", sampled(LLAMA_FAMILIES, LLAMA_FAMILIES[0]))
def test_every_width_equals_plain(start, family, drafter):
    with start(family, drafter) as (ranks, expected):
        lookup = misquoted(expected) if drafter == "lookup" else None
        for width in WIDTHS:
            for run in (decode, decode_alone):
                outputs = run(ranks, JOBS, width=width, lookup=lookup)
                assert outputs == expected, (width, run.__name__)
                check_drafts(drafter, outputs)


@pytest.mark.parametrize("chunks", sampled([(3, 16, 17, 245), (1, 2, 15, 64)], (3, 16, 17, 245)))
@pytest.mark.parametrize("drafter", ["model", "dflash", *CHAINS])
def test_every_prefill_chunk_gives_the_same_output_and_acceptance(start, drafter, chunks):
    with start("qwen3", drafter) as (ranks, expected):
        accepted = [output.accepted for output in decode(ranks, JOBS, width=4)]
        for chunk in chunks:
            outputs = decode(ranks, JOBS, width=4, chunk=chunk)
            assert outputs == expected, chunk
            assert [output.accepted for output in outputs] == accepted, chunk
