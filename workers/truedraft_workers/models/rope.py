"""Reads a config's rotary embedding, and the scalings that stretch it over a longer context.

No frequency may depend on how long a sequence has grown, or a token's logits would change with the
chunks of its prompt, with the drafts behind it, and with a hit in the prefix cache.
"""

import decimal
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from truedraft_workers.config.attention import (
    DividedScaling,
    Llama3Scaling,
    RopeScaling,
    Rotary,
    YarnScaling,
)
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import SetupError

ORIGINAL = "original_max_position_embeddings"
STORED_DIVISORS = "stored_rope_scaling"
"""Marks a config whose divisors are among its tensors, as in a GGUF file. Where each layer type has
its own rope, it marks that section."""
_UNSCALED = {"rope_type": "default"}


def rope_section(config: Fields) -> Fields:
    """Where a file has both spellings, transformers takes the older one."""
    return config.section(_rope_key(config))


def flat_rope(config: Fields) -> Fields:
    """The rope settings of a model whose layers all share them."""
    rope = rope_section(config)
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise SetupError(f"{_rope_key(config)} for each layer type are not supported")
    return rope.over(
        {name: config.values.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    )


def rope_type(rope: Fields) -> str:
    return rope.text("rope_type", rope.text("type", "default"))


def rotated_columns(rope: Fields, head_dim: int, default_share: float = 1.0) -> int:
    if (share := rope.number("partial_rotary_factor", default_share)) > 1:
        raise SetupError("rope cannot cover more than a head (partial_rotary_factor above 1)")
    return int(head_dim * share)


def original_length(config: Fields, rope: Fields) -> int:
    """The context length before scaling."""
    longest = config.integer("max_position_embeddings")
    return config.integer(ORIGINAL, rope.integer(ORIGINAL, longest))


def for_context(config: Fields, needed: int | None) -> Fields:
    """Cuts a LongRoPE model to its original length, and so to its short factors, if that has room
    for the `needed` tokens. None stands for all that the model supports."""
    rope, key = rope_section(config), "max_position_embeddings"
    if needed is None or "long_factor" not in rope or key not in config:
        return config
    longest, original = config.integer(key), original_length(config, rope)
    if not needed <= original < longest:
        return config
    scaling = {**rope.values, "factor": rope.number("factor", longest / original)}
    return replace(config, values={**config.values, key: original, _rope_key(config): scaling})


def parse_rotary(
    config: Fields, rope: Fields, size: int, scalings: Collection[str] | None = None
) -> Rotary:
    """Rope over `size` columns. `scalings` limits the values of `rope_type`."""
    if size % 2:
        raise SetupError(f"rope rotates pairs, so it cannot cover {size} columns of a head")
    theta, kind = rope.number("rope_theta"), rope_type(rope)
    if config.flag(STORED_DIVISORS):
        return Rotary(size, theta, DividedScaling((), rope.number("attention_factor", 1.0)))
    if kind == "default":
        return Rotary(size, theta)
    if kind not in (scalings := scalings or _SCALINGS):
        raise SetupError(f"{kind} rope scaling is not supported, only {', '.join(scalings)}")
    return Rotary(size, theta, _SCALINGS[kind](config, rope, size // 2))


def layer_rotary(
    config: Fields, layer_type: str, head_dim: int, defaults: Mapping[str, Any]
) -> Rotary:
    """Rope over a whole head, in a model whose `rope_parameters` has a section for each layer type.

    Proportional rope turns only the first pairs, at the frequencies that they have among all.
    """
    sections = config.section("rope_parameters")
    if "rope_theta" in sections or rope_type(sections) != "default":
        raise SetupError("rope_parameters must have a section for each layer type")
    rope = sections.section(layer_type).over(defaults)
    config = config.over({STORED_DIVISORS: rope.flag(STORED_DIVISORS)})
    if rope_type(rope) != "proportional":
        if rotated_columns(rope, head_dim) < head_dim:
            raise SetupError(f"partial_rotary_factor of {layer_type} needs proportional rope")
        return parse_rotary(config, rope, head_dim)
    whole = parse_rotary(config, replace(rope, values={**rope.values, **_UNSCALED}), head_dim)
    turned = _divisors("factor", (rope.number("factor", 1.0),), 1)
    turned *= rotated_columns(rope, head_dim) // 2
    still = (math.inf,) * (head_dim // 2 - len(turned))
    return replace(whole, scaling=DividedScaling(turned + still))


def _linear(config: Fields, rope: Fields, pairs: int) -> DividedScaling:
    return DividedScaling(_divisors("factor", (rope.number("factor"),), 1))


def _dynamic(config: Fields, rope: Fields, pairs: int) -> None:
    """It sets in only past `max_position_embeddings`, where the context ends."""
    _refuse(rope, "alpha")


def _llama3(config: Fields, rope: Fields, pairs: int) -> Llama3Scaling:
    factor = rope.number("factor")
    bands = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if bands[1] < bands[0]:
        raise SetupError("llama3 rope scaling has high_freq_factor below low_freq_factor")
    return Llama3Scaling(factor, *bands, original_length(config, rope))


def _longrope(config: Fields, rope: Fields, pairs: int) -> DividedScaling:
    """transformers changes factors when a sequence outgrows the original length. As in vLLM and
    llama.cpp, a context that can outgrow it has the long factors from the first token on."""
    _refuse(rope, "short_mscale", "long_mscale")
    longest, original = config.integer("max_position_embeddings"), original_length(config, rope)
    key = "long_factor" if longest > original else "short_factor"
    divisors = _divisors(key, rope.numbers(key), pairs)
    with decimal.localcontext(decimal.Context(prec=40)):
        growth = _logarithm(rope.number("factor", longest / original))
        usual = float((1 + growth / _logarithm(max(original, 2))).sqrt())
    return DividedScaling(divisors, rope.number("attention_factor", usual))


def _yarn(config: Fields, rope: Fields, pairs: int) -> YarnScaling:
    if rope.number("rope_theta") <= 1:
        raise SetupError("yarn rope scaling needs a rope_theta above 1")
    if rope.values.get("extrapolation_factor") != 1:
        _refuse(rope, "extrapolation_factor")
    original = original_length(config, rope)
    factor = rope.number("factor", config.integer("max_position_embeddings") / original)
    betas = rope.number("beta_fast", 32.0), rope.number("beta_slow", 1.0)
    gain, truncate = _yarn_attention_factor(rope, factor), rope.flag("truncate", default=True)
    return YarnScaling(factor, *betas, original, gain, truncate)


def _yarn_attention_factor(rope: Fields, factor: float) -> float:
    """`attn_factor` is from YaRN's own code. vLLM follows it, and transformers does not know it."""
    if "attention_factor" in rope:
        return rope.number("attention_factor")

    def gain(key: str) -> decimal.Decimal:
        return 1 + decimal.Decimal(rope.number(key, 1.0)) * _logarithm(factor) / 10

    with decimal.localcontext(decimal.Context(prec=40)):
        if "mscale" in rope and "mscale_all_dim" in rope:
            _refuse(rope, "attn_factor")
            return float(gain("mscale") / gain("mscale_all_dim"))
        # Engines disagree on what one of the two means alone.
        _refuse(rope, "mscale", "mscale_all_dim")
        return float(gain("mscale")) * rope.number("attn_factor", 1.0)


def _divisors(key: str, values: tuple[float, ...], count: int) -> tuple[float, ...]:
    if not values or len(values) != count:
        raise SetupError(f"{key} has {len(values)} entries, for {count} frequencies")
    if not all(2.0**-126 <= each <= 2.0**127 for each in values):
        raise SetupError(f"{key} must be positive, and fit in fp32")
    return tuple(map(float, values))


def _logarithm(factor: float) -> decimal.Decimal:
    """Uses `decimal`, because the last bits of the maths library vary between platforms."""
    return decimal.Decimal(max(factor, 1)).ln()


def _refuse(rope: Fields, *keys: str) -> None:
    for key in keys:
        if key in rope:
            raise SetupError(f"{rope_type(rope)} rope scaling with {key} is not supported")


def _rope_key(config: Fields) -> str:
    return "rope_scaling" if config.section("rope_scaling").values else "rope_parameters"


_SCALINGS: dict[str, Callable[[Fields, Fields, int], RopeScaling | None]] = {
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
}
