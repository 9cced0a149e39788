"""Tiny random checkpoints, written by the libraries that write real ones."""

import copy
import json
from pathlib import Path

import torch
from dflash.model import DFlashDraftModel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils import logging

logging.disable_progress_bar()

EOS_TOKEN = "<|end|>"
EOS_ID = 256
CHAT_TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)

# Three and five panels of 32 columns, so that shards come out uneven, or empty.
_GEOMETRY = {
    "vocab_size": 257,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
}
# One entry here gets a Llama-like family compared with transformers, and put through the tests of
# batch invariance. Families with experts or other kinds of cache go in `tiny_families.py`.
_FAMILIES = {
    # With 16 dimensions, these bands keep two frequencies, blend one and stretch five.
    "llama": {
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 10000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "qwen2": {"rope_parameters": {"rope_type": "default", "rope_theta": 50000.0}},
    "qwen3": {"rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0}},
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
LLAMA_FAMILIES = tuple(_FAMILIES)


def longrope(pairs, original):
    return {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1 + pair / 10 for pair in range(pairs)],
        "long_factor": [1.1 + pair * 1.3 for pair in range(pairs)],
        "original_max_position_embeddings": original,
    }


def save_tiny(
    folder, family="llama", *, seed=0, dtype="bfloat16", sharded=False, **config_overrides
) -> Path:
    """A random model with the byte tokenizer. Overrides are `config.json` keys.

    For example `tie_word_embeddings=True`. transformers wants a Llama's hidden size to be a
    multiple of its head count.
    """
    model = tiny_model(family, seed=seed, **config_overrides)
    model.to(getattr(torch, dtype)).save_pretrained(
        folder, max_shard_size="150KB" if sharded else "1GB"
    )
    return save_byte_tokenizer(folder, with_eos=model.config.vocab_size > EOS_ID)


def tiny_model(family="llama", *, seed=0, **config_overrides):
    """The fp32 transformers model that `save_tiny` rounds and saves."""
    settings = copy.deepcopy(_GEOMETRY | _FAMILIES[family] | config_overrides)
    settings.setdefault("bos_token_id", None)
    settings.setdefault("eos_token_id", EOS_ID if settings["vocab_size"] > EOS_ID else None)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    return _randomise(model, seed)


def save_tiny_dflash(
    folder, target_folder, *, seed=0, block_size=17, dtype="bfloat16", **overrides
) -> Path:
    """A random z-lab DFlash drafter that fits a target. Like the real ones, it has no tokenizer.

    Overrides are `config.json` keys, or those of its `dflash_config`.
    """
    model = tiny_dflash_model(target_folder, seed=seed, block_size=block_size, **overrides)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return Path(folder)


def tiny_dflash_model(target_folder, *, seed=0, block_size=17, **overrides):
    """The fp32 `dflash` model that `save_tiny_dflash` rounds and saves."""
    target = json.loads((Path(target_folder) / "config.json").read_text())
    layers = target["num_hidden_layers"]
    nested = {"mask_token_id": 255, "target_layer_ids": sorted({0, max(0, layers - 2)})}
    for key in (*nested, "input_embedding_scale", "output_multiplier", "final_logit_softcapping"):
        if key in overrides:
            nested[key] = overrides.pop(key)
    settings = {key: target[key] for key in _GEOMETRY} | {
        "num_hidden_layers": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 20000.0},
        "block_size": block_size,
        "num_target_layers": layers,
        "dflash_config": nested,
    }
    return _randomise(DFlashDraftModel(Qwen3Config(**settings | overrides)), seed)


def save_byte_tokenizer(folder, *, with_eos=True) -> Path:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 is EOS. Nothing is added to a prompt."""
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=EOS_TOKEN if with_eos else None,
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)
    return Path(folder)


def edit_json(path, *, remove=(), **changes):
    """Sets and removes top-level keys of a saved file, such as `folder / "config.json"`."""
    content = json.loads(path.read_text()) | changes
    for key in remove:
        del content[key]
    path.write_text(json.dumps(content))


@torch.no_grad()
def _randomise(model, seed):
    """The usual start (tiny matrices, norms of one, biases of zero) would hide most mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name == "model.norm.weight":
            # Mixed signs, or a tied head would favour the token that it has just read.
            parameter.copy_(0.25 * noise)
        elif name.endswith("norm.weight"):
            parameter.copy_(1 + 0.25 * noise)
        elif name.endswith(".bias"):
            parameter.copy_(0.2 * noise)
        elif "embed_tokens" in name or "lm_head" in name:
            parameter.copy_(noise)
        else:
            # Sharp attention keeps positions distinct, where an average would make them alike.
            gain = 1.5 if "q_proj" in name or "k_proj" in name else 1.0
            parameter.copy_(gain * noise / parameter.shape[1] ** 0.5)
    return model.eval()
