"""SmolVLM and Idefics3, whose text model is a Llama. `towers.py` has their vision tower."""

from dataclasses import replace

from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.models import llama
from truedraft_workers.models.base import Family, family_name
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import SetupError


def _parse(config: Fields) -> DecoderConfig:
    if (kind := config.section("text_config").text("model_type", "llama")) != "llama":
        raise SetupError(f"a {kind} text model (model_type in text_config) is not supported")
    text = llama.FAMILIES[kind].parse(replace(config, values={**config.values, "model_type": kind}))
    return replace(text, model_type=family_name(config))


_CLASSES = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
_FAMILY = Family(_CLASSES, _parse, ((r"^model\.text_model\.", "model."),), mtp_layouts=())
FAMILIES = {"idefics3": _FAMILY, "smolvlm": replace(_FAMILY, architectures=_CLASSES[::-1])}
