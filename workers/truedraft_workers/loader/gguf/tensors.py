"""Finds each tensor that a config calls for in a GGUF file, and notes how it was converted.

Several of our tensors may lie one after another in one of the file's, as experts do.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from truedraft_workers.config.checkpoint import (
    Conversion,
    DecoderConfig,
    Scales,
    TensorInfo,
    Tensors,
)
from truedraft_workers.config.drafter import DrafterConfig, MtpConfig, OwnVocabulary
from truedraft_workers.config.model import MoeConfig, Stack
from truedraft_workers.config.sharding import Shapes
from truedraft_workers.loader.shapes import D2T, drafter_shapes, first_of, model_shapes
from truedraft_workers.models.base import with_prefix
from truedraft_workers.models.gguf import Gguf, Metadata
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.registry import FAMILIES
from truedraft_workers.quantization.formats import size_in_file
from truedraft_workers.utils.startup import SetupError

EMBEDDING, LM_HEAD = "token_embd.weight", "output.weight"

_PROJECTIONS = ("gate", "up", "down")
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in ("q", "k", "v", "q_a", "q_b")},
    **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
    "self_attn.qkv_proj": "attn_qkv",
    "mlp.gate_up_proj": "ffn_up",
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in _PROJECTIONS},
    **{f"mlp.experts.{each}_proj": f"ffn_{each}_exps" for each in _PROJECTIONS},
    **{f"mlp.shared_experts.{each}_proj": f"ffn_{each}_shexp" for each in _PROJECTIONS},
    **{f"mlp.shared_expert.{each}_proj": f"ffn_{each}_shexp" for each in _PROJECTIONS},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
}
"""Our modules and tensors, without the prefix of their layer. Any other keeps its name."""
_IN_THE_MTP_BLOCK = {
    **{each: f"nextn.{each}" for each in ("enorm", "hnorm", "eh_proj", "embed_tokens")},
    "norm": "nextn.shared_head_norm",
    "lm_head": "nextn.shared_head_head",
    "hyper_connection_mixer.hc_norm": "nextn.hc_head_norm",
    "hyper_connection_mixer.input_mix_weight_down": "nextn.hc_head_down",
    "hyper_connection_mixer.input_mix_weight_up": "nextn.hc_head_up",
}
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
_FUSED_INTO = {
    part: (whole, parts.index(part)) for whole, parts in _FUSED.items() for part in parts
}
_ALWAYS_F32 = re.compile(r"\.(ffn_gate_inp|ffn_gate_inp_shexp|indexer\.proj)\.weight$")
# Vision and audio towers, the clusters of an assistant's LM head, the routing of images, and scales
# for quantizing activations and keys.
_UNUSED = re.compile(r"^(v|a|mm)\.|^masked_embd_|\.exp_probs_b_vl\.bias$|\.(input|k|v)_scale$")
_OUR_NAME = re.compile(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*)")
_EXPERT = re.compile(r"(?<=^mlp\.experts\.)(\d+)\.")
_SUFFIX = re.compile(r"(.*?)(\.weight|\.bias|)")


@dataclass(frozen=True)
class _Part:
    """One of our tensors, and where the file should have it."""

    name: str
    shape: tuple[int, ...]
    source: str
    place: tuple[int, int] = (0, 0)
    """Its expert, and its place among fused projections."""
    conversion: Conversion | None = None


def has_mtp_block(tensors: Tensors, index: int) -> bool:
    return f"blk.{index}.nextn.eh_proj.weight" in tensors


def model_tensors(file: Metadata, layout: Gguf, config: DecoderConfig, fields: Fields) -> Tensors:
    """The first MTP block gets the names that the family's safetensors have for it."""
    _check_experts(file, config.stack)
    parts = list(_parts(file, layout, config.stack, model_shapes(config)))
    layouts = FAMILIES[config.model_type].mtp_layouts
    if layouts and (has_mtp_block(file.tensors, file.layers) or "mtp.fc.weight" in file.tensors):
        head = layouts[0].drafter(fields, config)
        for part in _mtp_parts(file, layout, head.config, head.drafter):
            name = with_prefix(head.prefixes, part.name)
            # Ollama leaves some of these tensors as they were published.
            parts.append(
                _Part(name, part.shape, name) if name in file.tensors else replace(part, name=name)
            )
    unused: Shapes = {f"{module}weight": () for module in config.stack.unused_modules("model.")}
    spare = {part.source for part in _parts(file, layout, config.stack, unused)}
    spare -= {part.source for part in parts}
    rest = {name: each for name, each in file.tensors.items() if name not in spare}
    return _take(replace(file, tensors=rest), parts)


