"""From a hub id or a folder to a checked `Checkpoint`.

Reads `config.json`, and refuses by name whatever would change the mathematics.

A checkpoint as far as planning needs it, without downloading its weights.

Whether a checkpoint can be served, and whether a drafter fits it.
"""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from truedraft_workers.config.checkpoint import (
    Checkpoint,
    DecoderConfig,
    GenerationConfig,
    Scales,
    TensorInfo,
)
from truedraft_workers.config.drafter import (
    KIND_NAMES,
    DFlashConfig,
    DrafterConfig,
    Eagle3Config,
    MtpConfig,
)
from truedraft_workers.loader.drafter_config import parse_drafter
from truedraft_workers.loader.drafter_tensors import (
    MASK_EMBEDDING_FILE,
    declared_drafter,
    head_name,
    split_off_mtp,
    take_drafter,
)
from truedraft_workers.loader.generation_config import GENERATION_FILE, read_generation
from truedraft_workers.loader.hub import (
    CONFIG_FILE,
    GGUF_REFUSAL,
    OPTIONAL_TOKENIZER_FILES,
    TOKENIZER_FILE,
    FolderSource,
    HubSource,
    Source,
)
from truedraft_workers.loader.shapes import EMBEDDING, LM_HEAD, drafter_shapes, model_shapes
from truedraft_workers.loader.tokenizer import read_tokenizer
from truedraft_workers.loader.weight_files import (
    FP8,
    MXFP4,
    Tensors,
    check_tensors,
    index_tensors,
    same_values,
    total_bytes,
    under_our_names,
)
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.registry import FAMILIES
from truedraft_workers.quantization.formats import MXFP4_BLOCK, blocks_in, fp8_block, with_scales
from truedraft_workers.utils.startup import Progress, SetupError, no_progress

_OUTER = ("architectures", "model_type")


def parse_config(
    config: Fields, tensors: Collection[str] = ()
) -> tuple[DecoderConfig, DrafterConfig | None]:
    """Some drafters have the config of an ordinary model, and only their tensors' names tell."""
    if drafter := parse_drafter(config, tensors):
        if fp8_block(config):
            raise SetupError("FP8 quantized drafters (quantization_config) are not supported")
        return drafter

    fp8_block(config)
    # FSDP renames the class of a model that it has sharded.
    architectures = [name.removeprefix("FSDP") for name in config.texts("architectures")]
    model_type = config.text("model_type")
    family = FAMILIES.get(model_type.removesuffix("_text"))
    if family is None or (architectures and set(family.architectures).isdisjoint(architectures)):
        found = f"architecture {architectures[0]}" if architectures else "this architecture"
        supported = ", ".join(known.architectures[0] for known in FAMILIES.values())
        raise SetupError(f"{found} (model_type {model_type}) is not supported; use {supported}")
    if not config.flag("is_causal", default=True):
        raise SetupError("bidirectional attention (is_causal: false) is not supported")
    return family.parse(config), None


def read_config(folder: Path) -> Fields:
    """A multimodal checkpoint's settings for its text model go over the outer ones."""
    outer = Fields.read(folder / CONFIG_FILE)
    if "text_config" not in outer:
        return outer
    text = outer.section("text_config")
    tied = outer.flag("tie_word_embeddings") or text.flag("tie_word_embeddings")
    own = {key: value for key, value in text.values.items() if key in text and key not in _OUTER}
    return Fields(outer.filename, {**outer.values, **own, "tie_word_embeddings": tied})


_INDEX = ".index.json"
_WEIGHTS_FILES = (
    "model.safetensors",
    f"model.safetensors{_INDEX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{_INDEX}",
)


def open_checkpoint(
    name: str, revision: str | None = None, progress: Progress = no_progress
) -> Checkpoint:
    """Downloads what is not on disk yet. Raises `SetupError` for what cannot be served."""
    if not name.strip():
        raise SetupError("the model's name is empty; give a hub id or a folder")
    try:
        return _open(name, find_source(name, revision), progress)
    except (SetupError, OSError) as error:
        raise SetupError(" ".join(f"{name}: {error}".splitlines())) from error


def find_source(name: str, revision: str | None) -> Source:
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        if revision is not None:
            raise SetupError(f"this is a folder, and a revision ({revision}) needs a hub id")
        return FolderSource(path)
    if name.lower().endswith(".gguf") or "gguf:" in name.lower():
        raise SetupError(GGUF_REFUSAL)
    if path.exists():
        raise SetupError(f"this is a file; give the folder that holds {CONFIG_FILE}")
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise SetupError("no such folder, and not a hub id of the form owner/name") from error
    return HubSource(name, revision)


