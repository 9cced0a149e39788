"""A checkpoint's stop tokens and sampling defaults."""

from pathlib import Path

from truedraft_workers.checkpoint.fields import Fields
from truedraft_workers.checkpoint.tokenizer import load_tokenizer
from truedraft_workers.checkpoint.types import GenerationConfig

GENERATION_FILE = "generation_config.json"

# Settings that this server lacks, each with the value at which it does nothing.
_UNAPPLIED: dict[str, object] = {
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "stop_strings": [],
}


def read_generation(folder: Path, config: Fields, vocab_size: int) -> GenerationConfig:
    # Older checkpoints keep these settings in config.json.
    path = folder / GENERATION_FILE
    settings = Fields.read(path) if path.is_file() else config

    eos_ids = {*settings.ids("eos_token_id"), *config.ids("eos_token_id")}
    if not eos_ids and (eos_id := load_tokenizer(folder).eos_token_id) is not None:
        eos_ids = {eos_id}
    temperature = settings.number("temperature", 1.0, allow_zero=True)
    return GenerationConfig(
        eos_token_ids=frozenset(eos_id for eos_id in eos_ids if eos_id < vocab_size),
        temperature=temperature if settings.flag("do_sample") else 0.0,
        max_new_tokens=settings.integer("max_new_tokens") if "max_new_tokens" in settings else None,
        unapplied=tuple(
            f"{key}={settings.values[key]}"
            for key, neutral in _UNAPPLIED.items()
            if key in settings and settings.values[key] != neutral
        ),
    )
