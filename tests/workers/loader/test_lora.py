"""Adapters that PEFT saved give the weights of its merge, and the logits of its unmerged model."""

import copy
import re
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.support.decoding import LIMITS, Job
from tests.support.logits import decode_logits, error_over_range, load_reference
from tests.support.ranks import LocalRanks
from tests.support.tiny import edit_json, save_byte_tokenizer, save_tiny, tiny_model
from tests.support.tiny_families import family_model, oracle_logits
from tests.support.tiny_gguf import TinyGguf, coded
from tests.support.written_gguf import HIDDEN, write_llama
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.checkpoints import open_checkpoints, pin_revisions
from truedraft_workers.loader.checkpoint import open_adapter, open_checkpoint, outline_checkpoint
from truedraft_workers.loader.fingerprint import with_digests
from truedraft_workers.loader.lora_merge import add_product
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.loader.sources import resolve_commit
from truedraft_workers.loader.tokenizer import load_tokenizer
from truedraft_workers.utils.startup import SetupError, WeightsChangedError, no_progress

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
JOB = Job((5, 200, 17, 90), 3)


def save_lora(folder, model, *, saving=(), **settings):
    """Changes every trainable tensor, as training would."""
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    tuned = get_peft_model(model, config).eval()
    generator = torch.Generator().manual_seed(1)
    for name, each in tuned.named_parameters():
        if each.requires_grad:
            noise = 0.1 * torch.randn(each.shape, generator=generator)
            each.data.copy_(noise if "lora_" in name else each.data + noise)
    tuned.save_pretrained(folder, **dict(saving))
    return tuned


def adapted(model, lora, revision=None):
    return open_checkpoint(str(model), lora=open_adapter(str(lora), revision))


def weights_of(checkpoint):
    reader = ShardReader(checkpoint, 0, 1)
    return {name: reader.tensor(name) for name in checkpoint.tensors}


def logits_of(checkpoint, **spec):
    with LocalRanks(checkpoint, None, LIMITS, **spec) as ranks:
        return decode_logits(ranks, JOB)


def assert_computes(checkpoint, tuned, base):
    sequence, logits = logits_of(checkpoint, dtype="float32")
    assert error_over_range(logits, oracle_logits(tuned, sequence[:-1])[-3:]) < 1e-4
    assert error_over_range(logits[:, :257], oracle_logits(base, sequence[:-1])[-3:]) > 1e-2


@pytest.fixture
def lora(tmp_path, llama):
    save_lora(tmp_path / "lora", load_reference(llama))
    return tmp_path / "lora"


VOCABULARIES = ["embed_tokens", "lm_head"]
SETTINGS = {
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"q_proj": 2, r"layers\.1\..*_proj": 7},
        "alpha_pattern": {"^model.layers.0.mlp.up_proj": 20},
    },
    "biases": {"bias": "all", "fan_in_fan_out": True, "target_modules": r".*\.[qv]_proj"},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "both": {"target_modules": VOCABULARIES},
    "both tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved embedding": {"modules_to_save": ["embed_tokens", "norm"]},
    "saved head": {"modules_to_save": ["lm_head"], "saving": {"save_embedding_layers": True}},
    "saved tied": {"modules_to_save": VOCABULARIES, "ensure_weight_tying": True},
    "pickled": {
        "layers_to_transform": [1],
        "target_modules": ["o_proj"],
        "saving": {"safe_serialization": False},
    },
}


@pytest.mark.parametrize("case", SETTINGS)
def test_a_tied_model_computes_what_peft_does(tmp_path, case):
    folder = save_tiny(
        tmp_path / "base", "qwen2", dtype="float32", tie_word_embeddings=True, num_hidden_layers=2
    )
    tuned = save_lora(tmp_path / "lora", load_reference(folder), **SETTINGS[case])
    checkpoint = adapted(folder, tmp_path / "lora")
    assert_computes(checkpoint, tuned, load_reference(folder))
    if case in ("patterns", "saved tied"):
        assert checkpoint.config.tie_word_embeddings


FUSED = {
    "target_modules": ["q_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight"],
    "rank_pattern": {"gate_up_proj": 6},
    "alpha_pattern": {"gate.weight": 2},
}


