"""Mistral: Llama's layers with a sliding window, which Ministral has only in some of them.

Mixtral has a softmax mixture of experts in every layer. Mistral 3 is either Mistral or Ministral 3
beside a vision tower. llama.cpp converts the earlier models as Llama, without their windows.
"""

from dataclasses import replace

from truedraft_workers.config.attention import NO_WINDOW
from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.model import Layer, MlpConfig, MoeConfig, Stack
from truedraft_workers.models.base import (
    Family,
    family_name,
    layer_kinds,
    model_config,
    parse_attention,
    parse_router,
    parse_window,
)
from truedraft_workers.models.gguf import (
    DENSE_KEYS,
    Gguf,
    Metadata,
    Settings,
    interleaved_rope,
    rope_settings,
)
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.rope import ORIGINAL, flat_rope, original_length, rope_section
from truedraft_workers.utils.startup import SetupError

_MISTRAL: Settings = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "sliding_window": 4096,
}
_QUERY_GROWTH = "llama_4_scaling_beta"
_MINISTRAL_3 = _MISTRAL | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        ORIGINAL: 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        _QUERY_GROWTH: 0.1,
    },
}
_MIXTRAL = _MISTRAL | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_experts_per_tok": 2,
    "num_experts": 8,
}
_DEFAULTS: dict[str, Settings] = {
    **dict.fromkeys(("mistral", "ministral", "mistral3"), _MISTRAL),
    "ministral3": _MINISTRAL_3,
    "mixtral": _MIXTRAL,
}
_MIXTRAL_RENAMES = (
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
)


def _mlp(config: Fields, kind: str) -> MlpConfig | MoeConfig:
    mlp = MlpConfig(config.integer("intermediate_size"))
    if kind != "mixtral":
        return mlp
    return MoeConfig(replace(parse_router(config, "num_experts"), normalized=True, scale=1.0), mlp)


def _parse(config: Fields) -> DecoderConfig:
    text = config.section("text_config")
    if (kind := text.text("model_type", family_name(config))) not in _DEFAULTS:
        raise SetupError(f"a {kind} text model (model_type in text_config) is not supported")
    # The merged config lacks the text model's nulls, and a null `sliding_window` matters.
    config = config.over(text.values).over(_DEFAULTS[kind])
    config = config.over({"tie_word_embeddings": family_name(config) == "mistral3"})
    attention, mlp = parse_attention(config), _mlp(config, kind)
    windows = {"sliding_attention": parse_window(config), "full_attention": NO_WINDOW}
    kinds = layer_kinds(config, "layer_types", windows, lambda _: "sliding_attention")
    layers = tuple(Layer(replace(attention, window=windows[each]), mlp) for each in kinds)
    model = model_config(config, Stack(layers))
    if not rope_section(config).number(_QUERY_GROWTH, 0, allow_zero=True):
        return model
    # Past the original length the queries grow with their position, which no op does.
    longest = min(original_length(config, flat_rope(config)), model.max_position_embeddings)
    return replace(model, max_position_embeddings=longest)


def _gguf_settings(file: Metadata) -> Settings:
    settings = rope_settings(file) | {"sliding_window": None}
    if rope := settings.get("rope_scaling"):
        rope[_QUERY_GROWTH] = file.number("attention.temperature_scale", 0, allow_zero=True)
        if all_dim := file.number("rope.scaling.yarn_log_multiplier", 0, allow_zero=True):
            rope |= {"mscale": 1.0, "mscale_all_dim": all_dim}
    return settings


MIXTRAL_GGUF = Gguf(
    "llama",
    DENSE_KEYS | {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"},
    rope_settings,
    conversions=interleaved_rope,
)
"""It shares its architecture with Llama, so the loader tells the two apart by the experts."""
_CLASSES = ("MistralForCausalLM", "MinistralForCausalLM")
FAMILIES = {
    "mistral": Family(_CLASSES, _parse, mtp_layouts=()),
    "ministral": Family(_CLASSES[::-1], _parse, mtp_layouts=()),
    "ministral3": Family(("Ministral3ForCausalLM",), _parse, mtp_layouts=()),
    "mistral3": Family(
        ("Mistral3ForConditionalGeneration",),
        _parse,
        renames=((r"^language_model\.(?=model\.|lm_head\.)", ""),),
        mtp_layouts=(),
        gguf=Gguf("mistral3", DENSE_KEYS, _gguf_settings, conversions=interleaved_rope),
    ),
    "mixtral": Family(("MixtralForCausalLM",), _parse, _MIXTRAL_RENAMES, mtp_layouts=()),
}
