"""Reads PEFT's `adapter_config.json`, and refuses by name what a merge cannot reproduce."""

import math
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass

from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import SetupError

MERGE_IT = "merge it with PEFT's merge_and_unload(), and give the result as --model"

_FOLLOWED = (
    "peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern",
    "target_modules", "target_parameters", "modules_to_save", "ensure_weight_tying",
    "init_lora_weights", "peft_version",
)  # fmt: skip
# These describe the training, or choose which tensors are saved. PEFT turns `fan_in_fan_out` off
# for every layer but GPT-2's.
_WITHOUT_EFFECT = (
    "auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "lora_dropout",
    "bias", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out",
    "megatron_core", "qalora_group_size", "runtime_config", "merge_weights", "loftq_config",
    "eva_config", "corda_config", "astra_config", "lora_ga_config",
)  # fmt: skip
_REFUSED = {
    "use_dora": f"DoRA (use_dora) is not supported; {MERGE_IT}",
    "alora_invocation_tokens": (
        "aLoRA (alora_invocation_tokens) applies to only some tokens, so it cannot be merged"
    ),
}
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

_Patterns = list[tuple[re.Pattern[str], float]]


@dataclass(frozen=True)
class LoraConfig:
    """Its methods take the names that modules and parameters had in training."""

    rank: int
    alpha: float
    rank_stabilized: bool
    ranks: _Patterns
    alphas: _Patterns
    target_modules: re.Pattern[str]
    target_parameters: tuple[str, ...]
    modules_to_save: tuple[str, ...]
    keeps_tied: bool
    peft_version: tuple[int, ...]

    def rank_of(self, name: str) -> int:
        return int(_first_match(self.ranks, name, self.rank))

    def scale_of(self, name: str) -> float:
        rank = self.rank_of(name)
        alpha = _first_match(self.alphas, name, self.alpha)
        return alpha / (math.sqrt(rank) if self.rank_stabilized else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{each}") for each in self.target_parameters)


def parse_lora(config: Fields) -> LoraConfig:
    if (kind := config.text("peft_type")) != "LORA":
        raise SetupError(f"peft_type {kind} is not supported, only LORA")
    if (task := config.text("task_type", "CAUSAL_LM")) != "CAUSAL_LM":
        raise SetupError(f"task_type {task} is not supported, only CAUSAL_LM")
    for key, value in config.values.items():
        if value and key not in _FOLLOWED + _WITHOUT_EFFECT:
            other = f"{key}={reprlib.repr(value)} in {config.filename} is not supported; {MERGE_IT}"
            raise SetupError(_REFUSED.get(key, other))
    init = config.values.get("init_lora_weights")
    if init is not None and init not in _INITS_THAT_KEEP_THE_BASE:
        raise SetupError(
            f"init_lora_weights={reprlib.repr(init)} is not supported, since PiSSA, OLoRA, LoftQ "
            "and their like change the base model too; save it as a plain LoRA with PEFT's "
            f"path_initial_model_for_weight_conversion, or {MERGE_IT}"
        )
    ranks, alphas = config.section("rank_pattern"), config.section("alpha_pattern")
    version = re.findall(r"\d{1,9}", config.text("peft_version", ""))
    return LoraConfig(
        rank=config.integer("r", 8),
        alpha=config.number("lora_alpha", 8, allow_zero=True),
        rank_stabilized=config.flag("use_rslora"),
        ranks=_patterns(ranks, ranks.integer),
        alphas=_patterns(alphas, lambda key: alphas.number(key, allow_zero=True)),
        target_modules=_target_modules(config),
        target_parameters=config.texts("target_parameters"),
        modules_to_save=config.texts("modules_to_save"),
        keeps_tied=config.flag("ensure_weight_tying"),
        peft_version=tuple(map(int, version[:2])),
    )


def _target_modules(config: Fields) -> re.Pattern[str]:
    named = config.values.get("target_modules")
    if named in (None, "all-linear"):
        return re.compile(".*")
    if isinstance(named, str):
        return _compile(named, named)
    return re.compile("|".join(f".*{re.escape(each)}" for each in config.texts("target_modules")))


def _patterns(section: Fields, read: Callable[[str], float]) -> _Patterns:
    return [(_compile(rf"(.*\.)?({key})$", key), read(key)) for key in section.values]


def _compile(pattern: str, written: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise SetupError(f"{reprlib.repr(written)} is no regular expression ({error})") from error


def _first_match(patterns: _Patterns, name: str, default: float) -> float:
    return next((value for pattern, value in patterns if pattern.match(name)), default)
