"""What the configs of all drafters share: their layers, their vocabulary, and keys that we lack."""

from collections.abc import Collection
from dataclasses import replace

from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.drafter import OwnVocabulary
from truedraft_workers.models.hf_config import PLAIN_KINDS, Fields, parse_decoder
from truedraft_workers.utils.startup import SetupError

SPECULATORS_KEYS = {
    "speculators_model_type",
    "speculators_version",
    "speculators_config",
    "transformer_layer_config",
    "draft_vocab_size",
    "target_hidden_size",
    # transformers writes these into any config.
    "_name_or_path",
    "architectures",
    "auto_map",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "has_no_defaults_at_init",
    "id2label",
    "label2id",
    "model_type",
    "pad_token_id",
    "return_dict",
    "tie_word_embeddings",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}

# Published beside a layer's geometry. Anything else there is a leftover from a model's config.
_LACKING = (
    "add_swa_attention_sink_bias",
    "attention_multiplier",
    "attention_sink_bias",
    "attention_value_scale",
    "attn_logit_softcapping",
    "attn_output_gate",
    "gating",
    "kv_lora_rank",
    "logit_scale",
    "n_routed_experts",
    "num_experts",
    "num_local_experts",
    "parallel_drafting",
    "query_pre_attn_scalar",
    "residual_multiplier",
    "use_gemma_norm",
)


def parse_layers(config: Fields, model_type: str) -> DecoderConfig:
    if model_type not in PLAIN_KINDS:
        raise SetupError(
            f"a drafter with {model_type} layers (model_type) is not supported; "
            f"use {', '.join(PLAIN_KINDS)}"
        )
    for key in _LACKING:
        if config.values.get(key):
            raise _unsupported(key)
    for key in ("is_neox_style", "rope_is_neox_style"):
        if not config.flag(key, default=True):
            raise _unsupported(key)
    return replace(parse_decoder(config, model_type), tie_word_embeddings=False)


def speculators_layers(config: Fields) -> Fields:
    if "transformer_layer_config" not in config:
        raise SetupError(f"{config.filename} gives no transformer_layer_config")
    return config.section("transformer_layer_config")


def parse_vocabulary(config: Fields, layers: DecoderConfig) -> OwnVocabulary:
    """As far as the config tells."""
    if "draft_vocab_size" not in config:
        return OwnVocabulary()
    size = config.integer("draft_vocab_size", maximum=layers.vocab_size)
    return (
        OwnVocabulary(head=True, reduced_size=size) if size < layers.vocab_size else OwnVocabulary()
    )


def refuse_unknown(section: Fields, known: Collection[str], at_top: bool = False) -> None:
    """Where a config holds only a drafter's settings, a new one most likely changes the network.

    At the top, transformers adds many switches that are off, and those pass.
    """
    for key, value in section.values.items():
        is_set = bool(value) if at_top else value is not None
        if is_set and key not in known:
            raise _unsupported(key)


def _unsupported(key: str) -> SetupError:
    return SetupError(f"the drafter's option {key} in config.json is not supported")
