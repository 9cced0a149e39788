"""Tells which kind of drafter a checkpoint is, and in whose format.

The config of an EAGLE-3 drafter, as its authors, SGLang and speculators write it.
"""

from collections.abc import Collection

from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.drafter import DrafterConfig, Eagle3Config
from truedraft_workers.loader import dflash_config
from truedraft_workers.loader.drafter_options import (
    SPECULATORS_KEYS,
    parse_layers,
    parse_vocabulary,
    refuse_unknown,
    speculators_layers,
)
from truedraft_workers.models.hf_config import Fields, sliding_layers
from truedraft_workers.utils.startup import SetupError

_TAPS = "eagle_aux_hidden_state_layer_ids"
_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_ALWAYS_ON = ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm")


def parse_authors(config: Fields) -> tuple[DecoderConfig, Eagle3Config]:
    nested = config.section("eagle_config")
    refuse_unknown(nested, {_TAPS, *_SWITCHES, *_ALWAYS_ON, "parallel_draft_step"})
    nested.integer("parallel_draft_step", 1, maximum=1)
    for key in _ALWAYS_ON:
        if not nested.flag(key, default=True):
            raise SetupError(f"EAGLE-3 with {key} set to false is not supported")
    # SGLang's ids name the layer whose output is tapped.
    taps = tuple(layer + 1 for layer in nested.ids(_TAPS)) or config.ids(_TAPS)
    settings = nested.over(config.values).over({"fc_norm": config.flag("use_aux_norm")})
    return _parse(settings, config, config.text("model_type", "llama"), taps)


def parse_speculators(config: Fields) -> tuple[DecoderConfig, Eagle3Config]:
    known = {*SPECULATORS_KEYS, _TAPS, *_SWITCHES, "embed_requires_grad"}
    refuse_unknown(config, known, at_top=True)
    geometry = speculators_layers(config)
    return _parse(config, geometry, geometry.text("model_type", "qwen3"), config.ids(_TAPS))


def _parse(
    settings: Fields, geometry: Fields, model_type: str, taps: tuple[int, ...]
) -> tuple[DecoderConfig, Eagle3Config]:
    layers = parse_layers(geometry, model_type)
    if layers.num_hidden_layers != 1:
        raise SetupError(
            f"EAGLE-3 with {layers.num_hidden_layers} layers (num_hidden_layers) is not supported, "
            "only with one"
        )
    slides = any(sliding_layers(geometry, layers))
    eagle = Eagle3Config(
        target_hidden_size=settings.integer("target_hidden_size", layers.hidden_size),
        taps=taps or None,
        vocabulary=parse_vocabulary(settings, layers),
        reach=geometry.integer("sliding_window") - 1 if slides else None,
        **{switch: settings.flag(switch) for switch in _SWITCHES},
    )
    if eagle.norm_before_fc and eagle.fc_norm:
        raise SetupError("norm_before_fc and fc_norm exclude each other, and both are set")
    return layers, eagle


_SPECULATORS = ("dflash", "dflash2", "dspark", "eagle3")
_EARLIER_EAGLE = "EAGLE and EAGLE-2 drafters are not supported; use an EAGLE-3 drafter"


def parse_drafter(
    config: Fields, tensors: Collection[str]
) -> tuple[DecoderConfig, DrafterConfig] | None:
    """None for an ordinary model. Most drafters pass for one if only `model_type` is read."""
    names = " ".join((*config.texts("architectures"), config.text("model_type", ""))).lower()
    if "speculators_model_type" in config or "speculator" in names:
        return _parse_speculators(config)
    if "glimmer_assistant" in names:
        return dflash_config.parse_glimmer(config)
    if any(word in names or f"{word}_config" in config for word in ("dflash", "dspark")):
        return dflash_config.parse_z_lab(config, names, tensors)
    if (
        "eagle3" in names
        or "draft_vocab_size" in config
        or "eagle_config" in config
        or any(name.startswith(("midlayer.", "layers.0.hidden_norm.")) for name in tensors)
    ):
        return parse_authors(config)
    if "eagle" in names or "fc.weight" in tensors:
        raise SetupError(_EARLIER_EAGLE)
    return None


def _parse_speculators(config: Fields) -> tuple[DecoderConfig, DrafterConfig]:
    kind = config.text("speculators_model_type")
    if kind not in _SPECULATORS:
        raise SetupError(
            f"{kind} drafters (speculators_model_type) are not supported; "
            f"use {', '.join(_SPECULATORS)}"
        )
    if kind == "eagle3":
        return parse_speculators(config)
    return dflash_config.parse_speculators(config, kind)
