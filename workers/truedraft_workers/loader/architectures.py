"""Says why an architecture is refused: it generates no text, or its family is not implemented."""

import difflib
import re
import reprlib
from collections.abc import Collection

from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import SetupError

_ONLY_DECODERS = "only decoder models that generate text are served"
_ENCODER = "an encoder or embedding model"
_ENCODER_DECODER = "an encoder-decoder model"
# transformers ends the name of a class with what its head does.
_HEADS = {
    r"Classification$|RewardModel$|ForRanking$": "a classifier, reranker or reward model",
    r"ForMaskedLM$|ForQuestionAnswering$|EncoderModel$|Embedding(Model)?$|Retrieval$": _ENCODER,
}
_GGUF_KINDS = {r"bert|embed|encoder": _ENCODER, r"^t5$": _ENCODER_DECODER}


def unsupported_architecture(config: Fields, families: Collection[str]) -> SetupError:
    """For a `config.json` that no family takes. `families` are the supported `model_type`s."""
    model_type, name = config.text("model_type"), next(iter(config.texts("architectures")), "")
    found = f"architecture {name}" if name else "this architecture"
    refused = f"{found} (model_type {model_type}) is not supported"
    if kind := _kind(config, name):
        return SetupError(f"{refused}: it is {kind}, and {_ONLY_DECODERS}")
    if "auto_map" in config:
        refused += ", and the code that comes with it (auto_map) is never run"
    if model_type.removesuffix("_text") in families:
        return SetupError(f"{refused}; the family is, but only with transformers' own class")
    return SetupError(f"{refused}; {_alternatives(model_type, families)}")


def unsupported_gguf(architecture: str, known: Collection[str]) -> SetupError:
    refused = (
        f"the architecture {reprlib.repr(architecture)} (general.architecture) is not supported"
    )
    for pattern, kind in _GGUF_KINDS.items():
        if re.search(pattern, architecture):
            return SetupError(f"{refused}: it is {kind}, and {_ONLY_DECODERS}")
    return SetupError(f"{refused}; {_alternatives(architecture, known)}")


def refuse_backbone(tensors: Collection[str]) -> None:
    """Embedding models may keep the config of the model that they were made from."""
    if "embed_tokens.weight" in tensors and "model.embed_tokens.weight" not in tensors:
        raise SetupError(
            "its weights were saved without the LM head (embed_tokens.weight has no model. before "
            f"it), as those of an embedding model are, and {_ONLY_DECODERS}"
        )


def _kind(config: Fields, name: str) -> str | None:
    if config.values.get("is_encoder_decoder") is True:
        return _ENCODER_DECODER
    for pattern, kind in _HEADS.items():
        if re.search(pattern, name):
            return kind
    # Outside transformers, a class that generates text may be called so too.
    generates = "AutoModelForCausalLM" in config.section("auto_map")
    if name.endswith("Model") and not (generates or re.search("LM|Chat|Draft", name)):
        return _ENCODER
    return None


def _alternatives(name: str, known: Collection[str]) -> str:
    near = difflib.get_close_matches(name[:64], known, n=3, cutoff=0.7)
    listing = "`truedraft doctor` lists the families that are"
    return f"{listing}, such as {', '.join(near)}" if near else listing
