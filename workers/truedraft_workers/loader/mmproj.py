"""Reads a vision tower from the header of an mmproj file, as llama.cpp's converter writes it."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from truedraft_workers.config.checkpoint import (
    Checkpoint,
    Conversion,
    Reordering,
    TensorInfo,
    Tensors,
    Vision,
)
from truedraft_workers.config.vision import TowerConfig
from truedraft_workers.loader.gguf.header import Header
from truedraft_workers.loader.image_processing import mmproj_image_processing
from truedraft_workers.loader.shapes import first_of
from truedraft_workers.loader.vision import checked_tensors, vision_of
from truedraft_workers.models import towers
from truedraft_workers.models.base import MAX_LAYERS, require_values
from truedraft_workers.models.gguf import Settings
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.quantization.formats import FLOAT_DTYPES, size_in_file
from truedraft_workers.utils.startup import SetupError

_KEY = "clip.vision."
_NAMES = {
    "patch_embed": "v.patch_embd",
    "position_embed": "v.position_embd",
    "pre_norm": "v.pre_ln",
    "post_norm": "v.post_ln",
    "norm1": "ln1",
    "norm2": "ln2",
    **{f"attn.{each}_proj": f"attn_{each}" for each in ("q", "k", "v", "qkv")},
    **{f"attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
    "attn.o_proj": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
    **{f"mlp.experts.{each}_proj": f"ffn_{each}_exps" for each in ("gate", "up", "down")},
    "mlp.gate": "ffn_gate_inp",
}
_OUR_NAME = re.compile(r"(?:layers\.(\d+)\.)?(.*?)(\.weight(?:\.1)?|\.bias|_bias)")
_EXPERT = re.compile(r"(?<=experts\.)(\d+)\.")
_AUDIO = re.compile(r"(mm\.)?a\.")

_Shape = Callable[[str], tuple[int, ...]]
_Translation = tuple[Settings, Settings]
"""What `config.json` would have beyond the common keys, outside `vision_config` and within it."""


def _smolvlm(keys: Fields, shape_of: _Shape) -> _Translation:
    return {"scale_factor": keys.integer("projector.scale_factor")}, {}


def _gemma3(keys: Fields, shape_of: _Shape) -> _Translation:
    pixels = keys.integer("patch_size") * keys.integer("projector.scale_factor", 4)
    return {"mm_tokens_per_image": (keys.integer("image_size") // pixels) ** 2}, {}


def _qwen(keys: Fields, shape_of: _Shape) -> _Translation:
    if type(deepstack := keys.values.get("is_deepstack_layers")) is list and any(deepstack):
        raise SetupError(f"{_KEY}is_deepstack_layers is not supported")
    positions = shape_of("v.position_embd.weight")[0]
    return {}, {"temporal_patch_size": 1, "num_position_embeddings": positions}


def _glimmer(keys: Fields, shape_of: _Shape) -> _Translation:
    side = math.isqrt(shape_of("v.position_embd.weight")[0])
    merge = keys.integer("spatial_merge_size", 2)
    inner = {"patch_temporal": 1, "pos_emb_height": side, "merge_size": merge}
    return {"projector_hidden_size": shape_of("mm.0.weight")[0]}, inner


def _dots(keys: Fields, shape_of: _Shape) -> _Translation:
    counts = keys.ids("expert_count_per_layer") or (0,) * keys.integer(
        "block_count", maximum=MAX_LAYERS
    )
    inner = {
        "pyramid_num_routed": list(counts),
        "num_experts_per_tok": keys.integer("expert_used_count", 2),
        "rms_norm_eps": keys.number("attention.layer_norm_epsilon"),
    }
    if sparse := [index for index, count in enumerate(counts) if count]:
        inner["moe_intermediate_size"] = shape_of(f"v.blk.{sparse[0]}.ffn_down_exps.weight")[-1]
    return {}, inner


_MERGER = {"projector.0": "mm.0", "projector.1": "mm.2"}
_PROJECTORS = {
    "idefics3": (towers.SMOLVLM, _smolvlm, {"projector.0": "mm.model.fc"}),
    "gemma3": (
        towers.GEMMA3,
        _gemma3,
        {"projector.0": "mm.input_projection", "projector.norm": "mm.soft_emb_norm"},
    ),
    "qwen3vl_merger": (towers.QWEN, _qwen, _MERGER),
    "muse-glimmer": (towers.GLIMMER, _glimmer, {f"projector.{i}": f"mm.{i}" for i in range(3)}),
    "dots3note_v": (
        towers.DOTS,
        _dots,
        _MERGER | {"post_norm": "mm.post_norm", "projector.norm": "mm.input_norm"},
    ),
}


def tower_for(model: Checkpoint) -> towers.Tower | None:
    """The text model of a SmolVLM is converted as a Llama."""
    model_type = model.config.model_type
    return towers.SMOLVLM if model_type == "llama" else towers.TOWERS.get(model_type)


def read_mmproj(
    filename: str, header: Header, model: Checkpoint, model_metadata: Mapping[str, Any]
) -> Vision:
    """Raises `SetupError` if the tower is not supported, or does not fit the model."""
    general = Fields(filename, header.metadata)
    if not general.flag("clip.has_vision_encoder"):
        raise SetupError("it holds no vision tower (clip.has_vision_encoder)")
    kind = general.text(f"{_KEY}projector_type", general.text("clip.projector_type", "mlp"))
    if kind not in _PROJECTORS:
        raise SetupError(f"the projector {kind} is not supported, only {', '.join(_PROJECTORS)}")
    tower, translate, names = _PROJECTORS[kind]
    if tower is not tower_for(model):
        raise SetupError(f"its projector, {kind}, is not for a {model.config.model_type} model")
    own = {key.removeprefix(_KEY): v for key, v in general.values.items() if key.startswith(_KEY)}
    keys, hidden = Fields(filename, own, _KEY), model.config.hidden_size
    if (width := keys.integer("projection_dim", hidden)) != hidden:
        raise SetupError(f"it is for a model with hidden size {width}, not {hidden}")
    if tower in (towers.SMOLVLM, towers.GEMMA3, towers.QWEN) and not general.flag("clip.use_gelu"):
        raise SetupError("an activation other than GELU (clip.use_gelu) is not supported")
    require_values(keys, **{"attention.head_count_kv": keys.integer("attention.head_count")})

    def shape_of(name: str) -> tuple[int, ...]:
        if name not in header.tensors or not header.tensors[name].shape:
            raise SetupError(f"it lacks {name}")
        return header.tensors[name].shape

    outer, inner = translate(keys, shape_of)
    text = Fields("the GGUF header", model_metadata)
    sections = text.ids(f"{text.text('general.architecture')}.rope.dimension_sections")
    settings = {
        "vision_config": _common(keys) | inner,
        "rope_parameters": {"mrope_section": list(sections)},
    }
    config = Fields(filename, outer | settings)
    vit = tower.parse(config, model.config)
    if tower is towers.QWEN:
        vit = replace(vit, patches=replace(vit.patches, second_frame=True))
    tensors = checked_tensors(tower, vit, _tensors(header.tensors, tower, vit, _NAMES | names))
    sizes = vit.token_pixels, vit.image_size
    processing = mmproj_image_processing(filename, header.metadata, tower.style, *sizes)
    tokens, markup = text.texts("tokenizer.ggml.tokens"), processing.markup
    if markup.placeholder not in tokens:
        raise SetupError(f"it is for a model with the token {markup.placeholder}")
    # The first files of Gemma 3 end before its image token, and have padding at 0.
    token_id = tokens.index(markup.token) if markup.token in tokens else 0
    return vision_of(tower, vit, processing, token_id, tensors, config, model)


def _common(keys: Fields) -> Settings:
    return {
        "hidden_size": keys.integer("embedding_length"),
        "intermediate_size": keys.integer("feed_forward_length"),
        "num_hidden_layers": keys.integer("block_count"),
        "num_attention_heads": keys.integer("attention.head_count"),
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
        "patch_size": keys.integer("patch_size"),
        "image_size": keys.integer("image_size", 0, minimum=0),
        "spatial_merge_size": keys.integer("spatial_merge_size", 2),
    }


def _tensors(
    stored: Tensors, tower: towers.Tower, vit: TowerConfig, names: Mapping[str, str]
) -> Tensors:
    # Older converters gave the two layers of SigLIP's MLP each other's names.
    down = stored.get("v.blk.0.ffn_down.weight")
    if vit.image_size and down and down.shape[-1:] == (vit.hidden_size,) != down.shape[:1]:
        names = {**names, "mlp.fc1": "ffn_down", "mlp.fc2": "ffn_up"}
    tensors, unused = {}, {name for name in stored if not _AUDIO.match(name)}
    has_bf16 = any(each.dtype == "BF16" for each in stored.values())
    for name, shape in vit.shapes().items():
        match, expert = _OUR_NAME.fullmatch(_EXPERT.sub("", name)), _EXPERT.search(name)
        assert match
        layer, module, suffix = match.groups("")
        own = "exp_probs_b.weight" if suffix == "_bias" else names[module] + suffix
        source = f"v.blk.{layer}.{own}" if layer else own
        if (tensor := stored.get(source)) is None:
            raise SetupError(f"it lacks {source}")
        unused.discard(source)
        if expert:
            tensor = _expert(tensor, int(expert[1]))
        elif module == "patch_embed" and math.prod(tensor.shape) == math.prod(shape):
            tensor = replace(tensor, shape=shape) if tensor.dtype in FLOAT_DTYPES else tensor
        conversion = _conversion(tower, vit, module)
        if own == "ffn_gate_inp.weight" and tensor.dtype == "F32" and has_bf16:
            conversion = Conversion(values="widened")
        tensors[name] = replace(tensor, conversion=conversion)
    if unused:
        raise SetupError(f"its metadata does not account for {first_of(sorted(unused))}")
    return tensors


def _expert(whole: TensorInfo, index: int) -> TensorInfo:
    if len(whole.shape) != 3 or index >= whole.shape[0]:
        raise SetupError(f"{whole.stored_as} has shape {list(whole.shape)}, and no expert {index}")
    shape = whole.shape[1:]
    return replace(
        whole, shape=shape, offset=whole.offset + index * size_in_file(whole.dtype, shape)
    )


def _conversion(tower: towers.Tower, vit: TowerConfig, module: str) -> Conversion | None:
    if tower is towers.GLIMMER and module in ("attn.q_proj", "attn.k_proj"):
        return Conversion(rows=Reordering(2, vit.attention.head_dim // 2))
    if tower is towers.GEMMA3 and module == "projector.norm":
        return Conversion(values="gains")
    return None
