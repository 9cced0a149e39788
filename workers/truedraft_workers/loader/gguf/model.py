"""Turns a GGUF header into the config and the tensor names of a safetensors checkpoint.

Each family and kind of drafter declares what is particular to it as a `Gguf`. A key under the
architecture that none of them reads is refused, unless it is known to change nothing.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from truedraft_workers.config.attention import ROPE_DIVISORS
from truedraft_workers.config.checkpoint import Tensors
from truedraft_workers.loader.architectures import unsupported_gguf
from truedraft_workers.loader.drafter_config import WITHOUT_MODEL, parse_drafter
from truedraft_workers.loader.gguf.drafters import DRAFTERS, drafter_layout
from truedraft_workers.loader.gguf.tensors import (
    EMBEDDING,
    LM_HEAD,
    drafter_tensors,
    has_mtp_block,
    model_tensors,
)
from truedraft_workers.models.base import MAX_LAYERS
from truedraft_workers.models.gguf import Gguf, Metadata, Settings
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.mistral import MIXTRAL_GGUF
from truedraft_workers.models.registry import FAMILIES
from truedraft_workers.utils.startup import SetupError

_HEADER = "the GGUF header"
_MODELS = {
    each.gguf.architecture: (name, each.gguf) for name, each in FAMILIES.items() if each.gguf
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "partial_rotary_factor": "rope.dimension_count",
    "vocab_size": "vocab_size",
}
_MTP_BLOCKS = "nextn_predict_layers"

# The shapes of tensors repeat these keys, or they concern images, or they only describe a scaling.
_IGNORED = re.compile(
    r"vocab_size|embedding_length_out|(expert_(shared_)?)?feed_forward_length"
    r"|attention\.value_length|attention\.(key|value)_length_swa"
    r"|tensor_data_layout|split\..*|(vision|audio)\..*|\w+_token_id"
    r"|rope\.dimension_sections|(rope\.)?mrope_\w+"
    r"|rope\.scaling\.(finetuned|original_context_length)"
)
_WITHOUT_EFFECT: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("attention.causal", "ssm.v_head_reordered"), (True,)),
    **dict.fromkeys(("expert_weights_norm", "norm_top_k_prob"), (True,)),
    "hidden_activation": ("silu",),
    "rope.scaling.type": ("none", "linear"),
    **dict.fromkeys(("rope.scaling.factor", "rope.scale_linear"), (0, 1)),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count"), (0, 1)),
    **dict.fromkeys(("expert_gating_func", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"), (1,)),
}
"""Any other key must be zero or false."""
_ROTATED_WEIGHTS = "prism.hadamard.version"
_SHORT_FACTORS, _LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"


def translate(
    metadata: Mapping[str, Any], tensors: Tensors, needed_context: int | None = None
) -> tuple[Fields, Tensors]:
    """Takes the tensors by their names in the file, and reads none of their values."""
    general = Fields(_HEADER, metadata)
    architecture = _architecture(general)
    file = _metadata(general, architecture, tensors)
    model_type, layout = _MODELS.get(architecture) or drafter_layout(architecture, file)
    if architecture == "llama" and file.has_tensor(".ffn_gate_inp.weight"):
        model_type, layout = "mixtral", MIXTRAL_GGUF
    file = replace(file, tensors=_renamed(tensors, layout, file.layers))
    file = _for_context(file, needed_context)
    keys = {**_KEYS, **layout.keys}
    settings = {"model_type": model_type} | _settings(file, layout, keys)
    # A file of MTP blocks alone has the metadata of its model.
    has_layers = any(name.startswith("blk.0.") for name in tensors)
    if not has_layers and has_mtp_block(tensors, file.layers):
        settings[WITHOUT_MODEL] = True
    fields = Fields(_HEADER, settings)
    with _errors_naming({ours: file.prefix + theirs for ours, theirs in keys.items()}):
        config, drafter = parse_drafter(fields, ()) or (FAMILIES[model_type].parse(fields), None)
    _refuse_unread(file)
    if drafter:
        return fields, drafter_tensors(file, layout, config, drafter)
    return fields, model_tensors(file, layout, config, fields)


def _architecture(general: Fields) -> str:
    architecture = general.text("general.architecture")
    if architecture not in _MODELS and architecture not in DRAFTERS:
        raise unsupported_gguf(architecture, [*_MODELS, *DRAFTERS])
    if _ROTATED_WEIGHTS in general:
        raise SetupError(f"weights with a Hadamard rotation ({_ROTATED_WEIGHTS}) are not supported")
    return architecture


def _metadata(general: Fields, architecture: str, tensors: Tensors) -> Metadata:
    prefix = f"{architecture}."
    own = {k.removeprefix(prefix): v for k, v in general.values.items() if k.startswith(prefix)}
    file = Metadata(_HEADER, own, prefix, tensors=tensors, general=general, layers=0)
    blocks = file.integer("block_count", maximum=MAX_LAYERS)
    layers = blocks - file.integer(_MTP_BLOCKS, 0, minimum=0, maximum=blocks)
    # Some writers copy the number of MTP blocks from the config, but neither store nor count them.
    # Gemma 4's assistant counts all its layers as such blocks.
    if _has_block(tensors, layers) and not has_mtp_block(tensors, layers):
        layers = blocks
    if not _has_block(tensors, layers - 1) and not has_mtp_block(tensors, layers):
        raise SetupError(
            f"{prefix}block_count is {blocks}, and the file lacks blk.{layers - 1}.attn_norm.weight"
        )
    return replace(file, layers=layers)


def _has_block(tensors: Tensors, index: int) -> bool:
    return any(f"blk.{index}.{norm}.weight" in tensors for norm in ("attn_norm", "hc_attn_norm"))


def _renamed(tensors: Tensors, layout: Gguf, layers: int) -> Tensors:
    rules = [(re.compile(old), new.format(layers=layers)) for old, new in layout.renames]
    renamed: Tensors = {}
    for name, tensor in tensors.items():
        for pattern, new in rules:
            name = pattern.sub(new, name)
        if (other := renamed.setdefault(name, tensor)) is not tensor:
            raise SetupError(f"{other.stored_as} and {tensor.stored_as} are the same weights")
    return renamed


def _for_context(file: Metadata, needed: int | None) -> Metadata:
    """Keeps one of LongRoPE's two sets of factors, as `rope.for_context` does in a config."""
    both = {_SHORT_FACTORS, _LONG_FACTORS}
    if not both <= file.tensors.keys() or ROPE_DIVISORS in file.tensors:
        return file
    longest = file.integer("context_length")
    original = file.integer("rope.scaling.original_context_length")
    if is_short := min(needed or longest, longest) <= original:
        file = replace(file, values={**file.values, "context_length": min(original, longest)})
    chosen = file.tensors[_SHORT_FACTORS if is_short else _LONG_FACTORS]
    others = {name: each for name, each in file.tensors.items() if name not in both}
    return replace(file, tensors=others | {ROPE_DIVISORS: chosen})


