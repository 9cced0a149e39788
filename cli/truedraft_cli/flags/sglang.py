"""SGLang's flags that mean one of ours.

SGLang's variable for the CPUs of each rank, which means `--cpu-bind`.
"""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

import typer

from truedraft_cli import output
from truedraft_cli.flags.engine import EngineFlags
from truedraft_cli.flags.groups import FlagGroup, field_name
from truedraft_cli.flags.serve import ServeFlags
from truedraft_cli.output import CommandError
from truedraft_cluster.config import LOOKUP, MTP, EngineOptions
from truedraft_cluster.placement.checks import MAX_WIDTH
from truedraft_workers.config.drafter import NetworkKind

_NAME = "SGLANG_CPU_OMP_THREADS_BIND"
_UNBOUND = ("", "all")


def with_cpu_variable(options: EngineOptions) -> EngineOptions:
    lists = os.environ.get(_NAME, "").strip()
    if lists in _UNBOUND or lists == options.cpu_bind:
        return options
    if options.cpu_bind is not None:
        output.warning(f"{_NAME} has no effect here: --cpu-bind overrides it")
        return options
    # Errors name the flag, and would puzzle someone who never typed it.
    output.note(f"{_NAME} sets --cpu-bind {lists}")
    return replace(options, cpu_bind=lists)


Group = TypeVar("Group", bound=FlagGroup)
T = TypeVar("T")

_PANEL = "SGLang's flags (those without a meaning here get a warning)"
_RENAMED = {
    "--model-path": "--model",
    "--speculative-draft-model-path": "--draft",
    "--speculative-draft-model-revision": "--draft-revision",
    "--speculative-draft-model": "--draft",
    "--dp-size": "--replicas",
    "--data-parallel-size": "--replicas",
    "--dp": "--replicas",
    "--chunked-prefill-size": "--prefill-chunk",
    "--port": "--http-port",
    "--watchdog-timeout": "--step-timeout",
    "--max-total-tokens": "--kv-cache-tokens",
}
_BLOCK_SIZES = ("--speculative-dflash-block-size", "--speculative-num-draft-tokens")
_DRAFT_COUNTS = ("--speculative-dspark-block-size", "--speculative-num-steps")
_DRAFT_PATHS = ("--speculative-draft-model-path", "--speculative-draft-model")
_TREE_SHAPE = ("--speculative-num-steps", "--speculative-eagle-topk")
# Not left to Typer, whose help would then cut off the long names to show the ranges.
_RANGES = {
    **dict.fromkeys(_BLOCK_SIZES, (1, MAX_WIDTH + 1)),
    "--speculative-dspark-block-size": (1, MAX_WIDTH),
    "--speculative-num-steps": (0, MAX_WIDTH),
    "--port": (0, 65535),
    "--chunked-prefill-size": (-1, math.inf),
}
_CACHE_SIZES = ("--kv-cache-tokens", "--kv-cache-gib", "--memory-fraction")
_BUILT_IN_DRAFTERS = {"NEXTN": MTP, "EAGLE": MTP, "NGRAM": LOOKUP, "NONE": "none"}
_STEPWISE = ("EAGLE3", "NEXTN", "EAGLE")
_CHECKPOINT_KINDS: dict[str, NetworkKind] = {
    "DFLASH": "dflash",
    "DSPARK": "dspark",
    "EAGLE3": "eagle3",
    "STANDALONE": "model",
}
_TOOL_FORMATS = {
    "auto": "auto",
    "llama3": "llama3",
    "qwen": "qwen",
    "qwen25": "qwen",
    "qwen3_coder": "qwen-xml",
    "deepseekv4": "deepseek-v4",
    "dots": "dots",
    "muse": "muse",
}
_REASONING_FORMATS = {
    "auto": "auto",
    **dict.fromkeys(("qwen3", "qwen3-thinking", "deepseek-r1", "deepseek-v4", "dots"), "think"),
    "muse": "muse",
}


def _alias(help_text: str, metavar: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help_text, metavar=metavar, rich_help_panel=_PANEL, **settings)


