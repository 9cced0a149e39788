"""What only Qwen4 has: its table of n-grams, its indexer's options and its MTP head."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.masking_utils import create_compression_mask
from transformers.modeling_layers import MtpLayerHC

from tests.families.ggufs import draft_logits_of, opened, usual_error
from tests.families.test_converted import save_source
from tests.families.test_logits import error
from tests.support.decoding import LIMITS, Job, random_prompt
from tests.support.drafts import decode_questions
from tests.support.family_heads import text_model
from tests.support.llama_cpp import LlamaCpp
from tests.support.published import save_published
from tests.support.ranks import LocalRanks
from tests.support.tiny import EOS_ID, YARN, edit_json, save_byte_tokenizer
from tests.support.tiny_chains import chained, errors
from tests.support.tiny_families import (
    SETTINGS,
    family_model,
    randomised,
    settings_of,
    shared_model,
)
from truedraft_workers.loader.checkpoint import parse_config
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.utils.startup import SetupError

# An n-gram stops at an end token, which may also be its own last token.
WITH_ENDS = Job((*random_prompt(35, 0), EOS_ID, 7, EOS_ID, EOS_ID, *random_prompt(30, 1)), 4)
PLE = "model.language_model.layers.2.ple.ple_embedding"


def test_a_table_in_uneven_parts_is_split_among_ranks(tmp_path):
    model = family_model("qwen4_exp", split_ngram_parts=7)
    model.save_pretrained(tmp_path)
    assert f"{PLE}.ngram_embedding.shard_6.weight" in load_file(tmp_path / "model.safetensors")
    assert error(save_byte_tokenizer(tmp_path), model, WITH_ENDS, tp=3) < 2e-5


@pytest.mark.full
@pytest.mark.parametrize(
    "overrides",
    [
        {"ple_layer_ids": [3, 1], "ngram_size": 5, "ple_conv_kernel_size": 2, "seed": 9},
        {"ple_layer_ids": [], "norm_topk_prob": False, "hc_count": 2, "attention_bias": True},
        {"indexer_compress_ratio": 1, "eos_token_id": [7, EOS_ID]},
        {"indexer_compress_ratio": 16, "indexer_budget": 32},
        {"rope_parameters": SETTINGS["qwen4_exp"]["rope_parameters"] | YARN},
        {"rope_parameters": YARN | {"mrope_section": [4, 2, 2]}},
    ],
)
def test_options_are_followed(overrides, tmp_path):
    model = family_model("qwen4_exp", **overrides)
    folder = save_published(tmp_path, "qwen4_exp", model, **overrides)
    assert error(folder, model, WITH_ENDS, tp=2) < 2e-5


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ple_layer_ids": [2]}, "ple_layer_ids names layer 2 .* not recurrent"),
        ({"ple_layer_ids": [0]}, "ple_layer_ids names layer 0"),
        ({"eos_token_id": None}, "needs an eos_token_id"),
        ({"ple_embed_dim": 130}, "ple_embed_dim"),
        ({"ple_conv_kernel_size": 7}, "ple_conv_kernel_size"),
        ({"ngram_vocab_size_base": 2**30}, "too large"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ({"indexer_compress_ratio": 3}, "must divide 16"),
        ({"indexer_budget": 25}, "indexer_budget"),
        ({"indexer_head_dim": 4}, "indexer_head_dim"),
        ({"hc_count": 9}, "hc_count"),
        ({"output_gate_type": "relu"}, "output_gate_type"),
        ({"model_type": "qwen4"}, "ple_layer_ids"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(changes, cause):
    config = settings_of("qwen4_exp") | {"model_type": "qwen4_exp"} | changes
    with pytest.raises(SetupError, match=cause):
        parse_config(Fields("config.json", config))


def changed(folder, tensors):
    save_published(folder, "qwen4_exp", shared_model("qwen4_exp"))
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("ngram_heads_vocab_sizes", [53, 0, 61, 67], "outside its table"),
        ("ngram_heads_offsets", [0, 53, 112, 200], "outside its table"),
        ("layer_multipliers", [1, 2**62, 3], "overflow"),
    ],
)
def test_stored_hash_constants_are_checked(tmp_path, name, values, cause):
    folder = changed(tmp_path, {f"{PLE}.{name}": torch.tensor(values)})
    with pytest.raises(SetupError, match=cause), LocalRanks(opened(folder), None, LIMITS):
        pass


def test_a_table_in_fp8_has_one_scale_for_all_its_parts(tmp_path):
    model = family_model("qwen4_exp", split_ngram_parts=3)
    weights, scale = model.state_dict()[f"{PLE}.ngram_embedding.weight"], torch.tensor([0.01171875])
    codes = (weights / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    weights.copy_(codes.float() * scale)
    file = save_published(tmp_path, "qwen4_exp", model, split_ngram_parts=3) / "model.safetensors"
    method = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(tmp_path / "config.json", quantization_config=method)
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    for index, part in enumerate(codes.chunk(3)):
        tensors[f"{PLE}.ngram_embedding.shard_{index}.weight"] = part.clone()
    save_file(tensors, file)
    with pytest.raises(SetupError, match="FP8 with one weight_scale"):
        opened(tmp_path)
    save_file(tensors | {f"{PLE}.ngram_embedding.weight_scale": scale.bfloat16()}, file)
    assert error(tmp_path, model, WITH_ENDS, tp=2) < 2e-5


class Mtp(nn.Module):
    """transformers' layer, with a budget that leaves nothing out."""

    def __init__(self, family, target, **overrides):
        super().__init__()
        overrides |= {"layer_types": ["full_attention"], "ple_layer_ids": [], "indexer_budget": 512}
        body = text_model(family_model(family, num_hidden_layers=1, **overrides))
        mixer, self.config = body.hyper_connection_mixer, {"mtp_num_hidden_layers": 1}
        kinds = type(body.layers[0]), type(mixer.hc_norm), type(mixer)
        self.layer = randomised(MtpLayerHC(body.config, *kinds, 0), 1)
        self._target = SimpleNamespace(body=text_model(target), head=target.lm_head)

    def tensors(self):
        names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
        names |= {"e_proj": "fc_embedding", "h_proj": "fc_hidden", "mtp_block": "layers.0"}
        stored = ((*name.split(".", 1), each) for name, each in self.layer.state_dict().items())
        return {f"mtp.{names.get(top, top)}.{rest}": each for top, rest, each in stored}

    def target_streams(self, tokens, **_):
        body, seen = self._target.body, []
        with body.layers[-1].register_forward_hook(lambda *args: seen.append(args[-1])):
            body(tokens, use_cache=False)
        return SimpleNamespace(hidden_states=seen)

    def states_of(self, hidden_states):
        return hidden_states[-1]

    def forward(self, states, tokens):
        body, seen = self._target.body, []
        embedded = body.embed_tokens(tokens)
        angles = body.rotary_emb(embedded, torch.arange(tokens.shape[1]).view(1, 1, -1))
        mask = create_compression_mask(self.layer.config, embedded, None, None)
        with self.layer.mtp_block.register_forward_hook(lambda *args: seen.append(args[-1])):
            mixed = self.layer(embedded, states, angles, mask, None, None)
        return self._target.head(mixed), seen[0]


