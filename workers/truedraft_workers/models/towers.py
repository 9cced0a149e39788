"""The vision tower of each family: how `config.json` describes it, and its tensors' names."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from truedraft_workers._native import MAX_EXPERTS, MAX_HEAD_DIM
from truedraft_workers.config.attention import NO_ROTARY, AttentionConfig, Rotary
from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.images import Style
from truedraft_workers.config.model import MlpConfig, MoeConfig, Router
from truedraft_workers.config.vision import (
    CHUNK_PATCHES,
    Gelu,
    GeluMlpConfig,
    NormConfig,
    PatchEmbedding,
    PositionTable,
    Projector,
    TowerConfig,
    VisionLayer,
)
from truedraft_workers.models.base import (
    MAX_LAYERS,
    layer_count,
    layer_kinds,
    require_multiple,
    require_silu,
    require_values,
)
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.rope import flat_rope, rope_section, rope_type
from truedraft_workers.utils.startup import SetupError

_GELUS: dict[str, Gelu] = {
    "gelu": "gelu",
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
}
_LARGEST_MERGE = math.isqrt(CHUNK_PATCHES)


@dataclass(frozen=True)
class Tower:
    style: Style
    parse: Callable[[Fields, DecoderConfig], TowerConfig]
    """Takes all of `config.json`, and the text model."""
    token_id: int
    """Unless the config names the image token."""
    modules: str
    """A regex for the names that its modules are published under."""
    renames: tuple[tuple[str, str], ...]
    """Regex substitutions, applied in order. An empty result is a tensor that nothing reads."""
    transposed: tuple[str, ...] = ()
    """The matrices that are stored as [inputs, outputs]."""
    bidirectional: bool = False
    has_mrope: bool = False

    def own_name(self, stored: str) -> str | None:
        """None for a tensor of another part of the model."""
        name = stored.removeprefix("model.")
        if not re.match(rf"({self.modules})\.", name):
            return None
        for pattern, new in self.renames:
            name = re.sub(pattern, new, name)
        return name


def mrope_axes(config: Fields, text: DecoderConfig) -> tuple[int, ...]:
    """The three axes take turns, until the rows' and the columns' sections are used up."""
    rope = flat_rope(config)
    require_values(rope, mrope_interleaved=True)
    sections = rope.ids("mrope_section") or (11, 11, 10)
    if len(sections) < 3:
        raise SetupError(f"mrope_section must have three sizes, not {list(sections)}")
    ropes = (getattr(layer.mixer, "rotary", NO_ROTARY) for layer in text.stack.layers)
    pairs = range(max(each.size for each in ropes) // 2)
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs)


def _vision_config(config: Fields, **defaults: object) -> Fields:
    """Knows the three sizes that some families spell in their own way by their usual keys."""
    values = dict(config.section("vision_config").values)
    aliases = {
        "num_hidden_layers": "depth",
        "num_attention_heads": "num_heads",
        "hidden_size": "embed_dim",
    }
    values |= {key: values[alias] for key, alias in aliases.items() if alias in values}
    vision = Fields(config.filename, defaults | values, "vision_config.")
    require_values(vision, num_channels=3, in_channels=3, is_causal=False)
    return vision


def _attention(vision: Fields, *, has_rope: bool = True, bias: bool = True) -> AttentionConfig:
    hidden, heads = vision.integer("hidden_size"), vision.integer("num_attention_heads")
    require_multiple("hidden_size", hidden, "num_attention_heads", heads)
    size, rotary = hidden // heads, NO_ROTARY
    require_values(vision, head_dim=size)
    if size > MAX_HEAD_DIM:
        raise SetupError(f"head_dim {size} is above the largest supported, {MAX_HEAD_DIM}")
    if has_rope:
        rope = rope_section(vision)
        if (kind := rope_type(rope)) not in ("axial", "default"):
            raise SetupError(f"rope_type {kind} is not supported, only axial")
        require_multiple("head_dim", size, "the columns of a pair on each axis", 4)
        rotary = Rotary(size // 2, rope.number("rope_theta", vision.number("rope_theta", 10000.0)))
    return AttentionConfig(heads, heads, size, rotary, qkv_bias=bias, o_bias=bias)


def _gelu(config: Fields, key: str, default: str) -> Gelu:
    if (name := config.text(key, default)) not in _GELUS:
        raise SetupError(f"the activation {name} ({key}) is not supported, only GELU")
    return _GELUS[name]


def _gelu_mlp(vision: Fields, default: str = "gelu_pytorch_tanh") -> GeluMlpConfig:
    return GeluMlpConfig(vision.integer("intermediate_size"), _gelu(vision, "hidden_act", default))


def _siglip(vision: Fields, projector: Projector) -> TowerConfig:
    patch, pixels = vision.integer("patch_size"), vision.integer("image_size")
    if not (side := pixels // patch) or side % projector.merge:
        raise SetupError(f"{side} patches on a side cannot be merged in {projector.merge}s")
    norm = NormConfig("layer", vision.number("layer_norm_eps", 1e-6))
    return TowerConfig(
        vision.integer("hidden_size"),
        PatchEmbedding(patch, (3, patch, patch)),
        _attention(vision, has_rope=False),
        (VisionLayer(_gelu_mlp(vision)),) * layer_count(vision),
        norm,
        norm,
        projector,
        positions=PositionTable(side),
        image_size=pixels,
    )


_SIGLIP = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}


def _smolvlm(config: Fields, text: DecoderConfig) -> TowerConfig:
    vision = _vision_config(
        config, **_SIGLIP, hidden_size=1152, num_attention_heads=16, patch_size=32
    )
    merge = config.integer("scale_factor", 2, maximum=_LARGEST_MERGE)
    return _siglip(vision, Projector(merge, (text.hidden_size,)))


def _gemma3(config: Fields, text: DecoderConfig) -> TowerConfig:
    vision = _vision_config(
        config, **_SIGLIP, hidden_size=768, num_attention_heads=12, patch_size=16
    )
    require_values(vision, model_type="siglip_vision_model")
    side = vision.integer("image_size") // vision.integer("patch_size")
    tokens = config.integer("mm_tokens_per_image", 256)
    merge = side // math.isqrt(tokens)
    if not 0 < merge <= _LARGEST_MERGE or merge**2 * tokens != side**2:
        raise SetupError(f"{side**2} patches cannot be pooled into {tokens} (mm_tokens_per_image)")
    norm = NormConfig("rms", vision.number("layer_norm_eps", 1e-6), offset=1.0)
    return _siglip(vision, Projector(merge, (text.hidden_size,), "mean", norm))


def _merger(vision: Fields, text: DecoderConfig) -> Projector:
    merge = vision.integer("spatial_merge_size", 2, maximum=_LARGEST_MERGE)
    return Projector(merge, (vision.integer("hidden_size") * merge**2, text.hidden_size), bias=True)


def _qwen(config: Fields, text: DecoderConfig) -> TowerConfig:
    vision = _vision_config(
        config,
        hidden_size=1152,
        intermediate_size=4304,
        num_hidden_layers=27,
        num_attention_heads=16,
    )
    require_values(vision, deepstack_visual_indexes=[], out_hidden_size=text.hidden_size)
    patch, frames = vision.integer("patch_size", 16), vision.integer("temporal_patch_size", 2)
    norm = NormConfig("layer", 1e-6)
    return TowerConfig(
        vision.integer("hidden_size"),
        PatchEmbedding(patch, (3, frames, patch, patch), frames),
        replace(_attention(vision), fused=True),
        (VisionLayer(_gelu_mlp(vision)),) * layer_count(vision),
        norm,
        norm,
        _merger(vision, text),
        positions=PositionTable(math.isqrt(vision.integer("num_position_embeddings", 2304))),
    )


def _glimmer(config: Fields, text: DecoderConfig) -> TowerConfig:
    vision = _vision_config(
        config,
        hidden_size=1536,
        intermediate_size=8960,
        num_hidden_layers=50,
        num_attention_heads=16,
    )
    patch, frames = vision.integer("patch_size", 14), vision.integer("patch_temporal", 2)
    side = vision.integer("pos_emb_height", 32)
    merge = vision.integer("merge_size", 2, maximum=_LARGEST_MERGE)
    require_multiple("pos_emb_height", side, "merge_size", merge)
    require_values(vision, pos_emb_width=side)
    mlp, last = _gelu_mlp(vision, "gelu"), layer_count(vision) - 1
    kinds = layer_kinds(
        vision,
        "layer_types",
        ("full_attention", "window_attention"),
        lambda index: "full_attention" if index % 4 == 3 or index == last else "window_attention",
    )
    norm = NormConfig("layer", vision.number("layer_norm_eps", 1e-5))
    inner = config.integer("projector_hidden_size", 4096)
    return TowerConfig(
        vision.integer("hidden_size"),
        PatchEmbedding(patch, (frames * 3 * patch**2,), frames, bias=False),
        _attention(vision),
        tuple(VisionLayer(mlp, kind == "window_attention") for kind in kinds),
        NormConfig("layer", 1e-5),
        norm,
        Projector(
            merge,
            (inner, inner, text.hidden_size),
            "by_column",
            activation=_gelu(config, "projector_hidden_act", "gelu"),
            output_eps=text.rms_norm_eps,
        ),
        pre_norm=norm,
        positions=PositionTable(side, align_corners=False, swapped=True),
        window=side,
        columns_first=True,
    )


def _dots(config: Fields, text: DecoderConfig) -> TowerConfig:
    vision = _vision_config(config, hidden_size=1536, num_hidden_layers=42, num_attention_heads=24)
    projector = replace(_merger(vision, text), norm=NormConfig("layer", 1e-6))
    require_silu(vision)
    require_values(
        vision,
        adapter_type="patch_merger",
        adapter_merge_size=projector.merge,
        pre_pixel_shuffle=True,
        router_scoring_func="sigmoid",
        temporal_patch_size=1,
    )
    bias, patch = (
        vision.flag("use_bias", vision.flag("attention_bias")),
        vision.integer("patch_size", 14),
    )
    norm = NormConfig("rms", vision.number("rms_norm_eps", 1e-5))
    return TowerConfig(
        vision.integer("hidden_size"),
        PatchEmbedding(patch, (3, patch, patch)),
        replace(_attention(vision, bias=bias), fused=True, qk_norm="weighted"),
        tuple(VisionLayer(_dots_mlp(each)) for each in _dots_layers(vision)),
        norm,
        norm,
        projector,
        pre_norm=norm,
    )


def _dots_layers(vision: Fields) -> list[Fields]:
    """Each layer's own settings. The published config has only the number of its experts."""
    layers, key = layer_count(vision), "pyramid_num_routed"
    own: list[Mapping[str, object]]
    if key in vision or "mlp_layer_types" not in vision:
        counts = vision.numbers(key) or (*[0] * 25, *range(4, 65, 4), 64)
        if not layers <= len(counts) <= MAX_LAYERS:
            raise SetupError(f"{key} has {len(counts)} entries, for {layers} layers")
        own = [{"num_local_experts": max(count, 0)} for count in counts[:layers]]
    else:
        kinds = layer_kinds(vision, "mlp_layer_types", ("dense", "sparse"), str)
        listed = vision.section("per_layer_config")
        by_index = {each.lstrip("0") or "0": listed.section(each) for each in listed.values}
        own = [
            {
                **by_index.get(str(index), Fields("", {})).values,
                **({"num_local_experts": 0} if kind == "dense" else {}),
            }
            for index, kind in enumerate(kinds)
        ]
    return [replace(vision, values={**vision.values, **each}) for each in own]


