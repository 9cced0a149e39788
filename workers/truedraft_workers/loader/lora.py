"""Opens a LoRA adapter from PEFT, and notes in a checkpoint what its tensors must be merged with.

The result is the model that PEFT computes before it merges. No weights are changed here: ranks
merge the rows that they read.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from truedraft_workers.config.checkpoint import (
    Adapter,
    Checkpoint,
    LowRank,
    Merge,
    TensorInfo,
    Tensors,
    Vision,
)
from truedraft_workers.loader.filenames import (
    GENERATION_FILE,
    OPTIONAL_TOKENIZER_FILES,
    TOKENIZER_FILE,
)
from truedraft_workers.loader.generation_config import parse_generation
from truedraft_workers.loader.hub import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILES, Source
from truedraft_workers.loader.image_processing import PROCESSOR_FILES
from truedraft_workers.loader.lora_config import MERGE_IT, LoraConfig, parse_lora
from truedraft_workers.loader.shapes import (
    EMBEDDING,
    LM_HEAD,
    check_tensors,
    first_of,
    is_other_modality,
    model_shapes,
    own_name,
)
from truedraft_workers.loader.tokenizer import end_token_ids, read_tokenizer
from truedraft_workers.loader.vision import with_processor_in, with_transposed
from truedraft_workers.loader.weight_files import index_adapter, same_values, total_bytes
from truedraft_workers.models.base import Family
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.registry import FAMILIES
from truedraft_workers.models.towers import TOWER_OF_STYLE, Tower
from truedraft_workers.quantization.formats import FLOAT_DTYPES
from truedraft_workers.utils.startup import Progress, SetupError

logger = logging.getLogger(__name__)

_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])(?:\.default)?\.weight|embedding_([AB])(?:\.default)?)")
_WRAPPED = re.compile(r"\.(base_layer|original_module|modules_to_save(\.default)?)(?=\.|$)")
_VOCABULARIES = (EMBEDDING, LM_HEAD)
_EXPERTS_LAYOUT_SINCE = (0, 22)
"""Some earlier versions of PEFT swap the inputs and outputs of fused experts."""

_Rename = Callable[[str], str]


@dataclass(frozen=True)
class Lora:
    name: str
    folder: Path
    config: LoraConfig
    tensors: Tensors


def open_lora(name: str, source: Source, progress: Progress) -> Lora:
    config = parse_lora(Fields.read(source.require(ADAPTER_CONFIG_FILE)))
    filename = next(filter(source.has, ADAPTER_WEIGHTS_FILES), None)
    if filename is None:
        raise source.missing(" or ".join(ADAPTER_WEIGHTS_FILES))
    # Weights come last, so a cache that has them also has each optional file that exists.
    for optional in (TOKENIZER_FILE, *OPTIONAL_TOKENIZER_FILES, GENERATION_FILE, *PROCESSOR_FILES):
        source.fetch(optional)
    tensors = index_adapter(source.require(filename, progress))
    if not tensors:
        raise SetupError(f"{filename} has no tensors")
    for tensor in tensors.values():
        if tensor.dtype not in FLOAT_DTYPES:
            supported = ", ".join(FLOAT_DTYPES)
            raise SetupError(
                f"{tensor.stored_as} has dtype {tensor.dtype}; only {supported} are supported"
            )
    return Lora(name, source.folder, config, tensors)


def with_lora(base: Checkpoint, lora: Lora) -> Checkpoint:
    vision = base.vision
    tower = TOWER_OF_STYLE[vision.processing.style] if vision else None
    text = {key: each for key, each in lora.tensors.items() if not is_other_modality(key)}
    images = {key: each for key, each in lora.tensors.items() if tower and tower.own_name(key)}
    if not text and not images:
        raise SetupError(f"it has no tensors for a language model, and {base.why_no_vision}")
    if unused := [key for key in lora.tensors if key not in text and key not in images]:
        logger.warning(
            "%s: %s will not be used, since nothing runs it", lora.name, first_of(unused)
        )
    model = _with_text_lora(base, replace(lora, tensors=text))
    if not (vision and tower):
        return model
    return replace(
        model, vision=_with_tower_lora(vision, tower, replace(lora, tensors=images), base)
    )


def _with_tower_lora(vision: Vision, tower: Tower, lora: Lora, base: Checkpoint) -> Vision:
    def rename(stored: str) -> str:
        return tower.own_name(stored) or stored

    saved = with_transposed(tower, _saved_whole(lora, rename, tied=False))
    tensors = _merged(vision.tensors, saved, lora, rename, base)
    check_tensors(tensors, vision.tower.shapes())
    vision = replace(vision, tensors=tensors, weight_bytes=total_bytes(tensors))
    return with_processor_in(vision, lora.folder)


def _merged(
    before: Tensors, saved: Tensors, lora: Lora, rename: _Rename, base: Checkpoint
) -> Tensors:
    tensors = dict(before)
    for name, tensor in saved.items():
        old = _adaptable(before, name, tensor)
        resizable = 1 if name in _VOCABULARIES else 0
        if tensor.shape[resizable:] != old.shape[resizable:] or 0 in tensor.shape:
            raise _misfit(tensor, old.shape)
        # A vector is widened to fp32 in any case, and a matrix keeps the model's dtype.
        is_rounded = len(old.shape) == 2 and tensor.dtype != old.dtype
        tensors[name] = replace(tensor, merge=Merge(old.dtype)) if is_rounded else tensor

    for name, low_rank in _low_ranks(lora, FAMILIES[base.config.model_type], rename, tensors):
        if name == EMBEDDING and base.stack.normed_embedding:
            raise SetupError(
                "this model normalizes its embedding before PEFT adds to it, so a LoRA on "
                "embed_tokens cannot be merged"
            )
        if (merge := tensors[name].merge) and merge.low_rank:
            raise SetupError(f"{low_rank.a.stored_as} is the second LoRA for {name}")
        tensors[name] = replace(tensors[name], merge=Merge(before[name].dtype, low_rank))
    return tensors


def _with_text_lora(base: Checkpoint, lora: Lora) -> Checkpoint:
    rename = partial(own_name, family=FAMILIES[base.config.model_type])
    unused = base.stack.unused_modules("model.")
    used = {key: each for key, each in lora.tensors.items() if not rename(key).startswith(unused)}
    lora = replace(lora, tensors=used)
    # An adapter can change the embedding and the LM head apart, even if they are tied.
    before = {LM_HEAD: base.tensors[EMBEDDING]} | base.tensors
    saved = _saved_whole(lora, rename, base.config.tie_word_embeddings)
    tensors = _merged(before, saved, lora, rename, base)
    tied = base.config.tie_word_embeddings and _stays_tied(lora.config, tensors, before[LM_HEAD])
    if tied:
        del tensors[LM_HEAD]
    vocab_size = tensors[EMBEDDING].shape[0]
    if not tied and (outputs := tensors[LM_HEAD].shape[0]) != vocab_size:
        raise SetupError(
            f"with it, the embedding has {vocab_size} tokens and the LM head {outputs}; "
            "save it with save_embedding_layers=True"
        )
    config = replace(base.config, tie_word_embeddings=tied, vocab_size=vocab_size)
    check_tensors(tensors, model_shapes(config))
    merged = replace(
        base,
        config=config,
        tensors=tensors,
        weight_bytes=total_bytes(tensors),
        mtp_head=_resized_head(base.mtp_head, vocab_size),
        adapter=Adapter(lora.name, lora.folder, base.folder),
    )
    return _with_text_files(merged, lora.folder)


def _saved_whole(lora: Lora, rename: _Rename, tied: bool) -> Tensors:
    """The tensors that replace the model's: biases, vocabularies and `modules_to_save`."""
    originals: Tensors = {}
    copies: Tensors = {}
    for stored, tensor in lora.tensors.items():
        if not _FACTOR.fullmatch(stored):
            name = _WRAPPED.sub("", stored)
            is_listed = any(f"{each}." in name for each in lora.config.modules_to_save)
            is_copy = ".modules_to_save." in stored or (is_listed and name == stored)
            (copies if is_copy else originals)[rename(name)] = tensor
    if tied and (shared := originals.get(EMBEDDING) or originals.get(LM_HEAD)):
        originals = dict.fromkeys(_VOCABULARIES, shared) | originals
    return originals | copies


