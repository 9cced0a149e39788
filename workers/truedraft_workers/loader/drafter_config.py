"""Tells which kind of drafter a `config.json` describes, and parses it.

DFlash, DFlash2 and DSpark come in the formats of z-lab, Glimmer and speculators. EAGLE-3 comes in
its authors' format, which SGLang extends, and in that of speculators.
"""

from collections.abc import Collection
from dataclasses import replace

from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.drafter import (
    BlockMask,
    Convolution,
    DFlashConfig,
    DrafterConfig,
    Eagle3Config,
    OwnVocabulary,
    Selector,
    evenly_spread_taps,
)
from truedraft_workers.models.base import family_name
from truedraft_workers.models.gemma4 import ASSISTANTS, parse_assistant
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.llama import VARIANTS, parse_decoder, sliding_layers
from truedraft_workers.models.registry import FAMILIES
from truedraft_workers.models.rope import rope_type
from truedraft_workers.utils.startup import SetupError

WITHOUT_MODEL = "without_model"
"""Marks a model's config whose files hold only its own drafter, as some GGUF files do."""

_DFlash = tuple[DecoderConfig, DFlashConfig]
_Eagle3 = tuple[DecoderConfig, Eagle3Config]

_SPECULATORS = ("dflash", "dflash2", "dspark", "eagle3")
_SPECULATORS_KEYS = {
    "speculators_model_type", "speculators_version", "speculators_config",
    "transformer_layer_config", "draft_vocab_size", "target_hidden_size",
    # transformers writes these into any config.
    "_name_or_path", "architectures", "auto_map", "bos_token_id", "dtype", "eos_token_id",
    "has_no_defaults_at_init", "id2label", "label2id", "model_type", "pad_token_id", "return_dict",
    "tie_word_embeddings", "torch_dtype", "transformers_version", "use_cache",
}  # fmt: skip

# These would change a drafter's layers. Other unknown keys there are copied from a model's config.
_UNSUPPORTED_LAYER_KEYS = (
    "add_swa_attention_sink_bias", "attention_multiplier", "attention_sink_bias",
    "attention_value_scale", "attn_logit_softcapping", "attn_output_gate", "gating", "kv_lora_rank",
    "logit_scale", "n_routed_experts", "num_experts", "num_local_experts", "parallel_drafting",
    "query_pre_attn_scalar", "residual_multiplier", "use_gemma_norm",
)  # fmt: skip

_MAX_BLOCK = 1024
# The defaults of DFlash2, DSpark and Glimmer's drafter.
_DFLASH2 = {
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}
_DSPARK = {
    "markov_rank": 256,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
    "sample_from_anchor": True,
}
_GLIMMER = {
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_hidden_layers": 5,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "max_position_embeddings": 131072,
    "sliding_window": 2048,
    "use_sliding_window": True,
    "max_window_layers": 0,
    "mask_token_id": 201818,
    "target_layer_ids": [1, 13, 25, 37, 49],
}
_DFLASH_KEYS = {
    "block_size", "mask_token_id", "draft_vocab_size", "input_embedding_scale", "output_multiplier",
    "final_logit_softcapping", *_DFLASH2, *_DSPARK,
}  # fmt: skip
_ONLY_VALUES = {"attention_mode": "gqa", "projector_type": "dspark"}
_Z_LAB_KEYS = {"target_layer_ids", "num_target_layers", "causal", "use_swa", "swa_window_size"}
_TRAINING_KEYS = {
    "max_anchors", "num_anchors", "loss_decay_gamma", "confidence_head_alpha", "mask_token",
}  # fmt: skip

_SPEC_LAYERS = {"attention_config": "gqa", "residual_config": "standard", "ffn_config": "dense"}
_SPEC_WITHOUT_EFFECT = {"schema_version": 1, "pure_draft_prefix_len": 0, "shift_label": False}

_EAGLE_TAPS = "eagle_aux_hidden_state_layer_ids"
_LLAMA_LAYERS = dict.fromkeys(("mistral", "phi3"), "llama")
"""SpecForge's drafters for these targets keep their `model_type`."""
_EAGLE_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_EAGLE_ALWAYS_ON = (
    "use_aux_hidden_state",
    "use_input_layernorm_in_first_layer",
    "use_last_layernorm",
)


