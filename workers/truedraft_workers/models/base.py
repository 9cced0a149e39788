"""What a family must say about itself."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.drafter import DrafterConfig
from truedraft_workers.models.hf_config import Fields


@dataclass(frozen=True)
class MtpLayout:
    """Where a family keeps its MTP heads among the model's tensors."""

    count_key: str
    """Says in `config.json` how many there are. Without it there is at most one."""
    prefixes: Mapping[str, str]
    """From the start of our name to that of the published one, which may hold `{head}`, the head's
    index, and `{layer}`, its index if it were counted on from the model's layers."""
    usual_count: int = 0
    """What the published checkpoints hold, if their config does not say."""


AFTER_THE_LAYERS = MtpLayout(
    "num_nextn_predict_layers",
    {
        "enorm.": "model.layers.{layer}.enorm.",
        "hnorm.": "model.layers.{layer}.hnorm.",
        "eh_proj.": "model.layers.{layer}.eh_proj.",
        "layers.0.": "model.layers.{layer}.",
        "norm.": "model.layers.{layer}.shared_head.norm.",
        "embed_tokens.": "model.layers.{layer}.embed_tokens.",
        "lm_head.": "model.layers.{layer}.shared_head.head.",
    },
)
UNDER_MTP = MtpLayout(
    "mtp_num_hidden_layers",
    {
        "enorm.": "mtp.pre_fc_norm_embedding.",
        "hnorm.": "mtp.pre_fc_norm_hidden.",
        "eh_proj.": "mtp.fc.",
        "layers.0.": "mtp.layers.{head}.",
        "norm.": "mtp.norm.",
    },
)


@dataclass(frozen=True)
class StoredDrafter:
    """A drafter among a model's own tensors."""

    config: DecoderConfig
    drafter: DrafterConfig
    prefixes: Mapping[str, str]
    """From the start of the drafter's name for a tensor to that of the model's."""


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    parse: Callable[[Fields], DecoderConfig]
    """Takes the text model's part of `config.json`."""
    renames: tuple[tuple[str, str], ...] = ()
    """Patterns and replacements that lead, in this order, from stored names to those of parts."""
    mtp_layouts: tuple[MtpLayout, ...] = (AFTER_THE_LAYERS, UNDER_MTP)
    other_drafter: (
        Callable[[Fields, DecoderConfig, Collection[str]], StoredDrafter | None] | None
    ) = None
    """Finds one that stands in the place of an MTP head, given the names of any tensors."""
