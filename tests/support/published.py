"""Writes a family's tiny model as its makers publish it: their names, config and formats."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.tiny import save_byte_tokenizer
from tests.support.tiny_families import settings_of

FP8_BLOCK = (64, 32)
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

_V4_NAMES = {
    "model.embed_tokens.": "embed.",
    "lm_head.": "head.",
    "model.": "",
    "hc_head.hc_": "hc_head_",
    "attn_hc.": "hc_attn_",
    "ffn_hc.": "hc_ffn_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "compressor.indexer.q_b_proj": "indexer.wq_b",
    "compressor.indexer.scorer.": "indexer.",
    "compressor.indexer.": "indexer.compressor.",
    "compressor.kv_norm": "compressor.norm",
    "compressor.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "sinks": "attn_sink",
    "q_a_norm": "q_norm",
    "q_a_proj": "wq_a",
    "q_b_proj": "wq_b",
    "kv_proj": "wkv",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
    "e_score_correction_bias": "bias",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "self_attn.": "attn.",
    "mlp.": "ffn.",
}
_GRANITE_MOE_NAMES = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.": "router.layer.",
}
_MISTRAL_3_NAMES = {
    "model.vision": "vision",
    "model.multi": "multi",
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
}
_NAMES = {"deepseek_v4": _V4_NAMES, "granitemoe": _GRANITE_MOE_NAMES}
_NAMES |= dict.fromkeys(("mistral3", "gemma3"), _MISTRAL_3_NAMES)
_NAMES["qwen4_exp"] = {"ngram_embedding.": "ngram_embedding.shard_0."}
_NAMES["lfm2_moe"] = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_NAMES["lfm3"] = {"g_proj": "gate_proj"}
_NAMES["mixtral"] = _NAMES["lfm2_moe"] | {"mlp": "block_sparse_moe"}
_NEVER_CODED = re.compile(
    r"embed|head|vis|modal|\.gate\.|_gate\.|hc_|conv|in_proj_[ab]|weights_proj|compressor|router"
)


def save_published(folder, family, model, *, extra=None, coded=False, config=None, **overrides):
    """`extra` is more tensors, by transformers' names. `coded` rounds the model's weights too."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = model.state_dict() | (extra or {})
    if family.startswith(("gemma", "lfm")) and model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    if family == "gpt_oss":
        tensors = _in_mxfp4_blocks(tensors) if coded else tensors
        config = ({"quantization_config": MXFP4} if coded else {}) | (config or {})
        coded = False
    elif coded or family not in ("qwen3_5_moe", "granitemoe", "gemma4"):
        tensors = _by_expert(tensors)
    stored = {}
    for name, tensor in tensors.items():
        own = _published_name(family, name)
        if coded and tensor.dim() == 2 and own.endswith(".weight") and not _NEVER_CODED.search(own):
            stored |= _encode(family, own, tensor)
        else:
            stored[own] = tensor.bfloat16() if tensor.is_floating_point() else tensor.clone()
    save_file(
        {name: each.contiguous() for name, each in stored.items()}, folder / "model.safetensors"
    )
    settings = _config(family, model, coded, overrides) | (config or {})
    (folder / "config.json").write_text(json.dumps(settings))
    return save_byte_tokenizer(folder)


def fp8_codes(weight, block, *, powers_of_two=False):
    """Returns codes and scales, and makes `weight` what they stand for."""
    scales = torch.empty(
        *(-(-size // unit) for size, unit in zip(weight.shape, block, strict=True))
    )
    codes = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
    for i, rows in enumerate(torch.arange(len(weight)).split(block[0])):
        for j, columns in enumerate(torch.arange(weight.shape[1]).split(block[1])):
            place = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
            # Blocks differ in how much of the range they use, so a scale from the wrong one shows.
            scale = weight[place].abs().max() / 448 * 3 ** ((i + 2 * j) % 5)
            scales[i, j] = scale.log2().ceil().exp2() if powers_of_two else scale
            codes[place] = (weight[place] / scales[i, j]).clamp(-448, 448).to(codes.dtype)
            weight[place] = codes[place].float() * scales[i, j]
    return codes, scales.to(torch.float8_e8m0fnu) if powers_of_two else scales


def mxfp4_codes(weight):
    """Returns codes and scales, and makes `weight` what they stand for."""
    blocks = weight.unflatten(1, (-1, 32))
    scales = (blocks.abs().amax(dim=2, keepdim=True) / 6).log2().ceil().exp2()
    codes = (blocks[..., None] / scales[..., None] - E2M1).abs().argmin(dim=3)
    blocks.copy_(E2M1[codes] * scales)
    codes = codes.flatten(1).to(torch.uint8)
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8), scales[..., 0].to(
        torch.float8_e8m0fnu
    )


def _encode(family, name, weight):
    if family != "deepseek_v4":
        return dict(zip((name, f"{name}_scale_inv"), fp8_codes(weight, FP8_BLOCK), strict=True))
    routed = ".experts." in name
    both = mxfp4_codes(weight) if routed else fp8_codes(weight, FP8_BLOCK, powers_of_two=True)
    return dict(zip((name, name.replace(".weight", ".scale")), both, strict=True))


def _in_mxfp4_blocks(tensors):
    """gpt-oss's experts, which the model holds as [experts, inputs, outputs]."""
    stored = dict(tensors)
    for name in filter(re.compile(r"\.experts\.\w+_proj$").search, tensors):
        both = zip(*(mxfp4_codes(expert.T) for expert in stored.pop(name)), strict=True)
        codes, scales = (torch.stack([each.view(torch.uint8) for each in kind]) for kind in both)
        stored |= {f"{name}_blocks": codes.unflatten(2, (-1, 16)), f"{name}_scales": scales}
    return stored


def _by_expert(tensors):
    """Views, so that rounding one rounds the model."""
    split = {}
    for name, tensor in tensors.items():
        module, _, matrix = name.rpartition(".")
        if not module.endswith(".experts"):
            split[name] = tensor
            continue
        kinds = ("gate_proj", "up_proj") if matrix == "gate_up_proj" else (matrix,)
        for index, expert in enumerate(tensor):
            for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                split[f"{module}.{index}.{kind}.weight"] = part
    return split


def _published_name(family, name):
    for theirs, published in _NAMES.get(family, {}).items():
        name = name.replace(theirs, published)
    return name


def _config(family, model, coded, overrides):
    config = {"architectures": [type(model).__name__], "model_type": family}
    text = settings_of(family, **overrides)
    if hasattr(model.config, "vision_config"):
        config = model.config.to_dict() | config | {"text_config": text}
    else:
        config |= text
    if coded:
        config["quantization_config"] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": FP8_BLOCK,
        }
    return config | ({"expert_dtype": "fp4"} if coded and family == "deepseek_v4" else {})
