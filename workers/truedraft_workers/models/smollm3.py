"""SmolLM3: Llama's layers, with no rope in every fourth."""

from dataclasses import replace

from truedraft_workers.config.attention import NO_ROTARY
from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.model import Layer, MlpConfig, Stack
from truedraft_workers.models import llama
from truedraft_workers.models.base import (
    Family,
    layer_count,
    layer_kinds,
    model_config,
    parse_attention,
    require_values,
)
from truedraft_workers.models.gguf import (
    DENSE_KEYS,
    Gguf,
    Metadata,
    Settings,
    interleaved_rope,
)
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import SetupError

_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 2000000.0,
    "tie_word_embeddings": True,
}
_ROPE_PATTERN = "attention.rope_pattern"


def _has_rope(config: Fields) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has rope."""
    count = layer_count(config)
    if "no_rope_layers" not in config:
        interval = config.integer("no_rope_layer_interval", 4)
        return [(index + 1) % interval != 0 for index in range(count)]
    marks = config.numbers("no_rope_layers")
    if len(marks) < count:
        raise SetupError(f"no_rope_layers has {len(marks)} entries, for {count} layers")
    return [bool(mark) for mark in marks[:count]]


def _parse(config: Fields) -> DecoderConfig:
    config = config.over(_DEFAULTS)
    require_values(config, use_sliding_window=False)
    layer_kinds(config, "layer_types", ["full_attention"], lambda _: "full_attention")
    attention = parse_attention(config)
    mlp = MlpConfig(config.integer("intermediate_size"), bias=config.flag("mlp_bias"))
    layers = tuple(
        Layer(attention if rope else replace(attention, rotary=NO_ROTARY), mlp)
        for rope in _has_rope(config)
    )
    return model_config(config, Stack(layers))


def _gguf_settings(file: Metadata) -> Settings:
    marks = list(map(int, file.flags(_ROPE_PATTERN))) if _ROPE_PATTERN in file else None
    return llama.gguf_settings(file) | {"no_rope_layers": marks}


_GGUF = Gguf("smollm3", DENSE_KEYS, _gguf_settings, conversions=interleaved_rope)
FAMILIES = {"smollm3": Family(("SmolLM3ForCausalLM",), _parse, mtp_layouts=(), gguf=_GGUF)}