BlockSize = Annotated[int | None, _alias("--width plus one.", "N")]
RareName = Annotated[str | None, typer.Option(hidden=True)]
RareCount = Annotated[int | None, typer.Option(hidden=True)]


@dataclass(frozen=True)
class _Meaning:
    """What one of SGLang's flags makes of one of ours."""

    alias: str
    flag: str
    value: object


@dataclass(frozen=True)
class SglangAliases(FlagGroup):
    model_path: Annotated[str | None, _alias("--model.", "MODEL")] = None
    speculative_algorithm: Annotated[str | None, _alias("Kind of --draft.", "NAME")] = None
    speculative_draft_model_path: Annotated[str | None, _alias("--draft.", "MODEL")] = None
    speculative_dflash_block_size: BlockSize = None
    speculative_num_draft_tokens: BlockSize = None
    tp_size: Annotated[int | None, _alias("--tp.", "N")] = None
    dp_size: Annotated[int | None, _alias("--replicas.", "N")] = None
    port: Annotated[int | None, _alias("--http-port.", "N")] = None
    mem_fraction_static: Annotated[float | None, _alias("--memory-fraction.", "SHARE")] = None
    max_total_tokens: Annotated[int | None, _alias("--kv-cache-tokens.", "N")] = None
    chunked_prefill_size: Annotated[int | None, _alias("--prefill-chunk.", "N")] = None
    disable_radix_cache: Annotated[
        bool, _alias("--no-prefix-cache.", " ", "--disable-radix-cache")
    ] = False
    tool_call_parser: Annotated[str | None, _alias("--tool-format.", "NAME")] = None
    reasoning_parser: Annotated[str | None, _alias("--reasoning-format.", "NAME")] = None
    # Rarer names and spellings, for which the help has no room.
    attention_backend: RareName = None
    speculative_draft_model: RareName = None
    speculative_draft_model_revision: RareName = None
    speculative_dspark_block_size: RareCount = None
    speculative_num_steps: RareCount = None
    speculative_eagle_topk: RareCount = None
    tensor_parallel_size: RareCount = None
    data_parallel_size: RareCount = None
    dp: RareCount = None
    watchdog_timeout: Annotated[float | None, typer.Option(hidden=True)] = None

    def resolve(self, engine: EngineFlags, serving: ServeFlags) -> tuple[EngineOptions, ServeFlags]:
        """Adds what the aliases mean to our own flags."""
        typed = [
            _Meaning(flag, flag, getattr(group, field_name(flag)))
            for group in (engine, serving)
            for flag in group.given
        ]
        meanings = list(self._meanings(self.model_path or engine.model))
        _refuse_conflicts(typed, meanings)
        options = with_cpu_variable(_apply(engine, meanings).options())
        return replace(options, draft_kind=self._draft_kind(options)), _apply(serving, meanings)

    def without_effect(self) -> dict[str, str]:
        """The reason for each alias that these values leave without a meaning."""
        reasons = {flag: why for flag, why in self._idle_shape().items() if flag in self.given}
        if self.attention_backend not in (None, "intel_amx"):
            reasons["--attention-backend"] = "only intel_amx chooses kernels, as --numerics amx"
        if self.chunked_prefill_size in (-1, 0):
            reasons["--chunked-prefill-size"] = "prefill is always chunked, which changes no output"
        if self.mem_fraction_static is not None and self.max_total_tokens is not None:
            reasons["--mem-fraction-static"] = "--max-total-tokens sets the size of the KV cache"
        return reasons

    def _idle_shape(self) -> dict[str, str]:
        """As in SGLang, the steps of a chain overrule its count of tokens."""
        tokens, steps = "--speculative-num-draft-tokens", self.speculative_num_steps
        if self._algorithm not in _STEPWISE:
            return dict.fromkeys(_TREE_SHAPE, f"{tokens} alone sets how far to draft")
        if (self.speculative_eagle_topk or 1) > 1:
            reason = "--width auto shapes a tree in each round, and --width N drafts a chain"
            return dict.fromkeys((*_TREE_SHAPE, tokens), reason)
        if steps is not None and self.speculative_num_draft_tokens != steps + 1:
            return {tokens: "--speculative-num-steps sets the length of a chain"}
        return {}

    @property
    def _algorithm(self) -> str | None:
        if self.speculative_algorithm is None:
            return None
        known = {name: name for name in (*_CHECKPOINT_KINDS, *_BUILT_IN_DRAFTERS)}
        return _look_up("--speculative-algorithm", self.speculative_algorithm.upper(), known)

    def _meanings(self, model: str | None) -> Iterator[_Meaning]:
        idle = self.without_effect()
        for alias in self.given:
            value = getattr(self, field_name(alias))
            if type(value) is int:
                _check_range(alias, value)
            if alias in _DRAFT_PATHS and _BUILT_IN_DRAFTERS.get(self._algorithm or "") == MTP:
                if value != model:
                    raise CommandError(
                        f"--speculative-algorithm {self._algorithm} means the target's own MTP "
                        f"head here: drop {alias}, or give EAGLE3 with an EAGLE-3 drafter"
                    )
            elif alias not in idle and (meaning := self._translate(alias, value)):
                yield _Meaning(alias, *meaning)

    def _translate(self, alias: str, value: Any) -> tuple[str, object] | None:
        match alias:
            case "--speculative-algorithm":
                drafter = _BUILT_IN_DRAFTERS.get(self._algorithm or "")
                return ("--draft", drafter) if drafter else None
            case _ if alias in _BLOCK_SIZES:
                return "--width", str(value - 1)  # A block begins with a token that is no draft.
            case _ if alias in _DRAFT_COUNTS:
                return "--width", str(value)
            case "--speculative-eagle-topk":
                return None
            case "--tp-size" | "--tensor-parallel-size":
                return "--tp", str(value)
            case "--mem-fraction-static":
                if not 0 < value <= 1:
                    raise CommandError(f"{alias} must be above 0 and at most 1, not {value:g}")
                return "--memory-fraction", value
            case "--attention-backend":
                return "--numerics", "amx"
            case "--disable-radix-cache":
                return "--no-prefix-cache", True
            case "--tool-call-parser":
                return "--tool-format", _look_up(alias, value, _TOOL_FORMATS)
            case "--reasoning-parser":
                return "--reasoning-format", _look_up(alias, value, _REASONING_FORMATS)
        return _RENAMED[alias], value

    def _draft_kind(self, options: EngineOptions) -> NetworkKind | None:
        algorithm = self._algorithm
        for own in ("DFLASH", "DSPARK"):
            flag = f"--speculative-{own.lower()}-block-size"
            if flag in self.given and algorithm not in (None, own):
                raise CommandError(
                    f"{flag} does not go with {algorithm}: give --speculative-num-draft-tokens"
                )
        kind = _CHECKPOINT_KINDS.get(algorithm or "")
        if kind and options.draft_checkpoint is None:
            raise CommandError(
                f"--speculative-algorithm {algorithm} needs a drafter's checkpoint: "
                "give --speculative-draft-model-path"
            )
        return kind