def _dots_mlp(layer: Fields) -> MlpConfig | MoeConfig:
    if not (experts := layer.integer("num_local_experts", 64, minimum=0, maximum=MAX_EXPERTS)):
        return MlpConfig(layer.integer("intermediate_size", 4224), layer.flag("mlp_bias"))
    chosen = layer.integer("num_experts_per_tok", int(layer.number("capacity_factor", 2)))
    scale = layer.number("router_scaling_factor", layer.number("router_scale", 1.0))
    router = Router(experts, min(chosen, experts), "sigmoid", scale=scale, choice="with_bias")
    return MoeConfig(router, MlpConfig(layer.integer("moe_intermediate_size", 2112)))


_SIGLIP_NAMES = (
    (r"^(vision_tower\.)?(vision_model\.)?(embeddings\.|encoder\.)?", ""),
    (r"^head\..*", ""),
    (r"^(patch|position)_embedding\.", r"\1_embed."),
    (r"\.layer_norm", ".norm"),
    (r"\.self_attn\.", ".attn."),
    (r"\.out_proj\.", ".o_proj."),
    (r"^post_layernorm\.", "post_norm."),
)
_BLOCK_NAMES = (
    (r"^blocks\.", "layers."),
    (r"^patch_embed\.proj\.", "patch_embed."),
    (r"\.attn\.qkv\.", ".attn.qkv_proj."),
    (r"\.attn\.proj\.", ".attn.o_proj."),
)
SMOLVLM = Tower(
    "smolvlm",
    _smolvlm,
    128257,
    "vision_model|connector",
    (*_SIGLIP_NAMES, (r"^connector\.modality_projection\.proj\.", "projector.0.")),
)
GEMMA3 = Tower(
    "gemma3",
    _gemma3,
    262144,
    "vision_tower|multi_modal_projector",
    (
        *_SIGLIP_NAMES,
        (r"^multi_modal_projector\.mm_soft_emb_norm\.", "projector.norm."),
        (r"^multi_modal_projector\.mm_input_projection_", "projector.0."),
    ),
    transposed=("projector.0.weight",),
    bidirectional=True,
)
QWEN = Tower(
    "qwen",
    _qwen,
    248056,
    r"(language_model\.)?visual",
    (
        (r"^(language_model\.)?visual\.", ""),
        *_BLOCK_NAMES,
        (r"^pos_embed\.", "position_embed."),
        (r"^merger\.norm\.", "post_norm."),
        (r"^merger\.linear_fc1\.", "projector.0."),
        (r"^merger\.linear_fc2\.", "projector.1."),
        (r"\.linear_fc", ".fc"),
    ),
    has_mrope=True,
)
GLIMMER = Tower(
    "glimmer",
    _glimmer,
    200092,
    "vision_(tower|adapter|projection)",
    (
        (r"^vision_tower\.(patch_embedder\.)?", ""),
        *_BLOCK_NAMES,
        (r"^(patch|position)_embedding(_table)?\.", r"\1_embed."),
        (r"^ln_(pre|post)\.", r"\1_norm."),
        (r"^vision_adapter\.fc1\.", "projector.0."),
        (r"^vision_adapter\.fc2\.", "projector.1."),
        (r"^vision_projection\.", "projector.2."),
    ),
)
DOTS = Tower(
    "dots",
    _dots,
    151660,
    "vision_(encoder|tower)",
    (
        (r"^vision_\w+\.", ""),
        *_BLOCK_NAMES,
        (r"^patch_embed\.norm\.", "pre_norm."),
        (r"^(post_trunk_)?norm\.", "post_norm."),
        (r"\.norm_", ".norm"),
        (r"\.fc1\.", ".gate_proj."),
        (r"\.fc2\.", ".down_proj."),
        (r"\.fc3\.", ".up_proj."),
        (r"\.gate_weight$", ".gate.weight"),
        (r"\.mlp\.(router|e_score_correction)_bias$", ".mlp.gate.e_score_correction_bias"),
        (r"^(adapter|merger)\.ln_q\.", "projector.norm."),
        (r"^(adapter|merger)\.mlp\.0\.", "projector.0."),
        (r"^(adapter|merger)\.mlp\.2\.", "projector.1."),
    ),
)
TOWERS: dict[str, Tower] = {
    **dict.fromkeys(("idefics3", "smolvlm"), SMOLVLM),
    "gemma3": GEMMA3,
    # Qwen4 has this tower too. But its indexer rotates a group of keys as the group's first token,
    # and within an image that token's M-RoPE position does not follow from the last one's.
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), QWEN),
    "muse_glimmer": GLIMMER,
    "dots3_note": DOTS,
}
"""By `model_type`."""
TOWER_OF_STYLE = {each.style: each for each in TOWERS.values()}
