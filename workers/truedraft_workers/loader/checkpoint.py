"""Opens a hub id, folder or GGUF file as a `Checkpoint`.

Whatever would change the model's mathematics and is not implemented is refused by name.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from truedraft_workers.config.checkpoint import (
    Checkpoint,
    DecoderConfig,
    GenerationConfig,
    Tensors,
)
from truedraft_workers.config.drafter import (
    DFlashConfig,
    DrafterConfig,
)
from truedraft_workers.loader.architectures import refuse_backbone, unsupported_architecture
from truedraft_workers.loader.drafter_config import parse_drafter
from truedraft_workers.loader.drafter_tensors import (
    MASK_EMBEDDING_FILE,
    split_off_mtp,
    take_drafter,
)
from truedraft_workers.loader.filenames import (
    CONFIG_FILE,
    GENERATION_FILE,
    OPTIONAL_TOKENIZER_FILES,
    TOKENIZER_FILE,
)
from truedraft_workers.loader.generation_config import read_generation
from truedraft_workers.loader.gguf.header import Header
from truedraft_workers.loader.gguf.model import translate
from truedraft_workers.loader.gguf.tokenizer import read_text_settings
from truedraft_workers.loader.gguf_parts import GgufFiles
from truedraft_workers.loader.hub import (
    ADAPTER_CONFIG_FILE,
    HubSource,
    Source,
    find_weight_files,
    has_weights,
)
from truedraft_workers.loader.lora import Lora, open_lora, with_lora
from truedraft_workers.loader.mmproj_files import is_mmproj_on_hub, with_mmproj
from truedraft_workers.loader.outline import NO_FILE, outline_from_config
from truedraft_workers.loader.pairs import check_pair
from truedraft_workers.loader.quantization_config import parse_quantization
from truedraft_workers.loader.quantized_tensors import (
    join_scales,
    without_zero_biases,
)
from truedraft_workers.loader.safetensors_preview import preview_safetensors
from truedraft_workers.loader.shapes import (
    EMBEDDING,
    LM_HEAD,
    check_tensors,
    model_shapes,
    rename_model_tensors,
)
from truedraft_workers.loader.sources import find_adapter, find_source
from truedraft_workers.loader.vision import (
    TEXT_ONLY,
    fetch_processor_files,
    text_only,
    with_tower,
)
from truedraft_workers.loader.weight_files import (
    NotDownloadedError,
    has_values,
    index_tensors,
    same_values,
    total_bytes,
)
from truedraft_workers.models.base import family_name
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.registry import FAMILIES
from truedraft_workers.models.rope import for_context
from truedraft_workers.utils.startup import Progress, SetupError, no_progress

ANY_CONTEXT = 1
"""The `needed_context` of a caller that has no wish of its own."""
_OUTER_KEYS = ("architectures", "model_type")
_TIED = "tie_word_embeddings"
_MODELOPT_FILE = "hf_quant_config.json"


class _Wanted(NamedTuple):
    context: int | None
    mmproj: str | None


def parse_config(
    config: Fields, tensors: Collection[str] = ()
) -> tuple[DecoderConfig, DrafterConfig | None]:
    """Takes the names of the tensors too, since some drafters have an ordinary model's config."""
    if drafter := parse_drafter(config, tensors):
        if quantization := parse_quantization(config):
            method = quantization.method.upper()
            raise SetupError(f"{method} quantized drafters (quantization_config) are not supported")
        return drafter

    parse_quantization(config)
    # FSDP renames the class of a model that it has sharded.
    architectures = [name.removeprefix("FSDP") for name in config.texts("architectures")]
    family = FAMILIES.get(family_name(config))
    if family is None or (architectures and set(family.architectures).isdisjoint(architectures)):
        raise unsupported_architecture(config, FAMILIES)
    if not config.flag("is_causal", default=True):
        raise SetupError("bidirectional attention (is_causal: false) is not supported")
    return family.parse(config), None


