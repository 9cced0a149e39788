"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases."""

import re
from dataclasses import replace

from truedraft_workers._native import MAX_EXPERTS
from truedraft_workers.config.attention import NO_WINDOW
from truedraft_workers.config.checkpoint import (
    Conversion,
    DecoderConfig,
    Reordering,
    TensorInfo,
    Tensors,
)
from truedraft_workers.config.model import Layer, MlpConfig, MoeConfig, Stack
from truedraft_workers.models.base import (
    Family,
    layer_kinds,
    model_config,
    parse_attention,
    parse_router,
    parse_window,
    require_values,
)
from truedraft_workers.models.gguf import (
    WINDOW,
    Gguf,
    Metadata,
    Settings,
    attention_types,
    rope_settings,
    sliding_layers,
)
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.rope import ORIGINAL, rope_section
from truedraft_workers.quantization.formats import FLOAT_DTYPES, size_in_file
from truedraft_workers.utils.startup import SetupError

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "num_experts": 128,
    "num_experts_per_tok": 4,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, ORIGINAL: 4096, "truncate": False}
_SPLIT_GATE_UP = "split_gate_up"

_RENAMES = (
    (r"\.mlp\.router\.", ".mlp.gate."),
    # Some tools that edit an MXFP4 model save it under these names.
    (r"_proj_blocks_(blocks|scales)$", r"_proj_\1"),
)
_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(|_bias|_blocks|_scales)")
_PARTS = {
    "": ("weight", 3),
    "_bias": ("bias", 2),
    "_blocks": ("weight", 4),
    "_scales": ("weight_scale", 3),
}
"""What each suffix of a fused tensor stands for, and its number of dimensions."""


def _parse(config: Fields) -> DecoderConfig:
    config = config.over(_DEFAULTS)
    if not rope_section(config).values:
        config = replace(config, values={**config.values, "rope_parameters": _YARN})
    require_values(config, swiglu_alpha=1.702, norm_topk_prob=True, routed_scaling_factor=1)
    attention = replace(parse_attention(config), sinks=True)
    expert = MlpConfig(
        config.integer("intermediate_size"),
        bias=True,
        limit=config.number("swiglu_limit", 7.0),
        fused=not config.flag(_SPLIT_GATE_UP),
        activation="swiglu_oai",
    )
    # A softmax over the chosen experts is one over all of them, normalized again.
    router = replace(parse_router(config, "num_experts"), normalized=True, bias=True)
    moe = MoeConfig(router, expert)
    windows = {"sliding_attention": parse_window(config), "full_attention": NO_WINDOW}
    kinds = layer_kinds(config, "layer_types", windows, lambda index: list(windows)[index % 2])
    layers = tuple(Layer(replace(attention, window=windows[kind]), moe) for kind in kinds)
    return model_config(config, Stack(layers), activation_key=None)


def _split_experts(name: str, tensor: TensorInfo) -> Tensors:
    """Gate and up rows alternate. Matrices of floats are transposed, and those in MXFP4 are not."""
    if not (fused := _FUSED.fullmatch(name)):
        return {name: tensor}
    module, matrix, suffix = fused.groups()
    part, dimensions = _PARTS[suffix]
    if len(tensor.shape) != dimensions or tensor.shape[0] > MAX_EXPERTS:
        raise SetupError(
            f"{tensor.stored_as} has shape {list(tensor.shape)}, but it must have "
            f"{dimensions} dimensions, with at most {MAX_EXPERTS} experts in the first"
        )
    if suffix == "" and tensor.dtype not in FLOAT_DTYPES:
        raise SetupError(
            f"{tensor.stored_as} has dtype {tensor.dtype}; "
            "this family's fused experts must be floats, or MXFP4 blocks"
        )
    shape, transposed = tensor.shape[1:], suffix == ""
    if suffix == "_blocks":
        shape = (shape[0], shape[1] * shape[2])
    shape = shape[::-1] if transposed else shape
    rows = Reordering(2, shape[0] // 2) if matrix == "gate_up_proj" else None
    conversion = Conversion(rows, transposed=transposed) if rows or transposed else None
    size = size_in_file(tensor.dtype, shape)
    return {
        f"{module}.{index}.{matrix}.{part}": replace(
            tensor, shape=shape, offset=tensor.offset + index * size, conversion=conversion
        )
        for index in range(tensor.shape[0])
    }


def _gguf_settings(file: Metadata) -> Settings:
    """The first files do not say that YaRN goes without truncation, as it does in their source."""
    file = replace(file, values={"rope.scaling.yarn_truncate": False, **file.values})
    return rope_settings(file) | {
        "rope_parameters": {"rope_type": "default"},
        "layer_types": attention_types(sliding_layers(file, period=2)),
        _SPLIT_GATE_UP: True,
    }


_GGUF = Gguf(
    "gpt-oss",
    {
        "num_local_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "intermediate_size": "expert_feed_forward_length",
        "sliding_window": WINDOW,
    },
    _gguf_settings,
    {"post_attention_layernorm": "post_attention_norm", "self_attn.sinks": "attn_sinks.weight"},
)
FAMILIES = {
    "gpt_oss": Family(
        ("GptOssForCausalLM",),
        _parse,
        _RENAMES,
        mtp_layouts=(),
        gguf=_GGUF,
        split_experts=_split_experts,
    )
}
