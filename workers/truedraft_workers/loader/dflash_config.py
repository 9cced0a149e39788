"""The config of DFlash, DFlash2 and DSpark drafters, in each format that they are published in."""

from collections.abc import Collection
from dataclasses import replace

from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.drafter import BlockMask, Convolution, DFlashConfig, Selector
from truedraft_workers.loader.drafter_options import (
    SPECULATORS_KEYS,
    parse_layers,
    parse_vocabulary,
    refuse_unknown,
    speculators_layers,
)
from truedraft_workers.models.hf_config import Fields, sliding_layers
from truedraft_workers.utils.startup import SetupError

_Parsed = tuple[DecoderConfig, DFlashConfig]

_MAX_BLOCK = 1024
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
_COMMON_KEYS = {
    "block_size",
    "mask_token_id",
    "draft_vocab_size",
    "input_embedding_scale",
    "output_multiplier",
    "final_logit_softcapping",
    *_DFLASH2,
    *_DSPARK,
}
_ONLY_VALUES = {"attention_mode": "gqa", "projector_type": "dspark"}
_Z_LAB_KEYS = {"target_layer_ids", "num_target_layers", "causal", "use_swa", "swa_window_size"}
_IDLE_KEYS = {
    "max_anchors",
    "num_anchors",
    "loss_decay_gamma",
    "confidence_head_alpha",
    "mask_token",
}


def parse_z_lab(config: Fields, architecture: str, tensors: Collection[str]) -> _Parsed:
    nested = config.section("dspark_config").over(config.section("dflash_config").values)
    refuse_unknown(nested, {*_COMMON_KEYS, *_Z_LAB_KEYS, *_IDLE_KEYS, *_ONLY_VALUES})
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
        # Its trainers differ on whether to write this key.
        confident = any(name.startswith("confidence_head.") for name in tensors)
        settings = settings.over(_DSPARK | {"markov_rank": 0, "enable_confidence_head": confident})
    layers = _parse_layers(config, "qwen3")
    depth = settings.integer("num_target_layers") if "num_target_layers" in settings else None
    tapped = settings.ids("target_layer_ids") or _default_layers(
        settings.integer("num_target_layers"), layers.num_hidden_layers
    )
    taps = tuple(layer + 1 for layer in tapped)
    dflash = _parse(settings, layers, taps, _z_lab_masks(settings, layers))
    return layers, replace(dflash, num_target_layers=depth)


def parse_glimmer(config: Fields) -> _Parsed:
    """Its config says neither that it is bidirectional nor how large the vocabulary is."""
    written = {key: value for key, value in config.values.items() if key in config}
    config = Fields(config.filename, _GLIMMER | written)
    layers = replace(_parse_layers(config, "qwen3"), vocab_size=0)
    window = BlockMask(reach=config.integer("sliding_window"))
    masks = tuple(window if slides else BlockMask() for slides in sliding_layers(config, layers))
    taps = tuple(layer + 1 for layer in config.ids("target_layer_ids"))
    return layers, _parse(config, layers, taps, masks)


def parse_speculators(config: Fields, kind: str) -> _Parsed:
    """Absent keys mean what they do to the trainer, where vLLM assumes otherwise."""
    tap_key, open_key = "aux_hidden_state_layer_ids", "sliding_window_non_causal"
    known = {*SPECULATORS_KEYS, *_COMMON_KEYS, *_IDLE_KEYS, tap_key, open_key}
    refuse_unknown(config, known, at_top=True)
    geometry = speculators_layers(config)
    layers = _parse_layers(geometry, geometry.text("model_type", "qwen3"))
    settings = config.over({"block_size": 8})
    if kind != "dflash":
        settings = settings.over(_DSPARK if kind == "dspark" else _DFLASH2)
    if settings.integer("target_hidden_size", layers.hidden_size) != layers.hidden_size:
        raise SetupError("DFlash with a target_hidden_size other than its own is not supported")
    causal = not config.flag(open_key, default=kind == "dflash2")
    masks = tuple(
        BlockMask(causal, geometry.integer("sliding_window"), from_anchor=True)
        if slides
        else BlockMask()
        for slides in sliding_layers(geometry, layers)
    )
    if not (taps := config.ids(tap_key)):
        raise SetupError(f"{config.filename} gives no {tap_key}")
    return layers, replace(_parse(settings, layers, taps, masks), unnormed_taps=True)


def _parse_layers(geometry: Fields, model_type: str) -> DecoderConfig:
    """They are Qwen3's, and the model type gives only the defaults."""
    bias = geometry.flag("attention_bias")
    layers = parse_layers(geometry, model_type)
    return replace(layers, qk_norm=True, qkv_bias=bias, o_bias=bias, mlp_bias=False)


def _parse(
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
        vocabulary=parse_vocabulary(settings, layers),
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


def _default_layers(target_layers: int, draft_layers: int) -> tuple[int, ...]:
    if draft_layers == 1:
        return (target_layers // 2,)
    return tuple(
        round(1 + layer * (target_layers - 4) / (draft_layers - 1)) for layer in range(draft_layers)
    )