def parse_drafter(
    config: Fields, tensors: Collection[str]
) -> tuple[DecoderConfig, DrafterConfig] | None:
    """Returns None for an ordinary model, whose `model_type` most drafters share."""
    if config.flag(WITHOUT_MODEL):
        return _own_drafter(config)
    names = " ".join((*config.texts("architectures"), config.text("model_type", ""))).lower()
    if "speculators_model_type" in config or "speculator" in names:
        return _parse_speculators(config, tensors)
    if config.text("model_type", "") in ASSISTANTS:
        return parse_assistant(config)
    if "glimmer_assistant" in names:
        return _glimmer_dflash(config)
    if "spec_config" in config:
        config = _from_spec_config(config)
    if any(word in names or f"{word}_config" in config for word in ("dflash", "dspark")):
        return _z_lab_dflash(config, names, tensors)
    if (
        "eagle3" in names
        or "draft_vocab_size" in config
        or "eagle_config" in config
        or any(name.startswith(("midlayer.", "layers.0.hidden_norm.")) for name in tensors)
    ):
        return _as_stored(_authors_eagle3(config), tensors)
    if "eagle" in names or "fc.weight" in tensors:
        raise SetupError("EAGLE and EAGLE-2 drafters are not supported; use an EAGLE-3 drafter")
    return None


def _from_spec_config(config: Fields) -> Fields:
    """Some of SpecForge's configs keep the settings of every kind of drafter in one section."""
    settings = dict(config.section("spec_config").values)
    if (kind := config.section("spec_config").text("algorithm")) not in _SPECULATORS:
        raise SetupError(
            f"{kind} drafters (spec_config) are not supported; use {', '.join(_SPECULATORS)}"
        )
    for section, only in _SPEC_LAYERS.items():
        if (found := config.section(section).text("type", only)) != only:
            raise SetupError(f"the drafter's {section} of type {found} is not supported")
    for key, value in {"algorithm": kind, **_SPEC_WITHOUT_EFFECT}.items():
        if settings.pop(key, value) != value:
            raise _unsupported(key)
    if kind != "eagle3":
        causal = {"is_causal": config.section("attention_config").values.get("is_causal")}
        return replace(config, values={**causal, **config.values, "dflash_config": settings})
    width = {"target_hidden_size": settings.pop("target_hidden_size", None)}
    settings[_EAGLE_TAPS] = settings.pop("target_layer_ids", None)
    return replace(config, values={**width, **config.values, "eagle_config": settings})


def _own_drafter(config: Fields) -> tuple[DecoderConfig, DrafterConfig]:
    family = FAMILIES[family_name(config)]
    model = family.parse(config)
    stored = family.other_drafter(config, model, ()) if family.other_drafter else None
    if not stored and not family.mtp_layouts:
        raise SetupError(f"MTP heads of {model.model_type} models are not supported")
    stored = stored or family.mtp_layouts[0].drafter(config, model)
    return stored.config, stored.drafter


def _parse_speculators(
    config: Fields, tensors: Collection[str]
) -> tuple[DecoderConfig, DrafterConfig]:
    kind = config.text("speculators_model_type")
    if kind not in _SPECULATORS:
        raise SetupError(
            f"{kind} drafters (speculators_model_type) are not supported; "
            f"use {', '.join(_SPECULATORS)}"
        )
    if kind == "eagle3":
        return _as_stored(_speculators_eagle3(config), tensors)
    return _speculators_dflash(config, kind)


