"""Checks a drafter's tensors and renames them, in its own files or among those of its target."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from truedraft_workers.config.checkpoint import Checkpoint, DecoderConfig, TensorInfo, Tensors
from truedraft_workers.config.drafter import (
    KIND_NAMES,
    DFlashConfig,
    DrafterConfig,
    OwnVocabulary,
)
from truedraft_workers.loader.shapes import (
    D2T,
    EMBEDDING,
    LM_HEAD,
    MASK_EMBEDDING,
    OWN_EMBEDDING,
    T2D,
    check_and_rename,
    check_tensors,
    drafter_shapes,
)
from truedraft_workers.loader.weight_files import (
    index_tensors,
    read_pieces,
    same_values,
    total_bytes,
)
from truedraft_workers.models.base import StoredDrafter, with_prefix
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.registry import FAMILIES
from truedraft_workers.utils.startup import SetupError

MASK_EMBEDDING_FILE = "mask_embedding.pt"

_UNUSED = ("verifier_norm.", "verifier_lm_head.", "masked_embedding.")
"""They serve only in training, or to find the best token from a part of the LM head."""
# If any tensor's name starts with a key, the checkpoint uses these prefixes in place of ours.
_PREFIXES = {
    "midlayer.": {"layers.0.": "midlayer."},
    "encoder.": {"fc.": "encoder.fc.", "hidden_norm.": "encoder.output_norm_enc."},
}
_WITHOUT_SUFFIX = ("base_kernel.weight", "_codebook.weight")
_INTEGERS = {"I64": "<i8", "I32": "<i4", "BOOL": "u1", "U8": "u1"}
_MTP_TENSORS = ("enorm.weight", "hnorm.weight", "eh_proj.weight")
"""Only an MTP head has these tensors."""
_MAX_MTP_HEADS = 64


def take_drafter(
    config: DecoderConfig, drafter: DrafterConfig, stored: Tensors, mask_file: Path | None
) -> tuple[DrafterConfig, Tensors]:
    """Also completes the config with the embedding, LM head and mask vector that are stored."""
    weights = {name: info for name, info in stored.items() if not name.startswith(_UNUSED)}
    reduced_size = drafter.vocabulary.reduced_size
    if not reduced_size and D2T in weights and weights[D2T].shape < (config.vocab_size,):
        reduced_size = max(weights[D2T].shape, default=None)
    head = LM_HEAD in weights or bool(reduced_size)
    own = OwnVocabulary(OWN_EMBEDDING in weights, head, reduced_size)
    drafter = replace(drafter, vocabulary=own)
    if mask_file and isinstance(drafter, DFlashConfig):
        drafter = replace(drafter, mask_embedding=True)
        weights[MASK_EMBEDDING] = _mask_embedding(mask_file, config.hidden_size)

    maps = {name: weights.pop(name) for name in (D2T, T2D) if name in weights}
    if reduced_size and D2T in maps:
        weights[D2T] = maps[D2T]
    tensors = check_and_rename(
        weights, drafter_shapes(config, drafter), partial(_published, stored)
    )
    _check_maps(maps, reduced_size or config.vocab_size, config.vocab_size)
    return drafter, tensors


def without_copies(draft: Checkpoint, target: Checkpoint) -> Checkpoint:
    """Drops an embedding or LM head that equals the target's, which the drafter then shares."""
    if draft.drafter is None:
        return draft
    target_head = EMBEDDING if target.config.tie_word_embeddings else LM_HEAD
    tensors = dict(draft.tensors)
    for own, original in ((OWN_EMBEDDING, EMBEDDING), (LM_HEAD, target_head)):
        both = own in tensors and original in target.tensors
        if both and same_values(tensors[own], target.tensors[original]):
            del tensors[own]
    vocabulary = replace(
        draft.drafter.vocabulary, embedding=OWN_EMBEDDING in tensors, head=LM_HEAD in tensors
    )
    drafter = replace(draft.drafter, vocabulary=vocabulary)
    return replace(draft, tensors=tensors, weight_bytes=total_bytes(tensors), drafter=drafter)


def _published(stored: Tensors, name: str) -> str:
    """The name under which a drafter's own files hold one of our tensors."""
    for mark, prefixes in _PREFIXES.items():
        if name.startswith(tuple(prefixes)) and any(other.startswith(mark) for other in stored):
            return with_prefix(prefixes, name)
    if name.endswith(_WITHOUT_SUFFIX) and name not in stored:
        return name.removesuffix(".weight")
    return name


