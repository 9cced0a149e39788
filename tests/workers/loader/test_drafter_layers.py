"""EAGLE-3 drafters whose layer is not quite what its `model_type` says, or has another rope."""

import pytest
from transformers.models.llama import modeling_llama
from transformers.models.phi3 import modeling_phi3

from tests.support.decoding import LIMITS, Job, random_prompt
from tests.support.drafts import decode_questions
from tests.support.logits import load_reference
from tests.support.ranks import LocalRanks
from tests.support.tiny import YARN, edit_json
from tests.support.tiny_chains import TinyEagle3, chained, errors
from truedraft_workers.loader.checkpoint import open_checkpoint


def error(target, folder, overrides=(), **written):
    model = load_reference(target.folder)
    network = TinyEagle3(model, **dict(overrides))
    edit_json(network.save(folder) / "config.json", **written)
    with LocalRanks(target, open_checkpoint(str(folder)), LIMITS, dtype="float32") as ranks:
        _, asked = decode_questions(ranks, [Job(random_prompt(27, 0), 4)], width=3, chunk=11)
    return max(errors(asked, chained(network, model)))


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "phi3"])
def test_llama_s_layer_may_go_by_the_target_s_model_type(tiny, tmp_path, model_type):
    assert error(tiny(), tmp_path, model_type=model_type) < 1e-4


@pytest.mark.parametrize("share", [1.0, 0.5])
def test_yarn_over_all_or_part_of_a_head(tiny, tmp_path, monkeypatch, share):
    # Llama's own function cannot leave columns out.
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", modeling_phi3.apply_rotary_pos_emb)
    rope = YARN | {"partial_rotary_factor": share}
    assert error(tiny(), tmp_path, {"rope_parameters": rope}) < 1e-4
