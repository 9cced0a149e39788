"""The kinds of plain attention-and-MLP layer, of which both models and drafters are made."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from truedraft_workers.checkpoint.fields import Fields


@dataclass(frozen=True)
class PlainKind:
    defaults: Mapping[str, Any]
    """What transformers assumes for keys that the file leaves out."""
    traits: Callable[[Fields], dict[str, bool]]
    """The `DecoderConfig` switches that tell its layers from bare ones."""


def _attention_biases(config: Fields) -> dict[str, bool]:
    bias = config.flag("attention_bias")
    return {"qkv_bias": bias, "o_bias": bias}


_COMMON_DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
_LLAMA_DEFAULTS = _COMMON_DEFAULTS | {
    "vocab_size": 32000,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
}
_QWEN_DEFAULTS = _COMMON_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

PLAIN_KINDS = {
    "llama": PlainKind(
        _LLAMA_DEFAULTS,
        lambda config: _attention_biases(config) | {"mlp_bias": config.flag("mlp_bias")},
    ),
    "qwen2": PlainKind(_QWEN_DEFAULTS, lambda config: {"qkv_bias": True}),
    "qwen3": PlainKind(
        _QWEN_DEFAULTS | {"head_dim": 128},
        lambda config: _attention_biases(config) | {"qk_norm": True},
    ),
}
