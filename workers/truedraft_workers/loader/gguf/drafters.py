"""The GGUF files of drafters: llama.cpp's EAGLE-3, DFlash, DFlash2 and DSpark, and Lucebox's."""

from dataclasses import replace
from functools import partial

from truedraft_workers.loader.drafter_config import WITHOUT_MODEL
from truedraft_workers.loader.shapes import D2T
from truedraft_workers.models import deepseek_v4, gemma4, llama
from truedraft_workers.models.gguf import (
    DENSE_KEYS,
    WINDOW,
    WINDOW_PATTERN,
    Gguf,
    Metadata,
    Settings,
    attention_types,
    interleaved_rope,
)
from truedraft_workers.utils.startup import SetupError

_TAPS, _MASK = "target_layers", "tokenizer.ggml.mask_token_id"
_DFLASH2 = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_SCALES = {
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}
_BLOCK_NAMES = {
    "hidden_norm": "enc.output_norm",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
    "attention_conv.base_kernel.weight": "attn_conv_base",
    "attention_conv.kernel_projection": "attn_conv_proj",
    "mlp_conv.base_kernel.weight": "ffn_conv_base",
    "mlp_conv.kernel_projection": "ffn_conv_proj",
    "candidate_selector.hidden_projection": "selector_hidden",
    "candidate_selector.predecessor_codebook": "selector_predecessor",
    "candidate_selector.successor_codebook": "selector_successor",
}
_LUCEBOX_RENAMES = (
    (r"^dflash\.fc\.", "fc."),
    (r"^dflash\.hidden_norm\.", "enc.output_norm."),
    (r"^dflash\.dspark\.markov\.(w[12])$", r"markov_\1.weight"),
    (r"^dflash\.dspark\.confidence\.", "conf_proj."),
    (r"^dflash\.selector\.hproj\.", "selector_hidden."),
    (r"^dflash\.selector\.pred_cb$", "selector_predecessor.weight"),
    (r"^dflash\.selector\.succ_cb$", "selector_successor.weight"),
    (r"_conv\.(?=base|proj)", "_conv_"),
)


def _columns(file: Metadata, name: str) -> int:
    """The last dimension of a tensor, or zero if the file has none of that name."""
    return sum(file.tensors[name].shape[-1:]) if name in file.tensors else 0


def _taps(file: Metadata, key: str = _TAPS) -> list[int]:
    if not (taps := file.ids(key)):
        raise SetupError(f"{file.filename} gives no {file.prefix}{key}")
    return list(taps)


def _eagle3(file: Metadata) -> Settings:
    return llama.gguf_settings(file) | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "eagle_aux_hidden_state_layer_ids": _taps(file),
        "draft_vocab_size": _columns(file, D2T) or None,
        **{key: file.flag(key) for key in ("norm_before_residual", "norm_before_fc")},
    }


def _block_drafter(file: Metadata, dflash2_prefix: str = "") -> Settings:
    rank, confidence = _columns(file, "markov_w1.weight"), _columns(file, "conf_proj.weight")
    file.flag("has_confidence_head")
    settings = llama.gguf_settings(file) | {
        "architectures": ["DFlashDraftModel"],
        "draft_vocab_size": _columns(file, D2T) or None,
        "markov_rank": rank,
        "enable_confidence_head": confidence > 0,
        "confidence_head_with_markov": confidence > file.integer("embedding_length"),
        "sample_from_anchor": file.flag("sample_from_anchor", default=rank > 0),
        **{ours: file.number(key) for ours, key in _SCALES.items() if file.values.get(key)},
    }
    if "selector_hidden.weight" in file.tensors:
        settings |= {key: file.integer(dflash2_prefix + key) for key in _DFLASH2}
    if "attention.causal" in file:
        settings["is_causal"] = file.flag("attention.causal")
    if window := file.integer(WINDOW, 0, minimum=0):
        sliding = file.flags(WINDOW_PATTERN)
        settings |= {"sliding_window": window, "layer_types": attention_types(sliding)}
        # The file need not say which layers are causal. z-lab's sliding layers are, beside a full
        # one. Drafters whose layers all slide, such as Glimmer's, are not.
        settings |= {"causal": False} if all(sliding) else {}
    return settings