def _low_ranks(
    lora: Lora, family: Family, rename: _Rename, tensors: Tensors
) -> Iterator[tuple[str, LowRank]]:
    pairs: dict[str, Tensors] = defaultdict(dict)
    for stored, tensor in lora.tensors.items():
        if factor := _FACTOR.fullmatch(stored):
            pairs[factor[1]][factor[2] or factor[3]] = tensor
    config = lora.config
    for wrapped, pair in pairs.items():
        if len(pair) == 1:
            raise SetupError(f"it lacks lora_{'B' if 'A' in pair else 'A'} for {wrapped}")
        module, a, b = _WRAPPED.sub("", wrapped), pair["A"], pair["B"]
        name = rename(f"{module}.weight")
        if name.endswith(".experts.weight"):
            if family.split_experts:
                raise SetupError(f"a LoRA on this family's experts is not supported; {MERGE_IT}")
            yield from _fused_experts(config, module, name.removesuffix(".weight"), a, b, tensors)
            continue
        shape = _adaptable(tensors, name, a).shape
        if len(shape) != 2:
            raise SetupError(
                f"a LoRA on {module}, which is no matrix, is not supported; {MERGE_IT}"
            )
        if config.targets_parameter(f"{module}.weight"):
            module += ".weight"
        elif not (
            config.target_modules.fullmatch(module) or (config.keeps_tied and name == LM_HEAD)
        ):
            raise SetupError(f"it has a LoRA for {module}, which its target_modules leaves out")
        transposed = "lora_embedding" in a.stored_as
        _check_factors(a, b, config.rank_of(module), *(shape[::-1] if transposed else shape))
        yield name, LowRank(a, b, config.scale_of(module), transposed)