def open_checkpoint(
    name: str,
    revision: str | None = None,
    progress: Progress = no_progress,
    as_drafter: bool = False,
    lora: Lora | None = None,
    needed_context: int | None = None,
    mmproj: str | None = None,
) -> Checkpoint:
    """Downloads what is not on disk yet. Raises `SetupError` for what cannot be served.

    `as_drafter` prefers a drafter's file, where a name stands for several GGUF files.
    `needed_context` chooses LongRoPE's factors, and is by default all that the model supports.
    `mmproj` is the option. A drafter gets no vision tower.
    """
    wanted = _Wanted(needed_context, TEXT_ONLY if as_drafter else mmproj)
    source = _find(name, revision, as_drafter, lora)
    if isinstance(source, GgufFiles) or lora:
        # What cannot be served fails before the long download.
        _adapted_outline(name, source, wanted, lora)
    return _in_full(name, source, wanted, lora, progress)


def _in_full(
    name: str, source: Source | GgufFiles, wanted: _Wanted, lora: Lora | None, progress: Progress
) -> Checkpoint:
    with _errors_naming(name):
        if isinstance(source, GgufFiles):
            base = _from_gguf(name, source, source.open(progress), wanted, progress)
        else:
            base = _open(name, source, progress, wanted)
    return _adapted(base, lora)


def open_adapter(
    name: str | None, revision: str | None = None, progress: Progress = no_progress
) -> Lora | None:
    """Opens what `--lora` and `--lora-revision` name, if anything."""
    if name is None:
        if revision is not None:
            raise SetupError("--lora-revision needs an adapter; name one with --lora")
        return None
    if not name.strip():
        raise SetupError("--lora is empty; give a hub id or a folder")
    with _errors_naming(f"--lora {name}"):
        return open_lora(name, find_adapter(name, revision), progress)


def _adapted(base: Checkpoint, lora: Lora | None) -> Checkpoint:
    if lora is None:
        return base
    check_pair(base, None)
    with _errors_naming(f"--lora {lora.name} does not fit {base.name}"):
        return with_lora(base, lora)


def _find(
    name: str, revision: str | None, as_drafter: bool, lora: Lora | None
) -> Source | GgufFiles:
    if not name.strip():
        raise SetupError("the model's name is empty; give a hub id, a folder or a GGUF file")
    with _errors_naming(name):
        source = find_source(name, revision, as_drafter)
        if not isinstance(source, GgufFiles):
            _refuse_stray_adapter(name, source, as_drafter, lora)
    return source


def _refuse_stray_adapter(name: str, source: Source, as_drafter: bool, lora: Lora | None) -> None:
    """transformers would apply an adapter that lies there, so the weights alone are wrong."""
    if not (filename := source.adapter_file()):
        return
    base, remedy = name, ", or remove its files to serve the weights beside it alone"
    if not has_weights(source.folder, source.has):
        path = source.fetch(ADAPTER_CONFIG_FILE)
        named = path and Fields.read(path).text("base_model_name_or_path", "")
        base, remedy = named or "ITS_BASE_MODEL", ""
    elif lora and lora.folder == source.folder:
        return
    advice = f"give --model {base} --lora {name}{remedy}"
    if as_drafter:
        advice = (
            "a drafter takes none, so merge it with PEFT's merge_and_unload() into a new folder"
        )
    raise SetupError(f"it holds a LoRA or other PEFT adapter ({filename}); {advice}")


@contextmanager
def _errors_naming(name: str) -> Iterator[None]:
    try:
        yield
    except (SetupError, OSError) as error:
        raise SetupError(" ".join(f"{name}: {error}".splitlines())) from error


def _read_config(folder: Path) -> Fields:
    """Reads `config.json`. In a multimodal checkpoint, `text_config` overrides the outer keys."""
    outer = Fields.read(folder / CONFIG_FILE)
    if "text_config" not in outer:
        return outer
    text = outer.section("text_config")
    # If neither says, the family has a default.
    tied = {_TIED: True} if outer.flag(_TIED) or text.flag(_TIED) else {}
    own = {
        key: value for key, value in text.values.items() if key in text and key not in _OUTER_KEYS
    }
    return Fields(outer.filename, {**outer.values, **own, **tied})


