"""From a hub id or a folder to a checked `Checkpoint`."""

import os
from dataclasses import replace
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from truedraft_workers.checkpoint.coded import with_scales
from truedraft_workers.checkpoint.config import parse_config, read_config
from truedraft_workers.checkpoint.drafter_tensors import MASK_EMBEDDING_FILE, take_drafter
from truedraft_workers.checkpoint.drafter_types import DFlashConfig
from truedraft_workers.checkpoint.families import FAMILIES
from truedraft_workers.checkpoint.fields import Fields
from truedraft_workers.checkpoint.generation import GENERATION_FILE, read_generation
from truedraft_workers.checkpoint.hub import HubSource
from truedraft_workers.checkpoint.mtp import split_off_mtp
from truedraft_workers.checkpoint.names import under_our_names
from truedraft_workers.checkpoint.shapes import EMBEDDING, LM_HEAD, model_shapes
from truedraft_workers.checkpoint.source import (
    CONFIG_FILE,
    GGUF_REFUSAL,
    OPTIONAL_TOKENIZER_FILES,
    TOKENIZER_FILE,
    FolderSource,
    Source,
)
from truedraft_workers.checkpoint.tensors import (
    Tensors,
    check_tensors,
    index_tensors,
    same_values,
    total_bytes,
)
from truedraft_workers.checkpoint.types import Checkpoint, DecoderConfig, GenerationConfig
from truedraft_workers.errors import SetupError
from truedraft_workers.progress import Progress, no_progress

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
