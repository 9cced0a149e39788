"""Typed access to a checkpoint's JSON files, with errors that name the file and the key.

The rotary embedding in `config.json`, in its older and newer spellings.

The part of `config.json` that describes how experts are chosen.

The kinds of plain attention-and-MLP layer, of which both models and drafters are made.

The part of `config.json` that describes a stack of layers, in a model or in a drafter.
"""

import json
import reprlib
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from truedraft_workers._native import MAX_EXPERTS
from truedraft_workers.config.attention import AttentionConfig, Llama3Scaling, Rotary, YarnScaling
from truedraft_workers.config.checkpoint import DecoderConfig, StackedConfig
from truedraft_workers.config.model import Router, Stack
from truedraft_workers.utils.startup import SetupError

_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Fields:
    """A JSON object. A null counts as absent, and a key with no default is required."""

    filename: str
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Fields":
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path.name} is not valid JSON ({error})") from error
        if not isinstance(values, dict):
            raise SetupError(f"{path.name} does not hold a JSON object")
        return cls(path.name, values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def over(self, defaults: Mapping[str, Any]) -> "Fields":
        """These fields, with `defaults` for the keys that are not written at all."""
        return Fields(self.filename, {**defaults, **self.values})

    def section(self, key: str) -> "Fields":
        values = self._get(key, {}, "an object", lambda value: isinstance(value, dict))
        return Fields(self.filename, values)

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, "true or false", lambda value: type(value) is bool))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, "a string", lambda value: type(value) is str))

    def texts(self, key: str) -> tuple[str, ...]:
        def valid(value: Any) -> bool:
            return type(value) is list and all(type(item) is str for item in value)

        return tuple(self._get(key, [], "a list of strings", valid))

    def integer(
        self, key: str, default: int | None = None, minimum: int = 1, maximum: int = _INT32_MAX
    ) -> int:
        def valid(value: Any) -> bool:
            return type(value) is int and minimum <= value <= maximum

        return int(self._get(key, default, f"an integer from {minimum} to {maximum}", valid))

    def ids(self, key: str) -> tuple[int, ...]:
        """One id may be written without a list around it."""

        def listed(value: Any) -> list[Any]:
            return value if type(value) is list else [value]

        def valid(value: Any) -> bool:
            return all(type(item) is int and item >= 0 for item in listed(value))

        return tuple(listed(self._get(key, [], "ids of 0 or more", valid)))

    def number(self, key: str, default: float | None = None, allow_zero: bool = False) -> float:
        def valid(value: Any) -> bool:
            if type(value) not in (int, float):
                return False
            return bool(0 < value <= sys.float_info.max or (allow_zero and value == 0))

        expected = "a number of 0 or more" if allow_zero else "a positive number"
        return float(self._get(key, default, expected, valid))

    def numbers(self, key: str) -> tuple[float, ...]:
        def valid(value: Any) -> bool:
            return type(value) is list and all(type(item) in (int, float) for item in value)

        return tuple(self._get(key, [], "a list of numbers", valid))

    def _get(self, key: str, default: Any, expected: str, valid: Callable[[Any], bool]) -> Any:
        value = self.values[key] if key in self else default
        if value is None:
            raise SetupError(f"{self.filename} gives no {key}")
        if not valid(value):
            found = reprlib.repr(value)
            raise SetupError(f"{key} in {self.filename} must be {expected}, not {found}")
        return value


_ORIGINAL = "original_max_position_embeddings"


def rope_section(config: Fields) -> Fields:
    """Where a file has both spellings, transformers takes the older one."""
    return config.section(_key(config))


