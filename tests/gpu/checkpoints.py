"""A tiny target and its DFlash drafter, made without the libraries that a GPU machine may lack."""

import json

import torch
from safetensors.torch import save_file

from benchmarks.random_weights import LLAMA_8B, LLAMA_8B_DFLASH, shapes_of
from tests.support.coordinator import byte_tokenizer

_SIZES = {
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
TARGET = {**LLAMA_8B, **_SIZES, "eos_token_id": 256}
_DRAFTER = {
    **LLAMA_8B_DFLASH,
    **_SIZES,
    "num_target_layers": 1,
    "dflash_config": {"mask_token_id": 255, "target_layer_ids": [0]},
}


def save_pair(folder):
    return _save(folder / "target", TARGET), _save(folder / "drafter", _DRAFTER)


def _save(folder, config):
    folder.mkdir()
    generator, tensors = torch.Generator().manual_seed(len(config)), {}
    for name, shape in shapes_of(config).items():
        noise = torch.randn(shape, generator=generator)
        gain = 1.0 if "embed_tokens" in name else 1.5 / shape[-1] ** 0.5
        tensors[name] = (1 + noise / 4 if len(shape) == 1 else gain * noise).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return str(folder)