def _fused_experts(
    config: LoraConfig, module: str, own: str, a: TensorInfo, b: TensorInfo, tensors: Tensors
) -> Iterator[tuple[str, LowRank]]:
    """The names of the factors do not say which of the module's parameters they belong to."""
    hidden, inner = _adaptable(tensors, f"{own}.0.down_proj.weight", a).shape
    experts = 1
    while f"{own}.{experts}.down_proj.weight" in tensors:
        experts += 1
    is_down = b.shape[:1] + a.shape[1:] == (hidden, inner)
    outputs, inputs = (hidden, inner) if is_down else (2 * inner, hidden)
    parameter = f"{module}.{'down_proj' if is_down else 'gate_up_proj'}"
    is_plain = b.shape[:1] + a.shape[1:] == (outputs, inputs) and outputs != inputs
    if config.peft_version < _EXPERTS_LAYOUT_SINCE and not is_plain:
        raise SetupError(
            f"{a.stored_as} may be in an older PEFT's layout for fused experts, or for another "
            f"model; {MERGE_IT}"
        )
    _check_factors(a, b, experts * config.rank_of(parameter), outputs, inputs)
    whole = LowRank(a, b, config.scale_of(parameter), experts=experts)
    for expert in range(experts):
        for place, kind in enumerate(("down_proj",) if is_down else ("gate_proj", "up_proj")):
            name = f"{own}.{expert}.{kind}.weight"
            _adaptable(tensors, name, a)
            yield name, replace(whole, expert=expert, first_row=place * inner)


def _adaptable(tensors: Tensors, name: str, by: TensorInfo) -> TensorInfo:
    if name not in tensors:
        raise SetupError(f"{by.stored_as} fits no weights of the model, or is not supported")
    if (tensor := tensors[name]).dtype not in FLOAT_DTYPES or tensor.scales:
        raise SetupError(
            f"it changes {name}, which the model has quantized; give the model in 16 or 32 bits "
            "as --model, and --quantize if you want it smaller after the merge"
        )
    return tensor


def _check_factors(a: TensorInfo, b: TensorInfo, rank: int, outputs: int, inputs: int) -> None:
    for factor, shape in ((a, (rank, inputs)), (b, (outputs, rank))):
        if factor.shape != shape:
            raise _misfit(factor, shape)


def _misfit(tensor: TensorInfo, shape: tuple[int, ...]) -> SetupError:
    return SetupError(
        f"{tensor.stored_as} has shape {list(tensor.shape)}, but the model and "
        f"{ADAPTER_CONFIG_FILE} call for {list(shape)}"
    )


def _stays_tied(config: LoraConfig, tensors: Tensors, original: TensorInfo) -> bool:
    embedding, head = tensors[EMBEDDING], tensors[LM_HEAD]
    if embedding == head or (config.keeps_tied and head == original):
        return True
    return same_values(embedding, head)


def _resized_head(head: Checkpoint | None, vocab_size: int) -> Checkpoint | None:
    """An MTP head with a vocabulary of its own cannot follow the target's to another size."""
    if head is None or head.config.vocab_size == vocab_size:
        return head
    assert head.drafter
    if head.drafter.vocabulary.embedding or head.drafter.vocabulary.head:
        return None
    return replace(head, config=replace(head.config, vocab_size=vocab_size))


def _with_text_files(model: Checkpoint, folder: Path) -> Checkpoint:
    """Prefers the tokenizer and the generation defaults in the adapter's folder."""
    vocab_size, generation = model.config.vocab_size, model.generation
    eos_ids = set(generation.eos_token_ids)
    if (folder / TOKENIZER_FILE).is_file():
        size = read_tokenizer(folder).get_vocab_size()
        if size > vocab_size and size > read_tokenizer(model.folder).get_vocab_size():
            raise SetupError(
                f"its tokenizer has {size} tokens, and the embedding only {vocab_size}; "
                "save it with save_embedding_layers=True"
            )
        model, eos_ids = replace(model, folder=folder), eos_ids | end_token_ids(folder)
    else:
        for filename in OPTIONAL_TOKENIZER_FILES:
            if _content(folder / filename) not in (None, _content(model.folder / filename)):
                raise SetupError(
                    f"it has a {filename} of its own and no {TOKENIZER_FILE}; save the whole "
                    "tokenizer in its folder, or remove that file to use the model's"
                )
    if (folder / GENERATION_FILE).is_file():
        settings = Fields.read(folder / GENERATION_FILE)
        eos_ids.update(settings.ids("eos_token_id"))
        generation = parse_generation(settings, eos_ids, vocab_size)
    generation = replace(
        generation,
        eos_token_ids=frozenset(each for each in eos_ids if each < vocab_size),
        logit_bias=tuple(each for each in generation.logit_bias if each[0] < vocab_size),
    )
    return replace(model, generation=generation)


def _content(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None