def drafter_tensors(
    file: Metadata, layout: Gguf, config: DecoderConfig, drafter: DrafterConfig
) -> Tensors:
    if isinstance(drafter, MtpConfig):
        _check_experts(file, config.stack, file.layers)
        # The file has copies of these from the model, whose own are then used.
        copies = (EMBEDDING, LM_HEAD, "output.scale", "output_norm.weight")
        rest = {name: each for name, each in file.tensors.items() if name not in copies}
        return _take(replace(file, tensors=rest), list(_mtp_parts(file, layout, config, drafter)))
    _check_experts(file, config.stack)
    own = replace(drafter.vocabulary, embedding=EMBEDDING in file.tensors)
    own = replace(own, head=own.head or LM_HEAD in file.tensors)
    shapes = drafter_shapes(config, replace(drafter, vocabulary=own))
    if D2T in file.tensors:
        shapes.setdefault(D2T, (config.vocab_size,))
    return _take(file, list(_parts(file, layout, config.stack, shapes)))


def _check_experts(file: Metadata, stack: Stack, first_block: int = 0) -> None:
    """This comes before the experts are listed, which takes as long as their stated number."""
    for index, layer in enumerate(stack.layers, first_block):
        if isinstance(layer.mlp, MoeConfig):
            name, experts = f"blk.{index}.ffn_down_exps.weight", layer.mlp.router.experts
            if name not in file.tensors:
                raise SetupError(f"the file lacks {name}")
            if math.prod(file.tensors[name].shape[:-2]) != experts:
                raise SetupError(
                    f"{file.prefix}expert_count is {experts}, "
                    f"and {name} has shape {list(file.tensors[name].shape)}"
                )


def _mtp_parts(
    file: Metadata, layout: Gguf, config: DecoderConfig, mtp: DrafterConfig
) -> Iterator[_Part]:
    block = {ours: f"blk.{file.layers}.{theirs}" for ours, theirs in _IN_THE_MTP_BLOCK.items()}
    embedding, head = (
        f"{block[each]}.weight" in file.tensors for each in ("embed_tokens", "lm_head")
    )
    shapes = drafter_shapes(config, replace(mtp, vocabulary=OwnVocabulary(embedding, head)))
    layout = replace(layout, names={**layout.names, **block})
    return _parts(file, layout, config.stack, shapes, first_block=file.layers)


def _parts(
    file: Metadata, layout: Gguf, stack: Stack, shapes: Shapes, first_block: int = 0
) -> Iterator[_Part]:
    names = _NAMES | dict(layout.names)
    conversions = [
        {f"{mixer.name}.{name}": each for name, each in layout.conversions(mixer).items()}
        for mixer in (layer.mixer for layer in stack.layers)
    ]
    for name, shape in shapes.items():
        layer, own = _groups(_OUR_NAME, name)
        expert = _EXPERT.search(own)
        module, suffix = _groups(_SUFFIX, _EXPERT.sub("", own))
        block = f"blk.{first_block + int(layer)}." if layer else ""
        theirs, suffix = (names[own], "") if own in names else (names.get(module, module), suffix)
        block = "" if theirs == "per_layer_token_embd" else block
        whole, place = _FUSED_INTO.get(theirs, (theirs, 0))
        source = f"{block}{theirs}{suffix}"
        if source not in file.tensors and f"{block}{whole}{suffix}" in file.tensors:
            source = f"{block}{whole}{suffix}"
        conversion = conversions[int(layer)].get(module) if layer else None
        conversion = conversion or _usual_conversion(file, name, source)
        yield _Part(name, shape, source, (int(expert[1]) if expert else 0, place), conversion)


