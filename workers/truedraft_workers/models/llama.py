"""Llama, and Qwen2 and Qwen3, which add biases and per-head norms to the same layer."""

from functools import partial

from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.models.base import Family
from truedraft_workers.models.hf_config import Fields, parse_decoder, sliding_layers
from truedraft_workers.utils.startup import SetupError


def _parse(model_type: str, config: Fields) -> DecoderConfig:
    decoder = parse_decoder(config, model_type)
    if any(sliding_layers(config, decoder)):
        if "layer_types" in config:
            raise SetupError("sliding_attention layers (layer_types) are not supported")
        raise SetupError("sliding-window attention (use_sliding_window) is not supported")
    return decoder


LLAMA = Family(("LlamaForCausalLM",), partial(_parse, "llama"))
QWEN2 = Family(("Qwen2ForCausalLM",), partial(_parse, "qwen2"))
QWEN3 = Family(("Qwen3ForCausalLM",), partial(_parse, "qwen3"))
