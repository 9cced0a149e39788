"""Gemma 4: Gemma 3's layers with normed values and a scalar on each layer's output. Full layers
have wider heads, of which rope turns a part, and may take their values from the keys' projection.

The small models look up an input for each layer by the token's id, and their last layers read the
keys and values of earlier ones. The 26B model has a mixture of experts beside each MLP.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from truedraft_workers._native import MAX_EXPERTS
from truedraft_workers.config.attention import (
    IN_THE_TARGET,
    NO_WINDOW,
    ROPE_DIVISORS,
    AttentionConfig,
)
from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.drafter import AssistantConfig
from truedraft_workers.config.model import (
    Layer,
    MlpConfig,
    MoeConfig,
    PerLayerInputs,
    Router,
    Stack,
)
from truedraft_workers.models.base import Family, parse_window, require_values
from truedraft_workers.models.gemma3 import (
    DEFAULTS,
    FULL,
    SLIDING,
    gemma_config,
    gguf_logit_cap,
    layer_types,
    plain_attention,
)
from truedraft_workers.models.gguf import (
    DENSE_KEYS,
    SANDWICH_NORMS,
    WINDOW,
    WINDOW_PATTERN,
    Gguf,
    Metadata,
    Settings,
    attention_types,
)
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.rope import STORED_DIVISORS, layer_rotary
from truedraft_workers.utils.startup import SetupError

ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")
"""The `model_type` of each MTP drafter, which is published apart from its model."""

_DEFAULTS = DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_UNIFIED_DEFAULTS = {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
_PROJECTIONS = ("pre_projection", "post_projection")
_SHARED, _KV_HEADS = "num_kv_shared_layers", "num_key_value_heads"


def _parse(config: Fields) -> DecoderConfig:
    config = config.over(_DEFAULTS)
    attentions = _attentions(config)
    own = len(attentions) - config.integer(_SHARED, 0, minimum=0, maximum=len(attentions) - 1)
    dense = wide = MlpConfig(config.integer("intermediate_size"))
    if config.flag("use_double_wide_mlp"):
        wide = MlpConfig(2 * dense.size)
    moe = _experts(config) if config.flag("enable_moe_block") else None
    layers = []
    for index, attention in enumerate(attentions):
        if index >= own:
            attention = replace(attention, kv_layer=_last_alike(attentions[:own], attention))
        mlp = dense if index < own else wide
        layers.append(Layer(attention, moe, dense=mlp) if moe else Layer(attention, mlp))
    stack = Stack(tuple(layers), layer_scalars=True, per_layer_inputs=_per_layer_inputs(config))
    return gemma_config(config, stack)


def _parse_unified(config: Fields) -> DecoderConfig:
    require_values(config, hidden_size_per_layer_input=0, enable_moe_block=False)
    return _parse(config.over(_UNIFIED_DEFAULTS))


def parse_assistant(config: Fields) -> tuple[DecoderConfig, AssistantConfig]:
    """The clusters of `use_ordered_embeddings` only save work, so the whole LM head is run."""
    config = config.over(_DEFAULTS | _UNIFIED_DEFAULTS)
    require_values(
        config, hidden_size_per_layer_input=0, enable_moe_block=False, use_double_wide_mlp=False
    )
    attentions, mlp = _attentions(config), MlpConfig(config.integer("intermediate_size"))
    if config.integer(_SHARED, 0, minimum=0) not in (0, len(attentions)):
        raise SetupError(f"every layer of an assistant must read the target's cache ({_SHARED})")
    layers = tuple(Layer(replace(each, kv_layer=IN_THE_TARGET), mlp) for each in attentions)
    model = gemma_config(config, Stack(layers, layer_scalars=True))
    assistant = AssistantConfig(config.integer("backbone_hidden_size"))
    return replace(model, tie_word_embeddings=True), assistant


def assistant_mismatch(
    target: DecoderConfig, draft: DecoderConfig, assistant: AssistantConfig
) -> str | None:
    if not target.model_type.startswith("gemma4"):
        return f"it reads the KV cache of Gemma 4, and the target is a {target.model_type} model"
    for what, wanted, found in (
        ("hidden size", assistant.target_hidden_size, target.hidden_size),
        ("vocabulary size", draft.vocab_size, target.vocab_size),
    ):
        if wanted != found:
            return f"it needs a target with {what} {wanted}, not {found}"
    for mixer in (layer.mixer for layer in draft.stack.layers):
        assert isinstance(mixer, AttentionConfig)
        if target.stack.last_cache_for(mixer) is None:
            kind = "full" if mixer.window.behind is None else "sliding"
            return f"it needs a {kind} layer with {mixer.kv_heads} KV heads of {mixer.head_dim}"
    return None


def _attentions(config: Fields) -> list[AttentionConfig]:
    """As in transformers, the last layer is full whatever the config says."""
    require_values(config, use_bidirectional_attention="vision", rope_scaling=None)
    kinds = (*layer_types(config, 6)[:-1], FULL)
    windows = {SLIDING: parse_window(config), FULL: NO_WINDOW}
    attentions = []
    for kind, sizes in zip(kinds, _head_sizes(config, kinds), strict=True):
        attention = plain_attention(replace(config, values={**config.values, **sizes}))
        attention = replace(
            attention,
            rotary=layer_rotary(config, kind, attention.head_dim, {}),
            window=windows[kind],
            qk_norm="weighted",
            score_scale=1.0,
            v_norm=True,
            keys_as_values=kind == FULL and config.flag("attention_k_eq_v"),
        )
        attentions.append(attention)
    return attentions


def _head_sizes(config: Fields, kinds: Sequence[str]) -> list[Settings]:
    """What each layer overrides. transformers saves this as `per_layer_config`."""
    if "per_layer_config" not in config.values:
        wide = {"head_dim": config.integer("global_head_dim", 512)}
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
            wide[_KV_HEADS] = config.integer("num_global_key_value_heads")
        return [wide if kind == FULL else {} for kind in kinds]
    listed = config.section("per_layer_config")
    by_index = {key.lstrip("0") or "0": dict(listed.section(key).values) for key in listed.values}
    sizes = [by_index.pop(str(index), {}) for index in range(len(kinds))]
    if others := sorted({*by_index, *(set().union(*sizes) - {"head_dim", _KV_HEADS})}):
        raise SetupError(f"{others[0]} in per_layer_config is not supported")
    return sizes


def _last_alike(earlier: Sequence[AttentionConfig], attention: AttentionConfig) -> int:
    alike = [index for index, each in enumerate(earlier) if each == attention]
    if not alike:
        raise SetupError(f"{_SHARED} leaves a layer with no earlier one of its kind to read")
    return alike[-1]


def _experts(config: Fields) -> MoeConfig:
    experts = config.integer("num_experts", maximum=MAX_EXPERTS)
    router = Router(experts, config.integer("top_k_experts", maximum=experts))
    # The first published configs have the second name.
    older = config.integer("expert_intermediate_size", 0, minimum=0) or None
    size = config.integer("moe_intermediate_size", older)
    return MoeConfig(router, MlpConfig(size), scaled_experts=True)


def _per_layer_inputs(config: Fields) -> PerLayerInputs | None:
    if not (size := config.integer("hidden_size_per_layer_input", 0, minimum=0)):
        return None
    return PerLayerInputs(config.integer("vocab_size_per_layer_input", 262144), size)


def _gguf_settings(file: Metadata) -> Settings:
    sliding = file.flags(WINDOW_PATTERN)
    head_dim = file.integer("attention.key_length")
    if file.integer("rope.dimension_count", head_dim) != head_dim:
        raise file.refusal("rope.dimension_count")
    kv_heads = _for_each_layer(file, "attention.head_count_kv")
    sizes = _for_each_layer(file, "feed_forward_length")
    table, first_full = file.tensors.get("per_layer_token_embd.weight"), [*sliding, 0].index(0)
    settings: Settings = {
        "layer_types": attention_types(sliding),
        _KV_HEADS: kv_heads[0],
        "per_layer_config": {
            str(index): {_KV_HEADS: heads} | ({} if slides else {"head_dim": head_dim})
            for index, (slides, heads) in enumerate(zip(sliding, kv_heads, strict=True))
        },
        "attention_k_eq_v": not any(
            f"blk.{first_full}.attn_{each}.weight" in file.tensors for each in ("v", "qkv")
        ),
        "rope_parameters": {
            SLIDING: {"rope_theta": file.number("rope.freq_base_swa", 10000.0)},
            FULL: {
                "rope_theta": file.number("rope.freq_base", 10000.0),
                STORED_DIVISORS: ROPE_DIVISORS in file.tensors,
            },
        },
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "vocab_size_per_layer_input": table.shape[0] if table and table.shape else None,
        "enable_moe_block": file.has_tensor(".ffn_gate_inp.weight"),
    }
    counts = {ours: file.integer(key, 0, minimum=0) for ours, key in _GGUF_COUNTS.items()}
    return settings | counts | gguf_logit_cap(file)


def _for_each_layer(file: Metadata, key: str) -> list[Any]:
    if type(file.values.get(key)) is not list:
        return [file.integer(key)] * file.layers
    if len(values := file.ids(key)) != file.layers:
        raise file.refusal(key)
    return list(values)


_GGUF_COUNTS = {
    _SHARED: "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "num_experts": "expert_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_GGUF = Gguf(
    "gemma4",
    {
        **DENSE_KEYS,
        **_GGUF_COUNTS,
        "sliding_window": WINDOW,
        "head_dim": "attention.key_length_swa",
        "partial_rotary_factor": "rope.dimension_count_swa",
    },
    _gguf_settings,
    {
        **SANDWICH_NORMS,
        "layer_scalar": "layer_output_scale.weight",
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router_norm.weight": "ffn_gate_inp.scale",
        "mlp.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    },
)
ASSISTANT_GGUF = replace(
    _GGUF,
    architecture="gemma4-assistant",
    keys={**_GGUF.keys, "backbone_hidden_size": "embedding_length_out"},
    names={**_GGUF.names, **{each: f"nextn.{each}" for each in _PROJECTIONS}},
)
_RENAMES = (
    (r"(?<=\d)\.(moe\.)?experts\.", ".mlp.experts."),
    (r"\.router\.proj\.", ".mlp.gate."),
    (r"\.router\.scale$", ".router_norm.weight"),
    (r"\.router\.per_expert_scale$", ".mlp.per_expert_scale"),
)
FAMILIES = {
    "gemma4": Family(
        ("Gemma4ForConditionalGeneration", "Gemma4ForCausalLM"),
        _parse,
        _RENAMES,
        mtp_layouts=(),
        gguf=_GGUF,
    ),
    "gemma4_unified": Family(
        ("Gemma4UnifiedForConditionalGeneration", "Gemma4UnifiedForCausalLM"),
        _parse_unified,
        mtp_layouts=(),
    ),
}