def _groups(pattern: re.Pattern[str], name: str) -> tuple[str, ...]:
    match = pattern.fullmatch(name)
    assert match
    return match.groups("")


def _usual_conversion(file: Metadata, name: str, source: str) -> Conversion | None:
    if name.endswith("norm.weight"):
        return Conversion(values="gains")
    if name == D2T:
        return Conversion(values="ids")
    if _ALWAYS_F32.search(source) and {EMBEDDING, source} <= file.tensors.keys():
        dtypes = file.tensors[EMBEDDING].dtype, file.tensors[source].dtype
        return Conversion(values="widened") if dtypes == ("BF16", "F32") else None
    return None


def _take(file: Metadata, parts: list[_Part]) -> Tensors:
    # The model and its MTP head can share a tensor, which then comes once for each.
    groups: dict[str, list[_Part]] = defaultdict(list)
    for part in sorted(parts, key=lambda part: part.place):
        groups[part.source].append(part)
    if missing := [source for source in groups if source not in file.tensors]:
        raise SetupError(f"the file lacks {first_of(missing)}")
    tensors: Tensors = {}
    rest = {name: each for name, each in file.tensors.items() if name not in groups}
    for source, group in groups.items():
        whole = file.tensors[source]
        scales = source.removesuffix(".weight") + ".scale"
        tensors |= _cut(
            whole, group, rest.pop(scales, None) if whole.dtype == "GGML_NVFP4" else None
        )
    # Only the first MTP block is run.
    later = {("blk", str(index)) for index in range(file.layers + 1, file.integer("block_count"))}
    unknown = [
        tensor.stored_as
        for name, tensor in rest.items()
        if not _UNUSED.search(name) and tuple(name.split(".")[:2]) not in later
    ]
    if unknown:
        raise SetupError(f"the file's metadata does not account for {first_of(unknown)}")
    return {part.name: tensors[part.name] for part in parts}


def _cut(whole: TensorInfo, parts: list[_Part], scales: TensorInfo | None) -> Tensors:
    """llama.cpp's tools add and drop outer dimensions, so only rows and columns are compared."""
    distinct = {part.place: part.shape for part in parts}
    weights, columns = sum(map(math.prod, distinct.values())), parts[0].shape[-1]
    experts = parts[-1].place[0] + 1
    is_vector = len(parts[0].shape) == 1 and experts == 1
    wanted = (weights,) if is_vector else (weights // columns, columns)
    if math.prod(whole.shape) != weights or whole.shape[-1:] != wanted[-1:]:
        raise SetupError(
            f"{whole.stored_as} has shape {list(whole.shape)}, "
            f"but the metadata calls for {list(wanted)}"
        )
    if scales and (scales.dtype, scales.shape) != ("F32", (experts,)):
        raise SetupError(f"{scales.stored_as} must have dtype F32 and shape [{experts}]")
    offsets, end = {}, whole.offset
    for place, shape in distinct.items():
        offsets[place], end = end, end + size_in_file(whole.dtype, shape)
    return {
        part.name: replace(
            whole,
            shape=part.shape,
            offset=offsets[part.place],
            conversion=part.conversion,
            scales=_own_scale(scales, part) if scales else None,
        )
        for part in parts
    }


def _own_scale(scales: TensorInfo, part: _Part) -> Scales:
    offset = scales.offset + size_in_file(scales.dtype, (part.place[0],))
    return Scales(replace(scales, shape=(1,), offset=offset), (part.shape[0], part.shape[-1]))