def _config_for(source: Source, wanted: _Wanted) -> Fields:
    if wanted.mmproj not in (None, TEXT_ONLY):
        raise SetupError(
            f"--mmproj {wanted.mmproj} needs a GGUF model; this has its own tower or none"
        )
    fields = for_context(_read_config(source.folder), wanted.context)
    if wanted.mmproj is None:
        fetch_processor_files(source, fields)
    return fields


def _with_modelopt(fields: Fields, source: Source, tensors: Tensors) -> Fields:
    """Older releases of NVIDIA's ModelOpt keep the quantization's settings in a file apart."""
    has_codes = any(tensor.dtype == "F8_E4M3" for tensor in tensors.values())
    if not has_codes or parse_quantization(fields) or not (path := source.fetch(_MODELOPT_FILE)):
        return fields
    settings = {**Fields.read(path).section("quantization").values, "quant_method": "modelopt"}
    return replace(fields, values={**fields.values, "quantization_config": settings})


def _open(
    name: str,
    source: Source,
    progress: Progress,
    wanted: _Wanted,
    preview: Callable[[Path], Tensors] | None = None,
) -> Checkpoint:
    """With a `preview` of the weight files, it makes an outline and leaves them on the hub."""
    fields = _config_for(source, wanted)
    config, drafter = parse_config(fields)
    weight_files = find_weight_files(source, fields)

    # Weights come last. A bad checkpoint then fails before the long download, and a cache that
    # has the weights also has each optional file that exists.
    generation = mask_file = None
    if isinstance(drafter, DFlashConfig):
        mask_file = source.fetch(MASK_EMBEDDING_FILE)
    elif not drafter and not _may_be_a_drafter(source, config):
        generation = _fetch_text_files(source, fields, config)
    paths = [Path(each) if preview else source.require(each, progress) for each in weight_files]
    tensors = index_tensors(paths, preview)
    fields = _with_modelopt(fields, source, tensors)

    config, drafter = parse_config(fields, tensors)
    if drafter:
        return _drafter(name, source.folder, config, drafter, tensors, mask_file)
    generation = generation or _fetch_text_files(source, fields, config)
    own = rename_model_tensors(tensors, FAMILIES[config.model_type])
    refuse_backbone(own)
    model = _model(Checkpoint(name, source.folder, config, own, 0, generation), fields)
    return text_only(model) if wanted.mmproj else with_tower(model, fields, tensors)


def _from_gguf(
    name: str, files: GgufFiles, header: Header, wanted: _Wanted, progress: Progress | None
) -> Checkpoint:
    """A model's `folder` is one in the cache, with the tokenizer's files.

    Without `progress`, it makes an outline of whatever is still on the hub.
    """
    fields, tensors = translate(header.metadata, header.tensors, wanted.context)
    if files.needs_download:
        tensors = {key: replace(t, file=NO_FILE, stored_as="") for key, t in tensors.items()}
    config, drafter = parse_config(fields, tensors)
    if drafter:
        return _drafter(name, files.folder, config, drafter, tensors, None)
    folder, generation = read_text_settings(fields.filename, header.metadata, config.vocab_size)
    model = _model(Checkpoint(name, folder, config, tensors, 0, generation), fields)
    return with_mmproj(model, files, header.metadata, wanted.mmproj, progress)


def _drafter(
    name: str,
    folder: Path,
    config: DecoderConfig,
    drafter: DrafterConfig,
    tensors: Tensors,
    mask_file: Path | None,
) -> Checkpoint:
    drafter, tensors = take_drafter(config, drafter, tensors, mask_file)
    return Checkpoint(name, folder, config, tensors, total_bytes(tensors), drafter=drafter)


def _model(stored: Checkpoint, fields: Fields) -> Checkpoint:
    """Checks the tensors, which go by our names, and splits off any MTP head."""
    unused = stored.config.stack.unused_modules("model.")
    used = {name: each for name, each in stored.tensors.items() if not name.startswith(unused)}
    config, tensors = _without_copied_head(
        stored.config, join_scales(used, fields), fields.flag(_TIED)
    )
    model = split_off_mtp(replace(stored, config=config, tensors=tensors), fields)
    shapes = model_shapes(config)
    tensors = without_zero_biases(model.tensors, shapes)
    check_tensors(tensors, shapes)
    return replace(model, tensors=tensors, weight_bytes=total_bytes(tensors))