def _settings(file: Metadata, layout: Gguf, keys: Mapping[str, str]) -> Settings:
    """Keys that may be absent take llama.cpp's defaults, which are not those of transformers."""
    settings = layout.settings(file)
    for ours in ("hidden_size", "num_attention_heads"):
        value = settings[ours] if ours in settings else file.uniform(keys[ours])
        settings[ours] = replace(file, values={keys[ours]: value}).integer(keys[ours])
    heads, kv_heads = settings["num_attention_heads"], keys["num_key_value_heads"]
    head_dim = file.integer(keys["head_dim"], settings["hidden_size"] // heads)
    rotated = file.integer(keys["partial_rotary_factor"], head_dim)
    if "num_key_value_heads" not in settings:
        settings["num_key_value_heads"] = file.uniform(kv_heads) if kv_heads in file else heads
    settings = {
        "num_hidden_layers": file.layers,
        "head_dim": head_dim,
        "rope_theta": file.number(keys["rope_theta"], 10000.0),
        "partial_rotary_factor": rotated / head_dim,
        "vocab_size": _vocab_size(file),
        "tie_word_embeddings": LM_HEAD not in file.tensors,
    } | settings
    copied = {ours: file.uniform(key) for ours, key in keys.items() if ours not in settings}
    return settings | copied


def _vocab_size(file: Metadata) -> int:
    """A drafter may have no embedding, and then perhaps no tokenizer either."""
    if (embedding := file.tensors.get(EMBEDDING)) and embedding.shape:
        return embedding.shape[0]
    if file.prefix[:-1] in _MODELS:
        raise SetupError(f"the file lacks the matrix {EMBEDDING}")
    return file.integer("vocab_size", len(file.general.texts("tokenizer.ggml.tokens")) or None)


@contextmanager
def _errors_naming(keys: Mapping[str, str]) -> Iterator[None]:
    """The parsers' errors name keys of `config.json`, which this file does not have."""
    try:
        yield
    except SetupError as error:
        message = re.sub(r"\w+", lambda word: keys.get(word[0], word[0]), str(error))
        raise SetupError(message) from error


def _refuse_unread(file: Metadata) -> None:
    for key, value in file.values.items():
        is_harmless = key in file.used or _IGNORED.fullmatch(key)
        if not is_harmless and value not in _WITHOUT_EFFECT.get(key, (0,)):
            raise file.refusal(key)
