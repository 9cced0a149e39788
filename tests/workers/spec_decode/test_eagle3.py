"""EAGLE-3 against the `speculators` package, on checkpoints that it saves."""

import functools

import pytest
import torch
from transformers import AutoConfig

from tests.support.decoding import LIMITS, Job, random_prompt
from tests.support.drafts import decode_questions
from tests.support.logits import load_reference
from tests.support.ranks import LocalRanks
from tests.support.speculators import import_speculators
from tests.support.tiny_chains import errors, hidden_states_of, in_target_ids, randomise, some_ids
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.protocol.sampling_params import SamplingParams

JOB = Job(random_prompt(27, 0), 24, SamplingParams(8.0, 0))
WIDTH = 3

VARIANTS = {
    "usual": {},
    "norm_before_residual": {"norm_before_residual": True},
    "norm_before_fc": {"norm_before_fc": True},
    "fc_norm": {"fc_norm": True},
    "norm_output": {"norm_output": True},
    "all that go together": {"norm_before_residual": True, "fc_norm": True, "norm_output": True},
    "embedding and last state": {"eagle_aux_hidden_state_layer_ids": [4, 0]},
    "qwen3 layer with every id": {"model_type": "qwen3", "draft_vocab_size": 257},
}
SAMPLE = ("norm_before_fc", "all that go together")
"""Between them, every switch is on and off."""

pytestmark = [
    pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated"),
    pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated"),
]


def package_model(target, model_type="llama", draft_vocab_size=230, window=(), **settings):
    package = import_speculators()
    layer = AutoConfig.for_model(
        model_type,
        vocab_size=257,
        hidden_size=96,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        rope_parameters={"rope_type": "default", "rope_theta": 20000.0},
        attn_implementation="eager",
        **dict(window),
    )
    config = package.Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=draft_vocab_size,
        speculators_config=package.SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[package.proposals.GreedyTokenProposalConfig()],
            default_proposal_method="greedy",
            verifier=package.VerifierConfig.from_pretrained(str(target.folder)),
        ),
        **{"eagle_aux_hidden_state_layer_ids": [1, 2, 3]} | settings,
    )
    network, ids = randomise(package.Eagle3DraftModel(config), 0), some_ids(257, draft_vocab_size)
    network.load_vocab_mappings(torch.isin(torch.arange(257), ids), ids - torch.arange(len(ids)))
    return network, ids


def package_logits(network, ids, model):
    """Its training pass feeds each row's state back with the next tokens, as a chain does."""
    steps = []
    network.lm_head.register_forward_hook(lambda *call: steps.append(call[-1][0]))

    @functools.cache
    @torch.no_grad()
    def expected(committed, path):
        text = (*committed, *path)
        states = hidden_states_of(model, text[:-1])
        tapped = torch.cat([states[tap] for tap in network.target_layer_ids], dim=-1)
        tokens = torch.tensor([text[1:]])
        network(tapped, tokens, torch.zeros_like(tokens), ttt_steps=1 + len(path))
        return in_target_ids(steps[-1][len(committed) - 2], ids, 257)

    return expected


@pytest.mark.parametrize(
    "variant",
    [name if name in SAMPLE else pytest.param(name, marks=pytest.mark.full) for name in VARIANTS],
)
def test_logits_match_the_package_s_at_every_depth_over_rounds(tiny, tmp_path, variant):
    target = tiny()
    network, ids = package_model(target, **VARIANTS[variant])
    network.save_pretrained(tmp_path)
    expected = package_logits(network, ids, load_reference(target.folder))
    for tp in (1, 2):
        with LocalRanks(
            target, open_checkpoint(str(tmp_path)), LIMITS, tp, dtype="float32"
        ) as ranks:
            rounds, asked = decode_questions(ranks, [JOB], width=WIDTH, chunk=11)
        accepted = [len(round_.tokens) - 1 for round_ in rounds]
        assert min(accepted[:-1]) == 0 and max(accepted[:-1]) > 1
        assert max(errors(asked, expected)) < 1e-4


@pytest.mark.parametrize("size", [5, pytest.param(20, marks=pytest.mark.full)])
def test_first_drafts_match_the_package_s_under_a_sliding_window(tiny, tmp_path, size):
    """For later ones its training pass keeps the first one's window, where ours slides on."""
    window = {
        "use_sliding_window": True,
        "sliding_window": size,
        "layer_types": ["sliding_attention"],
    }
    network, ids = package_model(tiny(), "qwen3", window=window)
    network.save_pretrained(tmp_path)
    with LocalRanks(tiny(), open_checkpoint(str(tmp_path)), LIMITS, dtype="float32") as ranks:
        _, asked = decode_questions(ranks, [JOB], width=WIDTH, chunk=11)
    expected = package_logits(network, ids, load_reference(tiny().folder))
    assert max(errors([each for each in asked if not each.path], expected)) < 1e-4