def _may_be_a_drafter(source: Source, config: DecoderConfig) -> bool:
    """EAGLE-3 can have the config of a model with one layer, and comes without a tokenizer."""
    return config.num_hidden_layers == 1 and not source.has(TOKENIZER_FILE)


def _fetch_text_files(source: Source, fields: Fields, config: DecoderConfig) -> GenerationConfig:
    source.require(TOKENIZER_FILE)
    prompt_files = FAMILIES[config.model_type].prompt_files
    for filename in (*OPTIONAL_TOKENIZER_FILES, GENERATION_FILE, *prompt_files):
        source.fetch(filename)
    return read_generation(source.folder, fields, config.vocab_size)


def _without_copied_head(
    config: DecoderConfig, tensors: Tensors, says_tied: bool
) -> tuple[DecoderConfig, Tensors]:
    """As in transformers, a stored head that differs from the embedding overrules the config."""
    if not config.tie_word_embeddings or LM_HEAD not in tensors:
        return config, tensors
    # Of two tied names, safetensors' `save_model` keeps the first in the alphabet: the head's.
    head = tensors[LM_HEAD]
    if EMBEDDING not in tensors or (
        same_values(head, tensors[EMBEDDING]) if has_values(head) else says_tied
    ):
        others = {name: info for name, info in tensors.items() if name != LM_HEAD}
        return config, {EMBEDDING: head} | others
    return replace(config, tie_word_embeddings=False), tensors


def outline_checkpoint(
    name: str,
    revision: str | None,
    progress: Progress = no_progress,
    as_drafter: bool = False,
    lora: Lora | None = None,
    needed_context: int | None = None,
    mmproj: str | None = None,
) -> Checkpoint:
    """A checkpoint as far as planning needs it, without downloading its weights.

    If they are on disk, it is opened in full. Otherwise its tensors are listed by the headers of
    its files, or failing that inferred from its config.
    """
    wanted = _Wanted(needed_context, TEXT_ONLY if as_drafter else mmproj)
    source = _find(name, revision, as_drafter, lora)
    outline = _adapted_outline(name, source, wanted, lora)
    return outline or _in_full(name, source, wanted, lora, progress)


def is_outline(checkpoint: Checkpoint) -> bool:
    parts = [checkpoint, checkpoint.tower] if checkpoint.vision else [checkpoint]
    return not all(has_values(tensor) for each in parts for tensor in each.tensors.values())


def _adapted_outline(
    name: str, source: Source | GgufFiles, wanted: _Wanted, lora: Lora | None
) -> Checkpoint | None:
    with _errors_naming(name):
        outline = _outline(name, source, wanted)
    return outline and _adapted(outline, lora)


def _outline(name: str, source: Source | GgufFiles, wanted: _Wanted) -> Checkpoint | None:
    if isinstance(source, GgufFiles):
        if not (source.needs_download or is_mmproj_on_hub(source, wanted.mmproj)):
            return None
        outline = _from_gguf(name, source, source.preview(), wanted, None)
        return outline if is_outline(outline) else None
    if not isinstance(source, HubSource):
        return None
    fields = _config_for(source, wanted)
    config, drafter = parse_config(fields)
    weight_files = find_weight_files(source, fields)
    if all((source.folder / file).is_file() for file in weight_files):
        return None
    if preview := preview_safetensors(source, weight_files):
        with suppress(NotDownloadedError):
            return _open(name, source, no_progress, wanted, preview)
    generation = GenerationConfig()
    if not drafter:
        if _may_be_a_drafter(source, config):
            return None
        generation = _fetch_text_files(source, fields, config)
    outline = outline_from_config(name, source.folder, fields, config, drafter)
    return replace(text_only(outline) if wanted.mmproj else outline, generation=generation)