def flat_rope(config: Fields) -> Fields:
    """The settings that all layers share."""
    rope = rope_section(config)
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise SetupError(f"{_key(config)} for each layer type are not supported")
    return rope.over(
        {name: config.values.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    )


def parse_rotary(config: Fields, rope: Fields, size: int, scaling: str = "llama3") -> Rotary:
    """`scaling` is the one kind that the family may have."""
    if size % 2:
        raise SetupError(f"rope rotates pairs, so it cannot cover {size} columns of a head")
    theta = rope.number("rope_theta")
    rope_type = rope.text("rope_type", rope.text("type", "default"))
    if rope_type == "default":
        return Rotary(size, theta)
    if rope_type != scaling:
        raise SetupError(f"{rope_type} rope scaling is not supported, only {scaling}")
    longest = config.integer("max_position_embeddings")
    original = config.integer(_ORIGINAL, rope.integer(_ORIGINAL, longest))
    return Rotary(size, theta, (_yarn if scaling == "yarn" else _llama3)(rope, original))


def _llama3(rope: Fields, original: int) -> Llama3Scaling:
    factor = rope.number("factor")
    bands = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if bands[1] < bands[0]:
        raise SetupError("llama3 rope scaling has high_freq_factor below low_freq_factor")
    return Llama3Scaling(factor, *bands, original)


def _yarn(rope: Fields, original: int) -> YarnScaling:
    if rope.number("attention_factor", 2.0) != 1.0 or not rope.flag("truncate", default=True):
        raise SetupError("yarn rope scaling needs attention_factor 1 and truncate")
    if rope.number("rope_theta") <= 1:
        raise SetupError("yarn rope scaling needs a rope_theta above 1")
    betas = rope.number("beta_fast", 32.0), rope.number("beta_slow", 1.0)
    return YarnScaling(rope.number("factor"), *betas, original)


def _key(config: Fields) -> str:
    return "rope_scaling" if config.section("rope_scaling").values else "rope_parameters"


@dataclass(frozen=True)
class PlainKind:
    defaults: Mapping[str, Any]
    """What transformers assumes for keys that the file leaves out."""
    traits: Callable[[Fields], dict[str, bool]]
    """The `DecoderConfig` switches that tell its layers from bare ones."""


def _attention_biases(config: Fields) -> dict[str, bool]:
    bias = config.flag("attention_bias")
    return {"qkv_bias": bias, "o_bias": bias}


_COMMON_DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
_LLAMA_DEFAULTS = _COMMON_DEFAULTS | {
    "vocab_size": 32000,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
}
_QWEN_DEFAULTS = _COMMON_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

PLAIN_KINDS = {
    "llama": PlainKind(
        _LLAMA_DEFAULTS,
        lambda config: _attention_biases(config) | {"mlp_bias": config.flag("mlp_bias")},
    ),
    "qwen2": PlainKind(_QWEN_DEFAULTS, lambda config: {"qkv_bias": True}),
    "qwen3": PlainKind(
        _QWEN_DEFAULTS | {"head_dim": 128},
        lambda config: _attention_biases(config) | {"qk_norm": True},
    ),
}


_MAX_LAYERS = 4096


def parse_decoder(config: Fields, model_type: str) -> DecoderConfig:
    kind = PLAIN_KINDS[model_type]
    config = config.over(kind.defaults)
    hidden_size = config.integer("hidden_size")
    heads = config.integer("num_attention_heads")
    rope = flat_rope(config)
    if (fraction := rope.number("partial_rotary_factor", 1.0)) != 1.0:
        raise SetupError(f"partial rope (partial_rotary_factor {fraction}) is not supported")
    rotary = parse_rotary(config, rope, 0)
    decoder = DecoderConfig(
        model_type=model_type,
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config.integer("intermediate_size"),
        num_hidden_layers=layer_count(config),
        num_attention_heads=heads,
        num_key_value_heads=config.integer("num_key_value_heads", heads),
        head_dim=config.integer("head_dim", hidden_size // heads),
        max_position_embeddings=config.integer("max_position_embeddings", minimum=2),
        rms_norm_eps=config.number("rms_norm_eps"),
        rope_theta=rotary.theta,
        rope_scaling=rotary.scaling,
        tie_word_embeddings=config.flag("tie_word_embeddings"),
        **kind.traits(config),
    )
    require_multiple(
        "num_attention_heads", heads, "num_key_value_heads", decoder.num_key_value_heads
    )
    if decoder.head_dim % 2:
        raise SetupError(f"head_dim ({decoder.head_dim}) must be even, since rope rotates pairs")
    require_silu(config)
    return decoder


def with_stack(config: Fields, model_type: str, stack: Stack) -> StackedConfig:
    """The sizes that every model has. The rest describe attention as a drafter would copy it."""
    require_silu(config)
    hidden = config.integer("hidden_size")
    usual = AttentionConfig(max(hidden // 128, 1), 1, 128, Rotary(128, 1e6))
    mixers = (layer.mixer for layer in stack.layers)
    attention = next((mixer for mixer in mixers if isinstance(mixer, AttentionConfig)), usual)
    return StackedConfig(
        model_type=model_type,
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden,
        intermediate_size=0,
        num_hidden_layers=len(stack.layers),
        num_attention_heads=attention.heads,
        num_key_value_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        max_position_embeddings=config.integer("max_position_embeddings", minimum=2),
        rms_norm_eps=config.number("rms_norm_eps"),
        rope_theta=(attention if attention.rotary.size else usual).rotary.theta,
        tie_word_embeddings=config.flag("tie_word_embeddings"),
        parts=stack,
    )


def parse_attention(config: Fields, *, partial_rope: bool = False) -> AttentionConfig:
    """Grouped-query attention with the usual keys, and rope over all or the start of each head."""
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    require_multiple("num_attention_heads", heads, "num_key_value_heads", kv_heads)
    head_dim = config.integer("head_dim", config.integer("hidden_size") // heads)
    rope, bias = flat_rope(config), config.flag("attention_bias")
    if not partial_rope:
        require_usual(rope, partial_rotary_factor=1)
    rotary = parse_rotary(config, rope, rotated_columns(rope, head_dim, 1.0))
    return AttentionConfig(heads, kv_heads, head_dim, rotary, qkv_bias=bias, o_bias=bias)


def layer_count(config: Fields) -> int:
    return config.integer("num_hidden_layers", maximum=_MAX_LAYERS)


def layer_kinds(
    config: Fields, key: str, known: Collection[str], usual: Callable[[int], str]
) -> tuple[str, ...]:
    """One for each layer, from a list in the config or else by the layer's index."""
    layers = layer_count(config)
    kinds = config.texts(key) if key in config else tuple(map(usual, range(layers)))
    if others := sorted(set(kinds) - set(known)):
        raise SetupError(f"{others[0]} layers ({key}) are not supported")
    if len(kinds) < layers:
        raise SetupError(f"{key} has {len(kinds)} entries, for {layers} layers")
    return kinds[:layers]


def require_multiple(key: str, value: int, unit_key: str, unit: int) -> None:
    if value % unit:
        raise SetupError(f"{key} ({value}) is not a multiple of {unit_key} ({unit})")


def require_silu(config: Fields, key: str = "hidden_act") -> None:
    if (activation := config.text(key, "silu")) not in ("silu", "swish"):
        raise SetupError(f"the activation {activation} ({key}) is not supported, only silu")


def require_usual(config: Fields, **usual: object) -> None:
    """For keys that would change the mathematics in a way that the family does not follow."""
    for key, value in usual.items():
        if key in config and config.values[key] != value:
            found = reprlib.repr(config.values[key])
            raise SetupError(f"{key} {found} is not supported in this family, only {value!r}")


def rotated_columns(config: Fields, head_dim: int, usual_share: float) -> int:
    if (share := config.number("partial_rotary_factor", usual_share)) > 1:
        raise SetupError("rope cannot cover more than a head (partial_rotary_factor above 1)")
    return int(head_dim * share)


def sliding_layers(config: Fields, decoder: DecoderConfig) -> tuple[bool, ...]:
    """Whether each layer has a sliding window."""
    layers = decoder.num_hidden_layers
    if "layer_types" not in config:
        config = config.over(PLAIN_KINDS[decoder.model_type].defaults)
        slides = config.flag("use_sliding_window") and "sliding_window" in config
        first = config.integer("max_window_layers", 0, minimum=0) if slides else layers
        return tuple(layer >= first for layer in range(layers))
    kinds = config.texts("layer_types")
    if others := sorted(set(kinds) - {"full_attention", "sliding_attention"}):
        raise SetupError(f"{others[0]} layers (layer_types) are not supported")
    if "sliding_attention" not in kinds:
        return (False,) * layers
    if len(kinds) != layers:
        raise SetupError(
            f"layer_types has sliding_attention among {len(kinds)} entries, for {layers} layers"
        )
    return tuple(kind == "sliding_attention" for kind in kinds)


def parse_router(config: Fields, count_key: str) -> Router:
    """transformers may write the number of experts under a key of its own."""
    key = "num_local_experts" if "num_local_experts" in config else count_key
    experts = config.integer(key, maximum=MAX_EXPERTS)
    return Router(
        experts,
        chosen=config.integer("num_experts_per_tok", maximum=experts),
        normalized=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor", 1.0),
    )


def in_groups(config: Fields, router: Router) -> Router:
    groups = config.integer("n_group", 1, maximum=max(router.experts // 2, 1))
    kept = config.integer("topk_group", 1, maximum=groups)
    require_multiple("the number of experts", router.experts, "n_group", groups)
    if router.chosen > router.experts // groups * kept:
        raise SetupError("num_experts_per_tok is more than topk_group groups hold")
    return replace(router, groups=groups, kept_groups=kept)
