"""The names and shapes of the tensors that a config calls for, and the check of a checkpoint's.

A model's tensors go by the names that transformers gives them. A drafter's go by one set of names
for each kind, whatever its files call them.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from truedraft_workers.config.attention import ROPE_DIVISORS, AttentionConfig
from truedraft_workers.config.checkpoint import DecoderConfig, TensorInfo, Tensors
from truedraft_workers.config.drafter import (
    AssistantConfig,
    DFlashConfig,
    DrafterConfig,
    Eagle3Config,
    OwnVocabulary,
)
from truedraft_workers.config.model import BY_TOKEN, GatedStreams
from truedraft_workers.config.ngrams import HASH_CONSTANTS
from truedraft_workers.config.sharding import Shapes, linear, norms
from truedraft_workers.models.base import Family
from truedraft_workers.quantization.formats import FLOAT_DTYPES, STORAGES, size_in_file
from truedraft_workers.utils.startup import SetupError

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
OWN_EMBEDDING = "embed_tokens.weight"
MASK_EMBEDDING = "mask_embedding.weight"
D2T = "d2t"
"""For each output of a reduced head, its target id minus its own index."""
T2D = "t2d"
"""For each target id, whether a reduced head has it."""

_INDICES = ("I64", "I32")
_MAP_DTYPES = {D2T: _INDICES, T2D: ("BOOL", "U8")}
_OTHER_MODALITIES = re.compile(
    r"(model\.)?((language_model\.)?visual|vision_\w+|audio_\w+|multi_modal_projector|connector|embed_(vision|audio))\."
)
_TEXT_MODEL = (r"^model\.language_model\.", "model.")
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale_inv)?")


def model_shapes(config: DecoderConfig) -> Shapes:
    vocab, hidden = config.vocab_size, config.hidden_size
    shapes = {EMBEDDING: (vocab, hidden), **config.stack.shapes("model.", hidden, vocab)}
    if not config.tie_word_embeddings:
        shapes[LM_HEAD] = shapes[EMBEDDING]
    return shapes | _rope(config)


def drafter_shapes(config: DecoderConfig, drafter: DrafterConfig) -> Shapes:
    hidden = config.hidden_size
    if isinstance(drafter, AssistantConfig):
        return model_shapes(config) | drafter.shapes(hidden)
    shapes = config.stack.shapes("", hidden, config.vocab_size)
    shapes |= _vocabulary(config, drafter.vocabulary) | _rope(config)
    if isinstance(drafter, DFlashConfig):
        return shapes | _dflash(config, drafter) | _dflash2(config, drafter)
    if isinstance(drafter, Eagle3Config):
        return shapes | _eagle3(config, drafter, shapes)
    shapes |= norms(hidden, "enorm", "hnorm")
    if isinstance(streams := config.stack.streams, GatedStreams):
        shapes |= norms(streams.count * hidden, "hnorm")
    if drafter.whole_streams and not drafter.joined_projections:
        return shapes | linear("e_proj", hidden, hidden) | linear("h_proj", hidden, hidden)
    return shapes | linear("eh_proj", hidden, 2 * hidden)


def rename_model_tensors(stored: Tensors, family: Family) -> Tensors:
    """Also leaves out the vision and audio towers, and gives each expert tensors of its own."""
    tensors: Tensors = {}
    split = family.split_experts or split_experts
    for name, tensor in stored.items():
        if is_other_modality(name):
            continue
        add_tensors(tensors, split(own_name(name, family), tensor))
    return tensors


def add_tensors(tensors: Tensors, more: Tensors) -> None:
    for name, tensor in more.items():
        if other := tensors.get(name):
            raise SetupError(f"{other.stored_as} and {tensor.stored_as} are the same weights")
        tensors[name] = tensor


def is_other_modality(name: str) -> bool:
    return bool(_OTHER_MODALITIES.match(name))


def own_name(name: str, family: Family) -> str:
    for pattern, new in (_TEXT_MODEL, *family.renames):
        name = re.sub(pattern, new, name)
    return name


def check_tensors(tensors: Tensors, expected: Shapes) -> None:
    if missing := [name for name in expected if name not in tensors]:
        raise SetupError(f"the weights lack {first_of(missing)}")
    if extra := [name for name in tensors if name not in expected]:
        stored = [tensors[name].stored_as or name for name in extra]
        raise SetupError(f"config.json does not account for {first_of(stored)} in the weights")
    for name, shape in expected.items():
        tensor = tensors[name]
        is_integer = name.endswith((BY_TOKEN, *HASH_CONSTANTS))
        dtypes = _INDICES if is_integer else _MAP_DTYPES.get(name, FLOAT_DTYPES)
        if tensor.dtype not in dtypes and not (dtypes is FLOAT_DTYPES and _is_quantized(tensor)):
            supported = ", ".join(dtypes)
            raise SetupError(f"{name} has dtype {tensor.dtype}; only {supported} are supported")
        if tensor.shape != shape:
            raise SetupError(
                f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}"
            )


def check_and_rename(
    tensors: Tensors, expected: Shapes, published: Callable[[str], str]
) -> Tensors:
    """Checks the tensors under their published names, so that errors use those names."""
    check_tensors(tensors, {published(name): shape for name, shape in expected.items()})
    return {name: tensors[published(name)] for name in expected}


def _is_quantized(tensor: TensorInfo) -> bool:
    """Whether it is a matrix whose scales are in its blocks, or have been joined with it."""
    storage = STORAGES.get(tensor.dtype)
    return bool(storage and len(tensor.shape) == 2 and (tensor.scales or not storage.scale_dtypes))


def _rope(config: DecoderConfig) -> Shapes:
    for layer in config.stack.layers:
        if isinstance(layer.mixer, AttentionConfig) and layer.mixer.rotary.reads_divisors:
            return {ROPE_DIVISORS: (layer.mixer.rotary.size // 2,)}
    return {}


def _vocabulary(config: DecoderConfig, own: OwnVocabulary) -> Shapes:
    shapes: Shapes = {}
    if own.embedding:
        shapes[OWN_EMBEDDING] = (config.vocab_size, config.hidden_size)
    if own.head:
        shapes[LM_HEAD] = (own.reduced_size or config.vocab_size, config.hidden_size)
    if own.reduced_size:
        shapes[D2T] = (own.reduced_size,)
    return shapes


def _dflash(config: DecoderConfig, dflash: DFlashConfig) -> Shapes:
    hidden, rank = config.hidden_size, dflash.markov_rank
    shapes = linear("fc", hidden, dflash.tap_count * hidden) | norms(hidden, "hidden_norm")
    if dflash.mask_embedding:
        shapes[MASK_EMBEDDING] = (hidden,)
    if rank:
        outputs = dflash.vocabulary.reduced_size or config.vocab_size
        shapes["markov_head.markov_w1.weight"] = (config.vocab_size, rank)
        shapes["markov_head.markov_w2.weight"] = (outputs, rank)
    if dflash.confidence_head:
        inputs = hidden + rank if dflash.confidence_reads_markov else hidden
        shapes |= linear("confidence_head.proj", 1, inputs, bias=not dflash.raw_confidence)
    return shapes


def _dflash2(config: DecoderConfig, dflash: DFlashConfig) -> Shapes:
    hidden = config.hidden_size
    shapes: Shapes = {}
    if convolution := dflash.convolution:
        size, groups = convolution.kernel_size, hidden // convolution.group_size
        for layer in range(config.num_hidden_layers):
            for name in (f"layers.{layer}.attention_conv", f"layers.{layer}.mlp_conv"):
                shapes[f"{name}.base_kernel.weight"] = (2, size, hidden)
                shapes[f"{name}.kernel_projection.weight"] = (2 * size * groups, hidden)
    if selector := dflash.selector:
        codebook = (config.vocab_size, selector.rank)
        shapes["candidate_selector.hidden_projection.weight"] = (selector.rank, hidden)
        shapes["candidate_selector.predecessor_codebook.weight"] = codebook
        shapes["candidate_selector.successor_codebook.weight"] = codebook
    return shapes


def _eagle3(config: DecoderConfig, eagle: Eagle3Config, plain: Shapes) -> Shapes:
    hidden, tapped = config.hidden_size, eagle.target_hidden_size
    shapes = linear("fc", hidden, eagle.tap_count * tapped) | norms(hidden, "layers.0.hidden_norm")
    for projection in "qkv":
        name = f"layers.0.self_attn.{projection}_proj.weight"
        shapes[name] = (plain[name][0], 2 * hidden)
    if eagle.norm_before_fc:
        shapes["input_norm.weight"] = (eagle.tap_count * tapped,)
    if eagle.fc_norm:
        shapes |= {f"fc_norm.{tap}.weight": (tapped,) for tap in range(eagle.tap_count)}
    return shapes


def split_experts(name: str, tensor: TensorInfo) -> Tensors:
    fused = _FUSED_EXPERTS.fullmatch(name)
    if not fused or len(tensor.shape) != 3:
        return {name: tensor}
    module, matrix, suffix = fused.groups("")
    kinds = ("gate_proj", "up_proj") if matrix == "gate_up_proj" else (matrix,)
    experts, rows, columns = tensor.shape
    if rows % len(kinds):
        raise SetupError(f"{tensor.stored_as} has {rows} rows an expert, which cannot be halved")
    piece = replace(tensor, shape=(rows // len(kinds), columns))
    names = [
        f"{module}.{index}.{kind}.weight{suffix}" for index in range(experts) for kind in kinds
    ]
    return {
        own: replace(piece, offset=tensor.offset + place * size_in_file(piece.dtype, piece.shape))
        for place, own in enumerate(names)
    }


def first_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