def _z_lab_dflash(config: Fields, architecture: str, tensors: Collection[str]) -> _DFlash:
    nested = config.section("dspark_config").over(config.section("dflash_config").values)
    _refuse_unknown(nested, {*_DFLASH_KEYS, *_Z_LAB_KEYS, *_TRAINING_KEYS, *_ONLY_VALUES})
    # Keys have moved into `dflash_config` over time, so both places count.
    settings = nested.over(config.values)
    for key, only in _ONLY_VALUES.items():
        if (value := settings.text(key, only)) != only:
            raise SetupError(f"the drafter's {key} {value} is not supported, only {only}")
    if "dflash2" in architecture:
        settings = settings.over(_DFLASH2)
    if (
        "dspark" in architecture
        or "projector_type" in settings
        or settings.values.get("markov_rank")
    ):
        # Not all DSpark trainers write `enable_confidence_head`.
        confident = any(name.startswith("confidence_head.") for name in tensors)
        settings = settings.over(_DSPARK | {"markov_rank": 0, "enable_confidence_head": confident})
    layers = _dflash_layers(config, "qwen3")
    depth = settings.integer("num_target_layers") if "num_target_layers" in settings else None
    taps = tuple(layer + 1 for layer in settings.ids("target_layer_ids"))
    # A GGUF file may list hidden states instead, or only count them.
    taps, spread = (
        taps or settings.ids("tapped_states"),
        settings.integer("tap_count", 0, minimum=0),
    )
    if not taps and not spread:
        taps = evenly_spread_taps(settings.integer("num_target_layers"), layers.num_hidden_layers)
    dflash = _parse_dflash(settings, layers, taps, _z_lab_masks(settings, layers))
    return layers, replace(dflash, num_target_layers=depth, spread_taps=spread)


def _glimmer_dflash(config: Fields) -> _DFlash:
    """Glimmer's drafter is bidirectional, and has its target's vocabulary, without saying so."""
    written = {key: value for key, value in config.values.items() if key in config}
    config = Fields(config.filename, _GLIMMER | written)
    layers = replace(_dflash_layers(config, "qwen3"), vocab_size=0)
    window = BlockMask(reach=config.integer("sliding_window"))
    masks = tuple(window if slides else BlockMask() for slides in sliding_layers(config, layers))
    taps = tuple(layer + 1 for layer in config.ids("target_layer_ids"))
    return layers, _parse_dflash(config, layers, taps, masks)


def _speculators_dflash(config: Fields, kind: str) -> _DFlash:
    """Absent keys take the trainer's defaults, which differ from those of vLLM."""
    tap_key, open_key = "aux_hidden_state_layer_ids", "sliding_window_non_causal"
    known = {*_SPECULATORS_KEYS, *_DFLASH_KEYS, *_TRAINING_KEYS, tap_key, open_key}
    _refuse_unknown(config, known, at_top=True)
    layer_config = _speculators_layers(config)
    layers = _dflash_layers(layer_config, layer_config.text("model_type", "qwen3"))
    settings = config.over({"block_size": 8})
    if kind != "dflash":
        settings = settings.over(_DSPARK if kind == "dspark" else _DFLASH2)
    if settings.integer("target_hidden_size", layers.hidden_size) != layers.hidden_size:
        raise SetupError("DFlash with a target_hidden_size other than its own is not supported")
    causal = not config.flag(open_key, default=kind == "dflash2")
    masks = tuple(
        BlockMask(causal, layer_config.integer("sliding_window"), from_anchor=True)
        if slides
        else BlockMask()
        for slides in sliding_layers(layer_config, layers)
    )
    if not (taps := config.ids(tap_key)):
        raise SetupError(f"{config.filename} gives no {tap_key}")
    return layers, replace(_parse_dflash(settings, layers, taps, masks), unnormed_taps=True)


def _dflash_layers(layer_config: Fields, model_type: str) -> DecoderConfig:
    """DFlash always has Qwen3's layers, so `model_type` only chooses the defaults."""
    bias = layer_config.flag("attention_bias")
    layers = _parse_layers(layer_config, model_type)
    return replace(layers, qk_norm=True, qkv_bias=bias, o_bias=bias, mlp_bias=False)