def _check_range(alias: str, value: int) -> None:
    least, most = _RANGES.get(alias, (1, math.inf))
    if not least <= value <= most:
        wanted = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise CommandError(f"{alias} must be {wanted}, not {value}")


def _look_up(alias: str, name: str, known: Mapping[str, T]) -> T:
    if name not in known:
        raise CommandError(f"{alias} {name} is not supported: give one of {', '.join(known)}")
    return known[name]


def _refuse_conflicts(typed: list[_Meaning], meanings: list[_Meaning]) -> None:
    for index, new in enumerate(meanings):
        for old in (*typed, *meanings[:index]):
            if old.flag == new.flag and old.value != new.value:
                raise CommandError(
                    f"{new.alias} means {new.flag} {new.value}, "
                    f"but {old.alias} gives {old.value}; keep one"
                )
            if old.flag != new.flag and old.flag in _CACHE_SIZES and new.flag in _CACHE_SIZES:
                raise CommandError(
                    f"{new.alias} and {old.alias} each set the size of the KV cache; keep one"
                )


def _apply(group: Group, meanings: list[_Meaning]) -> Group:
    values: dict[str, Any] = {field_name(each.flag): each.value for each in meanings}
    return replace(group, **{name: values[name] for name in values if hasattr(group, name)})
