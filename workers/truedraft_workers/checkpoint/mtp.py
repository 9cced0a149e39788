"""Finds the MTP head, or the drafter in its place, among a model's tensors."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from truedraft_workers.checkpoint.drafter_shapes import OWN_EMBEDDING, drafter_shapes
from truedraft_workers.checkpoint.drafter_tensors import without_copies
from truedraft_workers.checkpoint.drafter_types import KIND_NAMES, MtpConfig, OwnVocabulary
from truedraft_workers.checkpoint.families import FAMILIES
from truedraft_workers.checkpoint.families.base import MtpLayout, StoredDrafter
from truedraft_workers.checkpoint.fields import Fields
from truedraft_workers.checkpoint.shapes import LM_HEAD
from truedraft_workers.checkpoint.tensors import Tensors, renamed, total_bytes
from truedraft_workers.checkpoint.types import Checkpoint, DecoderConfig

_MARKS = ("enorm.weight", "hnorm.weight", "eh_proj.weight")
"""No ordinary layer has these."""
_MAX_HEADS = 64


def split_off_mtp(model: Checkpoint, fields: Fields) -> Checkpoint:
    """All heads are checked, and the first is kept: it is chained for further drafts.

    A config may count heads that are not there, since transformers saves a model without them.
    """
    stored = _stored_drafters(fields, model.config, model.tensors)
    heads = [_head(model, each) for each in stored]
    taken = tuple(prefix for each in stored for prefix in each.prefixes.values())
    rest = {name: info for name, info in model.tensors.items() if not name.startswith(taken)}
    return replace(model, tensors=rest, mtp_head=without_copies(heads[0], model) if heads else None)


def declared_drafter(fields: Fields, config: DecoderConfig) -> StoredDrafter | None:
    """The one that the weights should hold, going by the config alone."""
    family = FAMILIES[config.model_type]
    if family.other_drafter and (other := family.other_drafter(fields, config, ())):
        return other
    layouts = (
        each
        for each in family.mtp_layouts
        if fields.integer(each.count_key, each.usual_count, minimum=0)
    )
    return next((_mtp(layout, config, 0) for layout in layouts), None)


def head_name(model_name: str, stored: StoredDrafter) -> str:
    return f"{model_name} ({KIND_NAMES[stored.drafter.kind].split(maxsplit=1)[1]})"


def _stored_drafters(
    fields: Fields, config: DecoderConfig, tensors: Collection[str]
) -> list[StoredDrafter]:
    family = FAMILIES[config.model_type]
    if family.other_drafter and (other := family.other_drafter(fields, config, tensors)):
        return [other]
    for layout in family.mtp_layouts:
        first = _mtp(layout, config, 0).prefixes
        if any(_published(first, mark) in tensors for mark in _MARKS):
            count = fields.integer(layout.count_key, 1, minimum=0, maximum=_MAX_HEADS)
            return [_mtp(layout, config, head) for head in range(count)]
    return []


def _mtp(layout: MtpLayout, config: DecoderConfig, head: int) -> StoredDrafter:
    layer = config.num_hidden_layers + head
    prefixes = {ours: each.format(head=head, layer=layer) for ours, each in layout.prefixes.items()}
    return StoredDrafter(
        config.as_head(), MtpConfig(whole_streams=bool(config.stack.streams)), prefixes
    )


def _head(model: Checkpoint, stored: StoredDrafter) -> Checkpoint:
    prefixes, starts = stored.prefixes, tuple(stored.prefixes.values())
    own: Tensors = {name: info for name, info in model.tensors.items() if name.startswith(starts)}
    embedding, head = (_published(prefixes, name) in own for name in (OWN_EMBEDDING, LM_HEAD))
    drafter = replace(stored.drafter, vocabulary=OwnVocabulary(embedding, head))
    shapes = drafter_shapes(stored.config, drafter)
    tensors = renamed(own, shapes, lambda name: _published(prefixes, name))
    name = head_name(model.name, stored)
    return Checkpoint(
        name, model.folder, stored.config, tensors, total_bytes(tensors), drafter=drafter
    )


def _published(prefixes: Mapping[str, str], name: str) -> str:
    for ours, theirs in prefixes.items():
        if name.startswith(ours):
            return theirs + name.removeprefix(ours)
    return name
