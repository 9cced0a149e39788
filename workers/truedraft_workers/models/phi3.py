"""Phi-3 and Phi-4: Llama's layers with fused projections, and perhaps a sliding window, partial
rope and LongRoPE.
"""

from dataclasses import replace

from truedraft_workers.config.attention import ROPE_DIVISORS
from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.model import Layer, MlpConfig, Stack
from truedraft_workers.models.base import (
    Family,
    layer_count,
    model_config,
    parse_attention,
    parse_window,
)
from truedraft_workers.models.gguf import DENSE_KEYS, WINDOW, Gguf, Metadata, Settings
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.rope import ORIGINAL, STORED_DIVISORS, rope_section, rope_type

_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    ORIGINAL: 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
}


def _parse(config: Fields) -> DecoderConfig:
    config = config.over(_DEFAULTS)
    # The first checkpoints had these names for LongRoPE.
    if rope_type(rope := rope_section(config)) in ("su", "yarn"):
        renamed = {**rope.values, "rope_type": "longrope"}
        config = Fields(config.filename, {**config.values, "rope_scaling": renamed})
    attention = replace(
        parse_attention(config, partial_rope=True), window=parse_window(config), fused=True
    )
    layer = Layer(attention, MlpConfig(config.integer("intermediate_size"), fused=True))
    return model_config(config, Stack((layer,) * layer_count(config)))


def _gguf_settings(file: Metadata) -> Settings:
    settings: Settings = {"sliding_window": file.integer(WINDOW, 0, minimum=0) or None}
    if ROPE_DIVISORS not in file.tensors:
        return settings
    rope = {"attention_factor": file.number("rope.scaling.attn_factor", 1.0)}
    return settings | {STORED_DIVISORS: True, "rope_scaling": rope}


_GGUF = Gguf("phi3", DENSE_KEYS, _gguf_settings)
FAMILIES = {"phi3": Family(("Phi3ForCausalLM",), _parse, mtp_layouts=(), gguf=_GGUF)}
