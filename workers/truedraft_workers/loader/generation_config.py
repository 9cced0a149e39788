"""Reads a checkpoint's stop tokens and sampling defaults from `generation_config.json`."""

import reprlib
from pathlib import Path
from typing import Any

from truedraft_workers.config.checkpoint import GenerationConfig
from truedraft_workers.loader.filenames import CONFIG_FILE, GENERATION_FILE
from truedraft_workers.loader.tokenizer import end_token_ids
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS, SamplingParams
from truedraft_workers.utils.startup import SetupError

_DEFAULTS = [
    key for key in (*SAMPLING_OPTIONS, "min_new_tokens", "stop_strings") if key != "temperature"
]

_BAN = -1e6
"""The bias of a banned token is finite, so that a grammar that allows no other can still be met."""

# Settings that this server lacks, each with the values at which it does nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "begin_suppress_tokens": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "guidance_scale": (1,),
    "min_length": (0, 1),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "token_healing": (False,),
    "watermarking_config": (),
}
_UNSUPPORTED_FILTERS: dict[str, tuple[object, ...]] = {
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
    "typical_p": (1,),
}
"""These do nothing without `do_sample`."""


def read_generation(folder: Path, config: Fields, vocab_size: int) -> GenerationConfig:
    # Older checkpoints keep these settings in config.json.
    path = folder / GENERATION_FILE
    settings = Fields.read(path) if path.is_file() else config

    # A multimodal checkpoint's text settings hide those of the outer config.
    configs = (settings, config, Fields.read(folder / CONFIG_FILE))
    eos_ids = end_token_ids(folder).union(*(each.ids("eos_token_id") for each in configs))
    return parse_generation(settings, eos_ids, vocab_size)


def parse_generation(settings: Fields, eos_ids: set[int], vocab_size: int) -> GenerationConfig:
    defaults = {key: _usable(key, settings.values[key]) for key in _DEFAULTS if key in settings}
    biases = {
        key: _biases(key, settings.values[key], eos_ids)
        for key in ("sequence_bias", "bad_words_ids", "suppress_tokens")
        if key in settings
    }
    bias = {token: each for found in biases.values() for token, each in (found or {}).items()}
    unsupported = _UNSUPPORTED | (_UNSUPPORTED_FILTERS if settings.flag("do_sample") else {})
    unapplied = [key for key, value in (defaults | biases).items() if value is None]
    unapplied += [
        key
        for key in unsupported
        if key in settings and settings.values[key] not in unsupported[key]
    ]
    usable = {key: value for key, value in defaults.items() if value is not None}
    sampling = {key: usable.pop(key) for key in SAMPLING_OPTIONS if key in usable}
    sampling["temperature"] = _temperature(settings)
    return GenerationConfig(
        eos_token_ids=frozenset(eos_id for eos_id in eos_ids if eos_id < vocab_size),
        sampling={key: value for key, value in sampling.items() if _has_effect(key, value)},
        max_new_tokens=settings.integer("max_new_tokens") if "max_new_tokens" in settings else None,
        unapplied=tuple(f"{key}={reprlib.repr(settings.values[key])}" for key in unapplied),
        logit_bias=tuple(sorted(pair for pair in bias.items() if pair[0] < vocab_size)),
        **usable,
    )


def _temperature(settings: Fields) -> float:
    temperature = settings.number("temperature", 1.0, allow_zero=True)
    if not settings.flag("do_sample"):
        return 0.0
    if temperature > (highest := SAMPLING_OPTIONS["temperature"].high):
        raise SetupError(
            f"temperature in {settings.filename} must be from 0 to {highest}, not {temperature}"
        )
    return temperature


def _has_effect(option: str, value: float) -> bool:
    """A value that does nothing is left out, so that it does not change the fingerprint."""
    return value != getattr(SamplingParams(), option) and (option, value) != ("top_k", -1)


def _biases(key: str, value: Any, eos_ids: set[int]) -> dict[int, float] | None:
    """Returns None unless the value is a list whose every entry names a single token."""
    if type(value) is not list:
        return None
    biases = {}
    for entry in value:
        match key, entry:
            case "bad_words_ids", [int(token)] if token in eos_ids:
                pass  # As in transformers.
            case ("suppress_tokens", int(token)) | ("bad_words_ids", [int(token)]) if token >= 0:
                biases[token] = _BAN
            case "sequence_bias", [[int(token)], float(bias)] if token >= 0 and bias < -_BAN:
                biases[token] = max(bias, _BAN)
            case _:
                return None
    return biases


def _usable(key: str, value: Any) -> Any:
    """The value as `GenerationConfig` holds it, or None if a request could not have it."""
    if key == "stop_strings":
        texts = value if type(value) is list else [value]
        return tuple(texts) if all(type(text) is str and text for text in texts) else None
    if option := SAMPLING_OPTIONS.get(key):
        fits = type(value) in (int, option.kind) and option.low <= value <= option.high
        return option.kind(value) if fits else None
    return value if type(value) is int and value >= 0 else None