@pytest.mark.parametrize(("family", "settings"), [("qwen3_moe", FUSED), ("qwen3_5_moe", {})])
def test_experts_and_multimodal_models(tmp_path, caplog, family, settings):
    base = family_model(family)
    base.save_pretrained(tmp_path / "base")
    save_byte_tokenizer(tmp_path / "base")
    tuned = save_lora(tmp_path / "lora", copy.deepcopy(base), **settings)
    checkpoint = adapted(tmp_path / "base", tmp_path / "lora")
    assert ("visual" in caplog.text) == (family == "qwen3_5_moe")
    assert_computes(checkpoint, tuned, base)

    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = open_checkpoint(str(save_byte_tokenizer(tmp_path / "merged")))
    torch.testing.assert_close(weights_of(checkpoint), weights_of(merged), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_are_those_of_pefts_merge_rounded_once(tmp_path, dtype):
    folder = save_tiny(tmp_path / "base", dtype=str(dtype).removeprefix("torch."))
    tuned = save_lora(tmp_path / "lora", load_reference(folder), modules_to_save=["lm_head"])
    ours = weights_of(adapted(folder, tmp_path / "lora"))
    for name, merged in tuned.merge_and_unload().state_dict().items():
        expected = merged.to(dtype).float()
        assert (ours[name] != expected).float().mean() < 2e-3
        torch.testing.assert_close(ours[name], expected, rtol=torch.finfo(dtype).eps, atol=1e-7)


def test_the_product_is_exact_so_no_order_of_sums_changes_it():
    generator = torch.Generator().manual_seed(0)
    sizes = 10 ** torch.linspace(-6, 6, 64)
    left = torch.randn(70, 64, generator=generator) * sizes
    right = torch.randn(64, 4100, generator=generator) / sizes[:, None]
    # Halves that cancel leave nothing but the rounding errors of the sum.
    zeros, order = torch.zeros(70, 4100), torch.randperm(128, generator=generator)
    twice = torch.cat([left, -left], 1)[:, order], torch.cat([right, right])[order]
    assert not add_product(zeros, *twice, 0.3, torch.float32).view(torch.int32).any()

    whole = add_product(zeros, left, right, 1.0, torch.float32)
    assert torch.equal(whole[69:], add_product(zeros[69:], left[69:], right, 1.0, torch.float32))
    assert (whole - left.double() @ right.double()).abs().max() < 5e-7 * whole.abs().max()


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_ranks_give_the_bits_of_a_merged_checkpoint(tmp_path, llama, lora, quantize):
    checkpoint, merged = adapted(llama, lora), shutil.copytree(llama, tmp_path / "merged")
    tensors = {name: each.bfloat16() for name, each in weights_of(checkpoint).items()}
    save_file(tensors, merged / "model.safetensors")
    _, expected = logits_of(open_checkpoint(str(merged)), quantize=quantize)
    assert torch.equal(logits_of(checkpoint, tp=3, threads=2, quantize=quantize)[1], expected)


def test_a_gguf_is_merged_in_the_models_order_of_rows_unless_it_is_quantized(tmp_path):
    file = write_llama(tmp_path / "base.gguf")
    sizes = {"hidden_size": HIDDEN, "intermediate_size": HIDDEN, "num_attention_heads": 2}
    model = tiny_model(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    model.load_state_dict(weights_of(open_checkpoint(str(file))), strict=False)
    merged = save_lora(tmp_path / "lora", model).merge_and_unload().state_dict()
    checkpoint = adapted(file, tmp_path / "lora")
    assert checkpoint.tensors["model.layers.0.self_attn.q_proj.weight"].conversion.rows
    for name, ours in weights_of(checkpoint).items():
        if "lm_head" not in name:
            torch.testing.assert_close(ours, merged[name], rtol=1e-6, atol=1e-7)

    codes = {"blk.0.attn_q.weight": coded(np.ones((HIDDEN, HIDDEN), np.float32), "Q8_0")}
    quantized = TinyGguf.read(file).changed(tensors=codes).write(tmp_path / "q8_0.gguf")
    with pytest.raises(SetupError, match=r"has quantized.*16 or 32 bits.*--quantize"):
        adapted(quantized, tmp_path / "lora")


def test_a_resized_vocabulary_comes_with_its_tokenizer(tmp_path):
    folder, lora = save_tiny(tmp_path / "base", dtype="float32"), tmp_path / "lora"
    tokenizer, model = AutoTokenizer.from_pretrained(folder), load_reference(folder)
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = "{{ messages[0].content }}<end>"
    model.resize_token_embeddings(258, mean_resizing=False)
    tuned = save_lora(lora, model)
    tokenizer.save_pretrained(lora)
    checkpoint = adapted(folder, lora)
    assert checkpoint.generation.eos_token_ids == {256, 257}
    assert load_tokenizer(checkpoint.folder).chat_template == tokenizer.chat_template
    assert_computes(checkpoint, tuned, load_reference(folder))

    save_file({k: t for k, t in load_file(lora / WEIGHTS).items() if "lora" in k}, lora / WEIGHTS)
    with pytest.raises(SetupError, match="258 tokens, and the embedding only 257"):
        adapted(folder, lora)
    (lora / "tokenizer.json").unlink()
    with pytest.raises(SetupError, match="of its own and no tokenizer"):
        adapted(folder, lora)


def test_digests_cover_the_adapter_but_not_its_place(tmp_path, llama, lora):
    first = with_digests(adapted(llama, lora))
    assert first.digests != with_digests(open_checkpoint(str(llama))).digests
    beside = shutil.copytree(lora, shutil.copytree(llama, tmp_path / "both"), dirs_exist_ok=True)
    assert with_digests(adapted(beside, beside)).digests == first.digests
    with pytest.raises(SetupError, match=f"--model {beside} --lora {beside}"):
        adapted(beside, lora)
    with pytest.raises(SetupError, match=f"--model {llama} --lora {lora}"):
        open_checkpoint(str(lora))
    edit_json(beside / CONFIG, lora_alpha=7)
    assert with_digests(adapted(beside, beside)).digests != first.digests

    with (lora / WEIGHTS).open("r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
    with pytest.raises(WeightsChangedError, match="or its adapter"):
        logits_of(first)


def test_hub_adapters_are_checked_before_the_download_and_pinned(tmp_path, hub, llama, lora):
    hub.publish("acme/other", save_tiny(tmp_path / "other", hidden_size=64))
    commits = hub.publish("acme/base", llama), hub.publish("acme/lora", save_byte_tokenizer(lora))
    with pytest.raises(SetupError, match="has shape"):
        adapted("acme/other", "acme/lora")
    assert outline_checkpoint("acme/base", None, lora=open_adapter("acme/lora")).adapter
    assert "model.safetensors" not in hub.downloads()

    options = EngineOptions("acme/base", lora="acme/lora")
    own = open_checkpoints(options, no_progress)
    pinned = pin_revisions(options, own)
    assert (pinned.revision, pinned.lora_revision) == commits
    assert resolve_commit("acme/lora", None) == commits[1]
    moved = shutil.copytree(lora, tmp_path / "moved")
    edit_json(moved / CONFIG, lora_alpha=1)
    hub.publish("acme/lora", moved)
    later, _ = open_checkpoints(pinned, no_progress)
    assert with_digests(later).digests == with_digests(own[0]).digests


REFUSED_SETTINGS = [
    ({"peft_type": "IA3"}, "peft_type IA3"),
    ({"task_type": "SEQ_CLS"}, "task_type SEQ_CLS"),
    ({"use_dora": True}, "DoRA"),
    ({"alora_invocation_tokens": [3]}, "aLoRA"),
    ({"lora_bias": True}, "lora_bias"),
    ({"trainable_token_indices": [0]}, "trainable_token_indices"),
    ({"layer_replication": [[0, 2], [1, 4]]}, "layer_replication"),
    ({"init_lora_weights": "pissa_niter_4"}, "change the base model"),
    ({"use_novelty": 1}, "use_novelty"),
    ({"r": 0}, "r in adapter_config.json must be"),
    ({"r": 8}, "call for [8, "),
    ({"rank_pattern": {"(": 2}}, "no regular expression"),
    ({"target_modules": ["q_proj"]}, "target_modules leaves out"),
]
REFUSED_TENSORS = [
    ({f"{QUERY}.lora_B.weight": None}, "lacks lora_B"),
    ({f"{QUERY}.lora_B.weight": torch.ones(32, 4)}, "has shape [32, 4]"),
    ({f"{QUERY}.lora_B.weight": torch.ones(64, 4).int()}, "dtype I32"),
    ({f"{QUERY}.lora_B.weight": torch.ones(64, 4) / 0}, "NaN or an infinity"),
    ({f"{QUERY}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector fits no"),
    ({"base_model.model.score.weight": torch.ones(2, 96)}, "score.weight fits no"),
    ({"base_model.model.lm_head.weight": torch.ones(260, 96)}, "LM head 260"),
]


def test_what_a_merge_cannot_follow_is_refused_by_name(llama, lora):
    config, tensors = (lora / CONFIG).read_text(), load_file(lora / WEIGHTS)
    tensors = {name: each.clone() for name, each in tensors.items()}
    for settings, cause in REFUSED_SETTINGS:
        edit_json(lora / CONFIG, **settings)
        with pytest.raises(SetupError, match=re.escape(cause)):
            adapted(llama, lora)
        (lora / CONFIG).write_text(config)
    for changes, cause in [*REFUSED_TENSORS, (dict.fromkeys(tensors), "no tensors")]:
        save_file({k: t for k, t in (tensors | changes).items() if t is not None}, lora / WEIGHTS)
        with pytest.raises(SetupError, match=re.escape(cause)):
            weights_of(adapted(llama, lora))


def test_what_names_no_peft_adapter_is_refused(hub, llama, lora):
    (converted := llama.parent / "converted").mkdir()
    (converted / "lora.gguf").touch()
    hub.publish("acme/converted", converted)
    hub.publish("acme/base", llama)
    for name, revision, cause in [
        (str(converted / "lora.gguf"), None, "in GGUF"),
        (str(converted), None, "in GGUF"),
        ("acme/converted", None, "in GGUF"),
        ("acme/base", None, f"no {CONFIG}"),
        (str(llama), None, f"no {CONFIG}"),
        (str(lora / WEIGHTS), None, "give the folder"),
        (str(lora), "main", "needs a hub id"),
        (None, "main", "needs an adapter"),
        ("", None, "is empty"),
    ]:
        with pytest.raises(SetupError, match=cause):
            open_adapter(name, revision)
