"""How a family declares its GGUF files: their metadata, and what llama.cpp's converter changed.

`loader/gguf/model.py` has the keys that all families share, and `loader/gguf/tensors.py` the names.
"""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from truedraft_workers.config.attention import ROPE_DIVISORS, AttentionConfig
from truedraft_workers.config.checkpoint import Conversion, Reordering, Tensors
from truedraft_workers.config.model import MixerConfig
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.rope import ORIGINAL, STORED_DIVISORS
from truedraft_workers.utils.startup import SetupError

Settings = dict[str, Any]
"""Keys of `config.json`, with their values."""

EXPERT_KEYS = {
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
INDEXER_KEYS = {
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
}
DENSE_KEYS = {"intermediate_size": "feed_forward_length"}
SANDWICH_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
"""The names in a layer that norms the output of each sublayer too."""
WINDOW, WINDOW_PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


@dataclass(frozen=True, kw_only=True)
class Metadata(Fields):
    """The keys under a file's architecture, without that prefix. Those left unread are refused."""

    tensors: Tensors
    """By their names in the file."""
    general: Fields
    """All keys, by their full names."""
    layers: int
    """Without the MTP blocks."""
    used: set[str] = field(default_factory=set)

    def uniform(self, key: str) -> Any:
        """A value that may be listed for each layer, with zeros for those that lack such a part."""
        value = self._get(key, None, "", lambda _: True)
        distinct = set(value) - {0} if type(value) is list else {value}
        if len(distinct) != 1:
            raise self.refusal(key)
        return distinct.pop()

    def flags(self, key: str) -> list[bool]:
        """One for each layer."""

        def valid(value: Any) -> bool:
            return type(value) is list and len(value) >= self.layers and set(value) <= {0, 1}

        flags = self._get(key, None, f"a list of {self.layers} flags", valid)
        return [bool(each) for each in flags[: self.layers]]

    def has_tensor(self, suffix: str) -> bool:
        return any(name.endswith(suffix) for name in self.tensors)

    def refusal(self, key: str) -> SetupError:
        return SetupError(f"{self.prefix}{key} {reprlib.repr(self.values[key])} is not supported")

    def _get(self, key: str, default: Any, expected: str, valid: Callable[[Any], bool]) -> Any:
        self.used.add(key)
        return super()._get(key, default, expected, valid)


@dataclass(frozen=True)
class Gguf:
    architecture: str
    keys: Mapping[str, str] = field(default_factory=dict)
    """The GGUF key for each key of `config.json`. It is required, unless `settings` gives that."""
    settings: Callable[[Metadata], Settings] = lambda _: {}
    """What is not a plain copy of a required key."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The GGUF names of modules and tensors, where they are not the usual ones."""
    conversions: Callable[[MixerConfig], Mapping[str, Conversion]] = lambda _: {}
    """What the converter did to a mixer's modules and tensors."""
    renames: tuple[tuple[str, str], ...] = ()
    """Regex substitutions that turn other tools' tensor names into llama.cpp's. `{layers}` is the
    number of layers, which is also the index of the MTP block."""


def interleaved_rope(mixer: MixerConfig) -> dict[str, Conversion]:
    """llama.cpp rotates neighbouring rows of q and k, where we pair the two halves of a head."""
    assert isinstance(mixer, AttentionConfig)
    if 0 < mixer.rotary.size < mixer.head_dim:
        raise SetupError(
            "partial rope (rope.dimension_count) is not supported in this architecture"
        )
    paired = Conversion(rows=Reordering(2, mixer.head_dim // 2))
    return {"q_proj": paired, "k_proj": paired}


def rope_settings(file: Metadata) -> Settings:
    """Llama 3's scaling is stored as a tensor of divisors."""
    stored, factor = ROPE_DIVISORS in file.tensors, "rope.scaling.factor"
    if file.values.get("rope.scaling.type", "linear") != "linear" or stored:
        return yarn_settings(file) | {STORED_DIVISORS: stored}
    if (divisor := file.number(factor, 1.0, allow_zero=True)) in (0, 1):
        return {}
    return {"rope_scaling": {"rope_type": "linear", "factor": divisor}}


def yarn_settings(file: Metadata) -> Settings:
    if file.values.get("rope.scaling.type") != "yarn":
        return {}
    if ROPE_DIVISORS in file.tensors:
        raise SetupError(f"yarn rope scaling together with {ROPE_DIVISORS} is not supported")
    # The converter writes this key for two settings that differ in meaning.
    if "rope.scaling.yarn_attn_factor" in file:
        raise file.refusal("rope.scaling.yarn_attn_factor")
    rope = {
        "rope_type": file.text("rope.scaling.type"),
        "factor": file.number("rope.scaling.factor"),
        ORIGINAL: file.integer("rope.scaling.original_context_length"),
        "beta_fast": file.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": file.number("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": file.flag("rope.scaling.yarn_truncate", default=True),
    }
    return {"rope_scaling": rope}


def sliding_layers(file: Metadata, period: int) -> list[bool]:
    """The pattern is a flag for each layer, or else a period that ends with a full layer."""
    if type(file.values.get(WINDOW_PATTERN)) is list:
        return file.flags(WINDOW_PATTERN)
    period = file.integer(WINDOW_PATTERN, period)
    return [(index + 1) % period > 0 for index in range(file.layers)]


def attention_types(sliding: list[bool]) -> list[str]:
    """As `layer_types` spells them."""
    return ["sliding_attention" if each else "full_attention" for each in sliding]
