"""Checkpoints with random weights in real shapes. A pass costs the same whatever their values."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from truedraft_workers.config.sharding import Shapes
from truedraft_workers.loader.checkpoint import parse_config
from truedraft_workers.loader.shapes import drafter_shapes, model_shapes
from truedraft_workers.models.hf_config import Fields

Config = Mapping[str, Any]

_SHARED = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
}
LLAMA_8B: Config = _SHARED | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
LLAMA_8B_DFLASH: Config = _SHARED | {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "intermediate_size": 12288,
    "num_hidden_layers": 5,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000.0,
    "block_size": 10,
    "num_target_layers": 32,
    "dflash_config": {"mask_token_id": 128002, "target_layer_ids": [1, 8, 15, 22, 29]},
}

_RANDOM_ELEMENTS = 1_000_003


def with_layers(target: Config, draft: Config, layers: int) -> tuple[Config, Config]:
    """A shallower target, and the same drafter with as many taps in it."""
    nested = draft["dflash_config"]
    taps = [tap * layers // target["num_hidden_layers"] for tap in nested["target_layer_ids"]]
    changes = {"num_target_layers": layers, "dflash_config": nested | {"target_layer_ids": taps}}
    return {**target, "num_hidden_layers": layers}, {**draft, **changes}


def shapes_of(config: Config) -> Shapes:
    decoder, drafter = parse_config(Fields("config.json", dict(config)))
    return drafter_shapes(decoder, drafter) if drafter else model_shapes(decoder)


def save_random(folder: Path, config: Config) -> str:
    """In bf16, a file for each tensor, so that only one is ever in memory."""
    folder.mkdir()
    noise = torch.randn(_RANDOM_ELEMENTS, generator=torch.Generator().manual_seed(0))
    files = {}
    for name, shape in shapes_of(config).items():
        values = 1 + noise / 10 if len(shape) == 1 else noise / math.sqrt(shape[1])
        size = math.prod(shape)
        tensor = values.bfloat16().repeat(-(-size // len(noise)))[:size].view(shape)
        files[name] = f"{name}.safetensors"
        save_file({name: tensor}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    Tokenizer(models.WordLevel({"?": 0}, "?")).save(str(folder / "tokenizer.json"))
    return str(folder)
