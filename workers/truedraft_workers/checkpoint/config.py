"""Reads `config.json`, and refuses by name whatever would change the mathematics."""

from collections.abc import Collection
from pathlib import Path

from truedraft_workers.checkpoint.coded import fp8_block
from truedraft_workers.checkpoint.drafter_config import parse_drafter
from truedraft_workers.checkpoint.drafter_types import DrafterConfig
from truedraft_workers.checkpoint.families import FAMILIES
from truedraft_workers.checkpoint.fields import Fields
from truedraft_workers.checkpoint.source import CONFIG_FILE
from truedraft_workers.checkpoint.types import DecoderConfig
from truedraft_workers.errors import SetupError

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
