"""The rotary embedding in `config.json`, in its older and newer spellings."""

from truedraft_workers.checkpoint.fields import Fields
from truedraft_workers.errors import SetupError
from truedraft_workers.parts.positions import Llama3Scaling, Rotary, YarnScaling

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