def test_the_mtp_head_s_logits_match_over_rounds_with_rejections(tmp_path):
    model = shared_model("qwen4_exp")
    head = Mtp("qwen4_exp", model)
    target = opened(save_published(tmp_path, "qwen4_exp", model, extra=head.tensors()))
    job = Job(random_prompt(29, 0), 7, SamplingParams(1.5, 0))
    with LocalRanks(target, target.mtp_head, LIMITS, 2, dtype="float32") as ranks:
        rounds, asked = decode_questions(ranks, [job], width=3, chunk=11)
    accepted = [len(round_.tokens) - 1 for round_ in rounds]
    assert max(accepted) > 0 and min(accepted[:-1]) < 3
    assert max(errors(asked, chained(head, head.target_streams))) < 1e-4


@pytest.mark.full
def test_the_mtp_head_matches_in_the_model_s_gguf_file_and_in_its_own(tmp_path):
    """The converter joins its two projections, which changes the order of their sums."""
    folder, tools = save_source(tmp_path / "source", "qwen4_exp", Mtp), LlamaCpp()
    source, whole = opened(folder), opened(tools.convert(folder, tmp_path / "whole.gguf"))
    head = opened(tools.convert(folder, tmp_path / "mtp-model.gguf", "--mtp"))
    tools.close()
    found = draft_logits_of(whole, whole.mtp_head, dtype="float32")
    assert usual_error(found, draft_logits_of(source, source.mtp_head, dtype="float32")) < 1e-5
    assert torch.equal(draft_logits_of(source, head, 2, "float32"), found)
