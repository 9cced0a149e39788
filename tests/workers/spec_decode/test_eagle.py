"""MTP and EAGLE-3 against references. Output cannot show a drafter's faults; its logits do."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.support.cost_models import COST_MODELS
from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.drafts import assert_choices_match, decode_questions
from tests.support.logits import load_reference
from tests.support.ranks import LocalRanks
from tests.support.tiny_chains import (
    CHAINS,
    TinyEagle3,
    TinyMtp,
    chained,
    errors,
    hidden_states_of,
)
from truedraft_workers.config.drafter import MtpConfig
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.protocol.cost_model import PRIORS, network_bucket
from truedraft_workers.protocol.sampling_params import SamplingParams

# The noise that they share makes a random drafter agree with its target now and then.
JOB = Job(random_prompt(27, 0), 30, SamplingParams(4.0, 0))
WIDTH = 3
(DEEP,) = COST_MODELS["deep"]
FULL = pytest.mark.full

VARIANTS = {
    "mtp": ("llama", {}),
    "mtp under Qwen's names": ("qwen3", {"layout": "qwen"}),
    "mtp with biases": ("qwen2", {}),
    "mtp with its own vocabulary": ("llama", {}),
    "eagle3": ("llama", {"draft_vocab_size": 230}),
    "eagle3 with every id": ("qwen3", {}),
    "eagle3 of its own size": (
        "llama",
        {"own_embedding": True, "hidden_size": 72, "target_hidden_size": 96}
        | {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 24},
    ),
}


@pytest.fixture(scope="module")
def pair_of(tiny, tmp_path_factory):
    @functools.cache
    def make(variant):
        family, options = VARIANTS[variant]
        # Deep enough for the three usual taps to differ.
        target = tiny(family, num_hidden_layers=8, intermediate_size=64)
        model, folder = load_reference(target.folder), tmp_path_factory.mktemp("chain")
        if variant.startswith("mtp"):
            network = TinyMtp(model, own_vocabulary="own vocabulary" in variant)
            target = open_checkpoint(str(network.save(folder, target.folder, **options)))
            draft = target.mtp_head
        else:
            network = TinyEagle3(model, **options)
            draft = open_checkpoint(str(network.save(folder)))
        expected = chained(network, model)
        return SimpleNamespace(
            target=target, draft=draft, model=model, network=network, expected=expected
        )

    return make


def run(pair, jobs=(JOB,), tp=1, draft=None, spec=(), **options):
    spec = {"dtype": "float32", **dict(spec)}
    with LocalRanks(pair.target, draft or pair.draft, LIMITS, tp, **spec) as ranks:
        return decode_questions(ranks, jobs, **{"width": WIDTH, "chunk": 11, **options})


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(
    "variant", [name if name in CHAINS else pytest.param(name, marks=FULL) for name in VARIANTS]
)
def test_logits_match_at_every_depth_over_rounds_with_rejections(pair_of, variant, tp):
    pair = pair_of(variant)
    rounds, asked = run(pair, tp=tp)
    accepted = [len(round_.tokens) - 1 for round_ in rounds]
    assert {(count > 0) + (count == WIDTH) for count in accepted} == {0, 1, 2}
    assert len(asked) == sum(round_.tree.step.width for round_ in rounds)
    assert max(errors(asked, pair.expected)) < 1e-4


def test_first_drafts_are_those_of_transformers_own_loop(pair_of):
    pair = pair_of("mtp")

    @torch.no_grad()
    def expected(committed, _):
        states = hidden_states_of(pair.model, committed[:-1])[-1]
        positions = torch.arange(1, len(committed))[None]
        tokens = torch.tensor([committed[1:]])
        return pair.network.model(tokens, states, None, positions, None)[1][0, 0]

    assert max(errors(run(pair, width=1)[1], expected)) < 1e-4


@pytest.mark.parametrize("kind", CHAINS)
def test_a_batch_with_a_prompt_of_one_token_and_one_across_a_segment_s_edge(pair_of, kind):
    jobs = [
        Job(random_prompt(length, seed), 9, SamplingParams(8.0, seed))
        for seed, length in enumerate([1, 16, 251])
    ]
    pair = pair_of(kind)
    assert max(errors(run(pair, jobs, chunk=48)[1], pair.expected)) < 1e-4


@pytest.mark.parametrize("early", [(1, 4, 5), (2, 3, 5), (2, 4, 4)])
def test_an_eagle3_tap_one_layer_early_fails_the_comparison(pair_of, early):
    pair = pair_of("eagle3")
    misread = replace(pair.draft, drafter=replace(pair.draft.drafter, taps=early))
    assert min(errors(run(pair, draft=misread)[1], pair.expected)) > 5e-3


def test_an_mtp_tap_one_layer_early_fails_the_comparison(pair_of, monkeypatch):
    pair = pair_of("mtp")
    monkeypatch.setattr(MtpConfig, "taps_in", lambda _, layers: (layers - 1,))
    assert min(errors(run(pair)[1], pair.expected)) > 5e-3


@pytest.mark.parametrize("kind", CHAINS)
def test_a_state_paired_with_its_own_token_fails_the_comparison(pair_of, kind):
    pair = pair_of(kind)

    def expected(committed, path):
        states = pair.network.states_of(hidden_states_of(pair.model, committed))[:, 1:]
        return pair.network(states, torch.tensor([committed[1:]]))[0][0, -1].detach()

    assert min(errors(run(pair, width=1)[1], expected)) > 5e-3


@pytest.mark.parametrize("kind", CHAINS)
@pytest.mark.parametrize(("quantize", "least"), [(None, 1e-4), ("int8", 1e-3), ("int4", 1e-2)])
def test_rounded_and_quantized_logits_stay_close(pair_of, kind, quantize, least):
    pair = pair_of(kind)
    _, asked = run(pair, tp=2, spec={"dtype": "auto", "draft_quantize": quantize})
    assert least < max(errors(asked, pair.expected)) < 50 * least + 0.02


@pytest.mark.parametrize("kind", CHAINS)
@pytest.mark.parametrize(("costs", "tp"), [("changing", 3), pytest.param("deep", 1, marks=FULL)])
def test_every_node_of_a_tree_has_its_own_state(pair_of, kind, costs, tp):
    pair = pair_of(kind)
    jobs = [Job(random_prompt(9 + seed, seed), 20, SamplingParams(2.5, seed)) for seed in range(2)]
    # Equal acceptance rates make wide trees, however sure the drafter is.
    cost_model = [
        replace(each, acceptance_rates=(*PRIORS[:2], *[0.25] * len(PRIORS)))
        for each in COST_MODELS[costs]
    ]
    rounds, asked = run(pair, jobs, tp, width=12, cost_model=cost_model)
    assert max(errors(asked, pair.expected)) < 1e-4
    fed = [[node.depth for node in round_.tree.fed] for round_ in rounds]
    assert any(depths.count(1) > 1 and depths.count(2) > 1 for depths in fed)
    runners_up = sum(
        node.choices[0].token != token
        for round_ in rounds
        for node, token in zip(round_.tree.path(round_.tokens), round_.tokens[:-1], strict=False)
        if node.choices
    )
    assert runners_up > 1, "later drafts must come from states of displaced rows"


@pytest.mark.parametrize("kind", CHAINS)
def test_it_goes_on_from_lookup_s_drafts_with_its_own_confidences(pair_of, kind):
    pair, job = pair_of(kind), Job(random_prompt(20, 0), 16)
    with LocalRanks(pair.target, None, LIMITS, dtype="float32") as ranks:
        (plain,) = decode(ranks, [job])
    lookup = {job: (*job.prompt, *plain.tokens[:7], 0, *plain.tokens[8:])}
    acceptance_rates = list(PRIORS)
    for length in range(1, 10):
        acceptance_rates[network_bucket(0.0, length, lookup_agrees=True)] = 0.9
    cost_model = [replace(DEEP, acceptance_rates=tuple(acceptance_rates))]
    rounds, asked = run(pair, [job], width=8, cost_model=cost_model, lookup=lookup)
    assert len(rounds) < 8
    assert any(each.path == tuple(plain.tokens[1:4]) for each in asked)
    for each in asked:
        assert_choices_match(each.choices, pair.expected(each.committed, each.path))


@pytest.mark.parametrize("kind", CHAINS)
def test_a_round_takes_one_pass_for_each_draft_of_a_chain(pair_of, kind):
    pair, rounds = pair_of(kind), []
    jobs = [replace(JOB, sampling=SamplingParams(8.0, seed)) for seed in range(3)]
    with LocalRanks(pair.target, pair.draft, LIMITS) as ranks:
        run_plan = ranks.run
        ranks.run = lambda plan: rounds.append((plan, run_plan(plan))) or rounds[-1][1]
        decode(ranks, jobs, width=WIDTH)
    for plan, result in rounds:
        widths = [step.width for step in plan.steps]
        expected = [sum(width > depth for width in widths) for depth in range(max(widths))]
        assert [rows for rows, _ in result.draft_passes] == expected