def _mask_embedding(file: Path, hidden_size: int) -> TensorInfo:
    tensors = index_tensors([file])
    found = tensors.get("embedding") or (
        next(iter(tensors.values())) if len(tensors) == 1 else None
    )
    if found is None:
        raise SetupError(f"{file.name} has no tensor called embedding")
    if found.shape not in ((hidden_size,), (1, hidden_size)):
        raise SetupError(
            f"{file.name} has shape {list(found.shape)}, but config.json calls for [{hidden_size}]"
        )
    return replace(found, shape=(hidden_size,))


def _check_maps(maps: Tensors, outputs: int, vocab_size: int) -> None:
    """Checks `d2t` and `t2d`. Every trainer sorts the ids, so any other order is a mistake."""
    shapes = {D2T: (outputs,), T2D: (vocab_size,)}
    check_tensors(maps, {name: shapes[name] for name in maps})
    if all(each.file == Path() for each in maps.values()):  # An outline has no values.
        return
    ids = np.arange(outputs)
    if D2T in maps:
        ids = _integers(maps[D2T]) + (0 if maps[D2T].converted_values == "ids" else ids)
    if len(outside := np.flatnonzero((ids < 0) | (ids >= vocab_size))):
        raise SetupError(
            f"{D2T} maps output {outside[0]} to id {ids[outside[0]]}, outside the vocabulary of "
            f"{vocab_size}; it must hold each id minus its index"
        )
    if len(falls := np.flatnonzero(np.diff(ids) <= 0)):
        raise SetupError(f"{D2T} repeats an id or is out of order at output {falls[0] + 1}")
    if T2D in maps and not np.array_equal(np.flatnonzero(_integers(maps[T2D])), ids):
        raise SetupError(f"{T2D} does not mark exactly the ids that {D2T} maps to")


def _integers(tensor: TensorInfo) -> NDArray[np.int64]:
    return np.frombuffer(b"".join(read_pieces(tensor)), _INTEGERS[tensor.dtype]).astype(np.int64)


def split_off_mtp(model: Checkpoint, fields: Fields) -> Checkpoint:
    """Checks every MTP head, and keeps the first, which is run again for each draft token.

    A config may count heads that are not there, since transformers saves a model without them.
    """
    stored = _stored_drafters(fields, model.config, model.tensors)
    heads = [_stored_checkpoint(model, each) for each in stored]
    taken = tuple(prefix for each in stored for prefix in each.prefixes.values())
    rest = {name: info for name, info in model.tensors.items() if not name.startswith(taken)}
    return replace(model, tensors=rest, mtp_head=without_copies(heads[0], model) if heads else None)


def declared_drafter(fields: Fields, config: DecoderConfig) -> StoredDrafter | None:
    """The drafter that the model's files should hold, going by the config alone."""
    family = FAMILIES[config.model_type]
    if family.other_drafter and (other := family.other_drafter(fields, config, ())):
        return other
    layouts = (
        each
        for each in family.mtp_layouts
        if fields.integer(each.count_key, each.default_count, minimum=0)
    )
    return next((layout.drafter(fields, config) for layout in layouts), None)


def head_name(model_name: str, stored: StoredDrafter) -> str:
    return f"{model_name} ({KIND_NAMES[stored.drafter.kind].split(maxsplit=1)[1]})"


def _stored_drafters(
    fields: Fields, config: DecoderConfig, tensors: Collection[str]
) -> list[StoredDrafter]:
    family = FAMILIES[config.model_type]
    if family.other_drafter and (other := family.other_drafter(fields, config, tensors)):
        return [other]
    for layout in family.mtp_layouts:
        first = layout.drafter(fields, config).prefixes
        if any(with_prefix(first, mark) in tensors for mark in _MTP_TENSORS):
            count = fields.integer(layout.count_key, 1, minimum=0, maximum=_MAX_MTP_HEADS)
            return [layout.drafter(fields, config, head) for head in range(count)]
    return []


def _stored_checkpoint(model: Checkpoint, stored: StoredDrafter) -> Checkpoint:
    prefixes, starts = stored.prefixes, tuple(stored.prefixes.values())
    own: Tensors = {name: info for name, info in model.tensors.items() if name.startswith(starts)}
    embedding, head = (with_prefix(prefixes, name) in own for name in (OWN_EMBEDDING, LM_HEAD))
    drafter = replace(stored.drafter, vocabulary=OwnVocabulary(embedding, head))
    shapes = drafter_shapes(stored.config, drafter)
    tensors = check_and_rename(own, shapes, partial(with_prefix, prefixes))
    name = head_name(model.name, stored)
    return Checkpoint(
        name, model.folder, stored.config, tensors, total_bytes(tensors), drafter=drafter
    )