def _open(name: str, source: Source, progress: Progress) -> Checkpoint:
    fields = read_config(source.folder)
    config, drafter = parse_config(fields)
    weight_files = find_weight_files(source, fields)

    # Weights come last. A bad checkpoint then fails before the long download, and a cache that
    # has the weights also has each optional file that exists.
    generation = mask_file = None
    if isinstance(drafter, DFlashConfig):
        mask_file = source.fetch(MASK_EMBEDDING_FILE)
    elif not drafter and not may_be_a_drafter(source, config):
        generation = _fetch_text_files(source, fields, config)
    tensors = index_tensors([source.require(filename, progress) for filename in weight_files])

    config, drafter = parse_config(fields, tensors)
    if drafter:
        drafter, tensors = take_drafter(config, drafter, tensors, mask_file)
        return Checkpoint(
            name, source.folder, config, tensors, total_bytes(tensors), drafter=drafter
        )
    generation = generation or _fetch_text_files(source, fields, config)
    tensors = with_scales(under_our_names(tensors, FAMILIES[config.model_type]), fields)
    config, tensors = _without_copied_head(config, tensors)
    model = split_off_mtp(Checkpoint(name, source.folder, config, tensors, 0, generation), fields)
    check_tensors(model.tensors, model_shapes(config))
    return replace(model, weight_bytes=total_bytes(model.tensors))


def may_be_a_drafter(source: Source, config: DecoderConfig) -> bool:
    """EAGLE-3 can have the config of a model with one layer, and comes without a tokenizer."""
    return config.num_hidden_layers == 1 and not source.has(TOKENIZER_FILE)


def _fetch_text_files(source: Source, fields: Fields, config: DecoderConfig) -> GenerationConfig:
    source.require(TOKENIZER_FILE)
    for filename in (*OPTIONAL_TOKENIZER_FILES, GENERATION_FILE):
        source.fetch(filename)
    return read_generation(source.folder, fields, config.vocab_size)


def _without_copied_head(config: DecoderConfig, tensors: Tensors) -> tuple[DecoderConfig, Tensors]:
    """As in transformers, a stored head that differs from the embedding overrules the config."""
    if not config.tie_word_embeddings or LM_HEAD not in tensors:
        return config, tensors
    # Of two tied names, safetensors' `save_model` keeps the first in the alphabet: the head's.
    if EMBEDDING not in tensors or same_values(tensors[LM_HEAD], tensors[EMBEDDING]):
        others = {name: info for name, info in tensors.items() if name != LM_HEAD}
        return config, {EMBEDDING: tensors[LM_HEAD]} | others
    return replace(config, tie_word_embeddings=False), tensors


def find_weight_files(source: Source, config: Fields) -> list[str]:
    """The first that exist, in the order of transformers."""
    if named := config.text("transformers_weights", ""):
        return _files_of(source, _inside(named, CONFIG_FILE))
    for filename in filter(source.has, _WEIGHTS_FILES):
        if isinstance(source, FolderSource):
            _refuse_if_stale(source, filename)
        return _files_of(source, filename)
    raise source.missing("model.safetensors, pytorch_model.bin or index of either")


def _files_of(source: Source, filename: str) -> list[str]:
    if not filename.endswith(_INDEX):
        return [filename]
    weight_map = Fields.read(source.require(filename)).section("weight_map")
    shards = {weight_map.text(tensor) for tensor in weight_map.values}
    return [_inside(shard, filename) for shard in sorted(shards)]


def _inside(filename: str, named_by: str) -> str:
    if Path(filename).is_absolute() or ".." in Path(filename).parts:
        raise SetupError(f"{named_by} names {filename}, which is outside the checkpoint")
    return filename


def _refuse_if_stale(source: FolderSource, filename: str) -> None:
    """`save_pretrained` writes the config and then the shards, and leaves an old single file."""
    index = f"{filename}{_INDEX}"

    def age(name: str) -> int:
        return -(source.folder / name).stat().st_mtime_ns

    if source.has(index) and age(filename) > age(CONFIG_FILE) >= age(index):
        shards = _files_of(source, index)
        if shards != [filename] and all(map(source.has, shards)):
            raise SetupError(
                f"it seems that {filename} is left from an earlier save, since {CONFIG_FILE} and "
                f"{index} are newer; remove the file or the index, whichever is not meant"
            )


_NO_FILE = Path()


def outline_checkpoint(name: str, revision: str | None) -> Checkpoint:
    """Opens it in full if its weights are on disk. Otherwise the tensors follow from the config."""
    try:
        outline = _outline(name, revision) if name.strip() else None
    except (SetupError, OSError) as error:
        raise SetupError(" ".join(f"{name}: {error}".splitlines())) from error
    return outline or open_checkpoint(name, revision)


def is_outline(checkpoint: Checkpoint) -> bool:
    return any(tensor.file == _NO_FILE for tensor in checkpoint.tensors.values())


def _outline(name: str, revision: str | None) -> Checkpoint | None:
    source = find_source(name, revision)
    if isinstance(source, FolderSource):
        return None
    fields = read_config(source.folder)
    config, drafter = parse_config(fields)
    if all((source.folder / file).is_file() for file in find_weight_files(source, fields)):
        return None
    if not drafter:
        if may_be_a_drafter(source, config):
            return None
        source.require(TOKENIZER_FILE)
        for filename in OPTIONAL_TOKENIZER_FILES:
            source.fetch(filename)
    if isinstance(drafter, Eagle3Config) and drafter.target_hidden_size != config.hidden_size:
        # It could not borrow matrices of another width.
        own = replace(drafter.vocabulary, embedding=True, head=True)
        drafter = replace(drafter, vocabulary=own)
    outline = _from_config(name, source.folder, fields, config, drafter)
    if drafter or not (own_drafter := declared_drafter(fields, config)):
        return outline
    name = head_name(name, own_drafter)
    head = _from_config(name, source.folder, fields, own_drafter.config, own_drafter.drafter)
    return replace(outline, mtp_head=head)