def _dflash(file: Metadata) -> Settings:
    return _block_drafter(file) | {
        "tapped_states": _taps(file),
        "mask_token_id": file.general.integer(_MASK, minimum=0),
    }


def _check_lucebox_dspark(file: Metadata) -> None:
    """These keys repeat the shapes of the heads. Zero stands for no key."""
    markov = file.tensors["markov_w1.weight"].shape if "markov_w1.weight" in file.tensors else ()
    stored = {
        "enabled": bool(markov),
        "markov_rank": sum(markov[-1:]),
        "vocab_size": sum(markov[:1]),
        "confidence_dim": _columns(file, "conf_proj.weight"),
    }
    for name, value in stored.items():
        file.used.add(key := f"dflash.dspark.{name}")
        if (stated := file.values.get(key)) and stated != value:
            raise SetupError(f"{file.prefix}{key} is {stated}, but the tensors give {int(value)}")


def _lucebox(file: Metadata) -> Settings:
    """Older files only count their taps, which are then spread over the target's layers."""
    _check_lucebox_dspark(file)
    count, key = file.integer("dflash.n_target_layers"), "dflash.target_layer_ids"
    taps = {"target_layer_ids": _taps(file, key)} if key in file else {"tap_count": count}
    return _block_drafter(file, "dflash.dflash2.") | taps


def _v4_dspark(model: Gguf, file: Metadata) -> Settings:
    if 0 in _taps(file):
        raise file.refusal(_TAPS)
    return model.settings(file) | {
        WITHOUT_MODEL: True,
        "dspark_stages": file.layers,
        "dspark_target_layer_ids": [tap - 1 for tap in _taps(file)],
        "dspark_noise_token_id": file.general.integer(_MASK, minimum=0),
        "dspark_markov_rank": _columns(file, "markov_w1.weight") or 1,
    }


_EAGLE3 = Gguf(
    "eagle3",
    DENSE_KEYS | {"target_hidden_size": "target_hidden_size"},
    _eagle3,
    {"hidden_norm": "attn_norm_2", "input_norm": "enc.output_norm"},
    interleaved_rope,
)
_DFLASH = Gguf("dflash", DENSE_KEYS | {"block_size": "block_size"}, _dflash, _BLOCK_NAMES)
_LUCEBOX = Gguf(
    "qwen35-dflash-draft",
    DENSE_KEYS | {key: f"dflash.{key}" for key in ("block_size", "mask_token_id")},
    _lucebox,
    _BLOCK_NAMES,
    renames=_LUCEBOX_RENAMES,
)
_V4_DSPARK = replace(
    deepseek_v4.GGUF,
    keys={**deepseek_v4.GGUF.keys, "dspark_block_size": "block_size"},
    settings=partial(_v4_dspark, deepseek_v4.GGUF),
    names={**deepseek_v4.GGUF.names, **_BLOCK_NAMES},
)
DRAFTERS = {
    each.architecture: (model_type, each)
    for model_type, each in (("llama", _EAGLE3), ("qwen3", _DFLASH), ("qwen3", _LUCEBOX))
} | {gemma4.ASSISTANT_GGUF.architecture: (gemma4.ASSISTANTS[0], gemma4.ASSISTANT_GGUF)}


def drafter_layout(architecture: str, file: Metadata) -> tuple[str, Gguf]:
    """Also gives the `model_type` of its layers."""
    if architecture == _DFLASH.architecture and "hyper_connection.count" in file:
        return "deepseek_v4", _V4_DSPARK
    return DRAFTERS[architecture]