def _parse_dflash(
    settings: Fields, layers: DecoderConfig, taps: tuple[int, ...], masks: tuple[BlockMask, ...]
) -> DFlashConfig:
    dflash = DFlashConfig(
        block_size=settings.integer("block_size", 16, minimum=2, maximum=_MAX_BLOCK),
        mask_token_id=settings.integer("mask_token_id", minimum=0),
        taps=taps,
        input_embedding_scale=settings.number("input_embedding_scale", 1.0),
        output_multiplier=settings.number("output_multiplier", 1.0),
        final_logit_softcapping=settings.number("final_logit_softcapping", 0, allow_zero=True)
        or None,
        masks=masks,
        sample_from_anchor=settings.flag("sample_from_anchor"),
        vocabulary=_parse_vocabulary(settings, layers),
    )
    for mask in masks:
        if mask.reach is not None and not mask.from_anchor and mask.reach < dflash.block_size - 1:
            raise SetupError("a sliding_window that is shorter than block_size is not supported")
    return _with_dspark(_with_dflash2(dflash, settings, layers), settings)


def _with_dflash2(dflash: DFlashConfig, settings: Fields, layers: DecoderConfig) -> DFlashConfig:
    if not any(settings.values.get(key) for key in _DFLASH2):
        return dflash
    size, group = settings.integer("conv_kernel_size"), settings.integer("conv_group_size")
    if layers.hidden_size % group:
        raise SetupError(f"conv_group_size ({group}) does not divide hidden_size")
    if dflash.vocabulary.reduced_size:
        raise SetupError("DFlash2 with a reduced vocabulary (draft_vocab_size) is not supported")
    if settings.values.get("markov_rank"):
        raise SetupError("DFlash2 with a Markov head (markov_rank) is not supported")
    top_k = settings.integer("selector_top_k", maximum=layers.vocab_size)
    selector = Selector(settings.integer("selector_rank"), top_k)
    return replace(dflash, convolution=Convolution(size, group), selector=selector)


def _with_dspark(dflash: DFlashConfig, settings: Fields) -> DFlashConfig:
    rank = settings.integer("markov_rank", 0, minimum=0)
    if rank and (kind := settings.text("markov_head_type", "vanilla")) != "vanilla":
        raise SetupError(f"a {kind} Markov head (markov_head_type) is not supported, only vanilla")
    confident = settings.flag("enable_confidence_head")
    reads_markov = confident and rank > 0 and settings.flag("confidence_head_with_markov")
    return replace(
        dflash, markov_rank=rank, confidence_head=confident, confidence_reads_markov=reads_markov
    )


def _z_lab_masks(settings: Fields, layers: DecoderConfig) -> tuple[BlockMask, ...]:
    """A layer that `layer_types` calls sliding is causal, unless a key says otherwise for all."""
    typed = sliding_layers(settings, layers)
    everywhere = settings.flag("use_swa") and not any(typed)
    window_key = "swa_window_size" if "swa_window_size" in settings else "sliding_window"
    return tuple(
        BlockMask(
            causal=settings.flag("is_causal", settings.flag("causal", slides)),
            reach=settings.integer(window_key) - 1 if slides or everywhere else None,
        )
        for slides in typed
    )


def _authors_eagle3(config: Fields) -> _Eagle3:
    nested = config.section("eagle_config")
    _refuse_unknown(
        nested, {_EAGLE_TAPS, *_EAGLE_SWITCHES, *_EAGLE_ALWAYS_ON, "parallel_draft_step"}
    )
    nested.integer("parallel_draft_step", 1, maximum=1)
    for key in _EAGLE_ALWAYS_ON:
        if not nested.flag(key, default=True):
            raise SetupError(f"EAGLE-3 with {key} set to false is not supported")
    # SGLang's ids name the layer whose output is tapped.
    taps = tuple(layer + 1 for layer in nested.ids(_EAGLE_TAPS)) or config.ids(_EAGLE_TAPS)
    settings = nested.over(config.values).over({"fc_norm": config.flag("use_aux_norm")})
    model_type = config.text("model_type", "llama")
    return _parse_eagle3(settings, config, _LLAMA_LAYERS.get(model_type, model_type), taps)