def _from_config(
    name: str, folder: Path, fields: Fields, config: DecoderConfig, drafter: DrafterConfig | None
) -> Checkpoint:
    shapes = drafter_shapes(config, drafter) if drafter else model_shapes(config)
    tensors = {key: _likely_tensor(fields, key, shape) for key, shape in shapes.items()}
    return Checkpoint(name, folder, config, tensors, total_bytes(tensors), drafter=drafter)


def _likely_tensor(fields: Fields, name: str, shape: tuple[int, ...]) -> TensorInfo:
    block = fp8_block(fields)
    if block is None or len(shape) != 2 or "layers." not in name:
        stored = fields.values.get("dtype") or fields.values.get("torch_dtype")
        return TensorInfo(_NO_FILE, "F32" if stored == "float32" else "BF16", shape)
    dtype, scale_dtype = FP8, "F32"
    if ".experts." in name and fields.text("expert_dtype", "") == "fp4":
        dtype, scale_dtype, block = MXFP4, "U8", MXFP4_BLOCK
    scales = TensorInfo(_NO_FILE, scale_dtype, blocks_in(shape, block))
    return TensorInfo(_NO_FILE, dtype, shape, scales=Scales(scales, block))


CANNOT_DRAFT = (
    "a model with recurrent layers cannot draft; use --draft mtp or lookup, or a DFlash drafter"
)


def check_pair(target: Checkpoint, draft: Checkpoint | None) -> None:
    """Context lengths may differ: a drafter only ever changes speed."""
    if target.drafter:
        raise SetupError(
            f"{target.name} is {KIND_NAMES[target.kind]}; give it as --draft, not as --model"
        )
    if draft is None:
        return
    if draft.stack.is_recurrent:
        raise SetupError(f"{draft.name} cannot be a drafter: {CANNOT_DRAFT}")
    misfit = (
        _size_misfit(target.config, draft.config, draft.drafter)
        or _tap_misfit(target.config, draft.drafter)
        if draft.drafter
        else _tokenizer_misfit(target, draft)
    )
    if misfit:
        raise SetupError(f"the drafter {draft.name} does not fit {target.name}: {misfit}")


def _size_misfit(target: DecoderConfig, draft: DecoderConfig, drafter: DrafterConfig) -> str | None:
    tapped = drafter.target_hidden_size if isinstance(drafter, Eagle3Config) else draft.hidden_size
    sizes = [
        ("hidden size", tapped, target.hidden_size),
        ("vocabulary size", draft.vocab_size, target.vocab_size),
    ]
    if not (drafter.vocabulary.embedding and drafter.vocabulary.head):
        sizes.append(("hidden size", draft.hidden_size, target.hidden_size))
    if isinstance(drafter, DFlashConfig):
        sizes.append(("layer count", drafter.num_target_layers or 0, target.num_hidden_layers))
    for what, wanted, found in sizes:
        if wanted and wanted != found:
            return f"it needs a target with {what} {wanted}, not {found}"
    if isinstance(drafter, DFlashConfig) and drafter.mask_token_id >= target.vocab_size:
        return (
            f"its mask token {drafter.mask_token_id} is outside "
            f"the vocabulary of {target.vocab_size}"
        )
    return None


def _tap_misfit(target: DecoderConfig, drafter: DrafterConfig) -> str | None:
    layers = target.num_hidden_layers
    unnormed = isinstance(drafter, Eagle3Config) or (
        isinstance(drafter, DFlashConfig) and drafter.unnormed_taps
    )
    for tap in drafter.taps_in(layers):
        if not (0 <= tap <= layers or isinstance(drafter, MtpConfig)):
            return f"it taps layer {tap - 1}, and the target has layers 0 to {layers - 1}"
        if tap == layers and unnormed:
            return (
                f"it taps the last layer, {tap - 1}, before the final norm, which is not supported"
            )
    return None


def _tokenizer_misfit(target: Checkpoint, draft: Checkpoint) -> str | None:
    """An id that only one side uses is padding to the other, so it is no conflict."""
    target_tokens, draft_tokens = _tokens_by_id(target), _tokens_by_id(draft)
    for token_id in sorted(target_tokens.keys() & draft_tokens.keys()):
        if target_tokens[token_id] != draft_tokens[token_id]:
            return (
                f"their tokenizers differ (id {token_id} is {draft_tokens[token_id]!r} "
                f"to the drafter and {target_tokens[token_id]!r} to the target)"
            )
    return None


def _tokens_by_id(checkpoint: Checkpoint) -> dict[int, str]:
    vocabulary = read_tokenizer(checkpoint.folder).get_vocab()
    return {
        token_id: token
        for token, token_id in vocabulary.items()
        if token_id < checkpoint.config.vocab_size
    }