def _as_stored(drafter: _Eagle3, tensors: Collection[str]) -> _Eagle3:
    """Some trainers copy a Qwen target's `model_type`, and build Llama's layer all the same."""
    layers, eagle = drafter

    def lacks(suffix: str) -> bool:
        return bool(tensors) and not any(name.endswith(suffix) for name in tensors)

    if layers.model_type == "qwen2" and lacks("_proj.bias"):
        layers = replace(layers, qkv_bias=False)
    if layers.model_type == "qwen3" and lacks("q_norm.weight") and lacks("k_norm.weight"):
        layers = replace(layers, qk_norm=False)
    return layers, eagle


def _speculators_eagle3(config: Fields) -> _Eagle3:
    known = {*_SPECULATORS_KEYS, _EAGLE_TAPS, *_EAGLE_SWITCHES, "embed_requires_grad"}
    _refuse_unknown(config, known, at_top=True)
    layer_config = _speculators_layers(config)
    return _parse_eagle3(
        config, layer_config, layer_config.text("model_type", "qwen3"), config.ids(_EAGLE_TAPS)
    )


def _parse_eagle3(
    settings: Fields, layer_config: Fields, model_type: str, taps: tuple[int, ...]
) -> _Eagle3:
    layers = _parse_layers(layer_config, model_type)
    if layers.num_hidden_layers != 1:
        raise SetupError(
            f"EAGLE-3 with {layers.num_hidden_layers} layers (num_hidden_layers) is not supported, "
            "only with one"
        )
    slides = any(sliding_layers(layer_config, layers))
    eagle = Eagle3Config(
        target_hidden_size=settings.integer("target_hidden_size", layers.hidden_size),
        taps=taps or None,
        vocabulary=_parse_vocabulary(settings, layers),
        reach=layer_config.integer("sliding_window") - 1 if slides else None,
        **{switch: settings.flag(switch) for switch in _EAGLE_SWITCHES},
    )
    if eagle.norm_before_fc and eagle.fc_norm:
        raise SetupError("norm_before_fc and fc_norm exclude each other, and both are set")
    return layers, eagle


def _parse_layers(config: Fields, model_type: str) -> DecoderConfig:
    if model_type not in VARIANTS:
        raise SetupError(
            f"a drafter with {model_type} layers (model_type) is not supported; "
            f"use {', '.join(VARIANTS)}"
        )
    for key in _UNSUPPORTED_LAYER_KEYS:
        if config.values.get(key):
            raise _unsupported(key)
    for key in ("is_neox_style", "rope_is_neox_style", "use_rope"):
        if not config.flag(key, default=True):
            raise _unsupported(key)
    return replace(parse_decoder(_without_mrope(config), model_type), tie_word_embeddings=False)


def _without_mrope(config: Fields) -> Fields:
    """M-RoPE gives text the same position on all its axes, which is plain rope."""
    plain = {
        key: {**rope.values, "rope_type": "default"}
        for key in ("rope_scaling", "rope_parameters")
        if rope_type(rope := config.section(key)) == "mrope"
    }
    return replace(config, values={**config.values, **plain})


def _speculators_layers(config: Fields) -> Fields:
    if "transformer_layer_config" not in config:
        raise SetupError(f"{config.filename} gives no transformer_layer_config")
    return config.section("transformer_layer_config")


def _parse_vocabulary(config: Fields, layers: DecoderConfig) -> OwnVocabulary:
    """The config only tells of a reduced LM head. The tensors tell the rest."""
    if "draft_vocab_size" not in config:
        return OwnVocabulary()
    size = config.integer("draft_vocab_size", maximum=layers.vocab_size)
    return (
        OwnVocabulary(head=True, reduced_size=size) if size < layers.vocab_size else OwnVocabulary()
    )


def _refuse_unknown(section: Fields, known: Collection[str], at_top: bool = False) -> None:
    """Among a drafter's own settings, an unknown key most likely changes the network.

    At the top level, transformers adds many switches, so those that are off are allowed.
    """
    for key, value in section.values.items():
        is_set = bool(value) if at_top else value is not None
        if is_set and key not in known:
            raise _unsupported(key)


def _unsupported(key: str) -> SetupError:
    return SetupError(f"the drafter's option {key} in config.json is not supported")
