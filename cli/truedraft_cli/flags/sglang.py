"""Lets `serve` run a launch line of SGLang.

Each of SGLang's flags and variables either means one of our flags, or is ignored with a warning
that gives the reason.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from truedraft_cli import output
from truedraft_cli.flags.aliases import (
    Meaning,
    apply,
    hidden_flags,
    look_up,
    memory_fraction,
    refuse_conflicts,
)
from truedraft_cli.flags.engine import EngineFlags
from truedraft_cli.flags.groups import FlagGroup, check_range, field_name
from truedraft_cli.flags.serve import ServeFlags
from truedraft_cli.output import CommandError
from truedraft_cluster.config import LOOKUP, MTP, EngineOptions
from truedraft_cluster.placement.checks import MAX_WIDTH
from truedraft_workers.config.drafter import NetworkKind

_CPU_VARIABLE = "SGLANG_CPU_OMP_THREADS_BIND"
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
# Typer could check these, but its help would then cut off the long names to show the ranges.
_RANGES = {
    **dict.fromkeys(_BLOCK_SIZES, (1, MAX_WIDTH + 1)),
    "--speculative-dspark-block-size": (1, MAX_WIDTH),
    "--speculative-num-steps": (0, MAX_WIDTH),
    "--port": (0, 65535),
    "--chunked-prefill-size": (-1, math.inf),
}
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
    "mistral": "auto",  # SGLang has one name for both of Mistral's formats.
    "muse": "muse",
    "gpt-oss": "harmony",
    "gemma4": "gemma4",
    **dict.fromkeys(("glm", "glm45"), "glm4.5"),
    "glm47": "glm4.7",
    "lfm2": "lfm2",
    # vLLM's names
    "hermes": "qwen",
    "llama3_json": "llama3",
    "qwen3_xml": "qwen-xml",
    "deepseek_v4": "deepseek-v4",
    "openai": "harmony",
}
_REASONING_FORMATS = {
    "auto": "auto",
    **dict.fromkeys(("qwen3", "qwen3-thinking", "deepseek-r1", "deepseek-v4", "dots"), "think"),
    "glm45": "think",
    "muse": "muse",
    "gpt-oss": "harmony",
    "gemma4": "gemma4",
    "mistral": "mistral",
    # vLLM's names
    **dict.fromkeys(("deepseek_r1", "deepseek_v4"), "think"),
    "openai_gptoss": "harmony",
}

# What is ignored, each with the reason. The help leaves these out.
_KERNELS = "the kernels are chosen for the device, as `truedraft doctor` shows"
_EXACT = "a draft is accepted only if it equals the target's token"
_GRAPHS = "a GPU replays passes of every size as graphs, and a CPU has none"
_NO_COMPILER = "the kernels are our own, and torch compiles none"

_IGNORED_SWITCHES = {
    "--trust-remote-code": "code in a checkpoint is never run",
    "--disable-overlap-schedule": "scheduling never overlaps a pass",
    "--disable-cuda-graph": _GRAPHS,
    "--enable-torch-compile": _NO_COMPILER,
    "--enable-deterministic-inference": "output is always deterministic",
    "--enable-metrics": "/metrics is always served",
    "--enable-cache-report": "cached tokens are always reported",
    "--skip-server-warmup": "the start-up check always runs",
    "--sleep-on-idle": "an idle server always sleeps",
}
_IGNORED_OPTIONS = {
    "--prefill-attention-backend": _KERNELS,
    "--decode-attention-backend": _KERNELS,
    "--speculative-draft-attention-backend": _KERNELS,
    "--sampling-backend": _KERNELS,
    "--grammar-backend": "grammars always use llguidance",
    "--cuda-graph-max-bs": _GRAPHS,
    "--torch-compile-max-bs": _NO_COMPILER,
    "--speculative-accept-threshold-single": _EXACT,
    "--speculative-accept-threshold-acc": _EXACT,
    "--speculative-attention-mode": _KERNELS,
    "--speculative-dspark-sps-table-path": "--width auto times its own passes",
    "--speculative-dspark-confidence-sts-path": "--width auto calibrates confidences as it runs",
    "--speculative-token-map": "only a drafter's own d2t reduces its vocabulary",
    "--page-size": "the page size is fixed",
    "--max-prefill-tokens": "--chunked-prefill-size alone limits prefill",
    "--schedule-policy": "requests start in order of arrival",
    "--random-seed": "each request has its own seed",
    "--decode-log-interval": "--log-interval sets the log's pace, in seconds",
    "--log-level": "the log has warnings, errors and the line of --log-interval",
}
_IGNORED_VARIABLES = {
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "only the target limits the context length",
}

if TYPE_CHECKING:
    IgnoredFlags = FlagGroup
else:
    IgnoredFlags = hidden_flags("IgnoredFlags", _IGNORED_SWITCHES, _IGNORED_OPTIONS)


def _alias(help_text: str, metavar: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help_text, metavar=metavar, rich_help_panel=_PANEL, **settings)


_BlockSize = Annotated[int | None, _alias("--width plus one.", "N")]
_RareName = Annotated[str | None, typer.Option(hidden=True)]
_RareCount = Annotated[int | None, typer.Option(hidden=True)]


@dataclass(frozen=True)
class SglangAliases(FlagGroup):
    model_path: Annotated[str | None, _alias("--model.", "MODEL")] = None
    speculative_algorithm: Annotated[str | None, _alias("Kind of --draft.", "NAME")] = None
    speculative_draft_model_path: Annotated[str | None, _alias("--draft.", "MODEL")] = None
    speculative_dflash_block_size: _BlockSize = None
    speculative_num_draft_tokens: _BlockSize = None
    tp_size: Annotated[int | None, _alias("--tp.", "N")] = None
    dp_size: Annotated[int | None, _alias("--replicas.", "N")] = None
    port: Annotated[int | None, _alias("--http-port.", "N")] = None
    mem_fraction_static: Annotated[float | None, _alias("--memory-fraction.", "SHARE")] = None
    max_total_tokens: Annotated[int | None, _alias("--kv-cache-tokens.", "N")] = None
    chunked_prefill_size: Annotated[int | None, _alias("--prefill-chunk.", "N")] = None
    disable_radix_cache: Annotated[
        bool, _alias("--no-prefix-cache.", "", "--disable-radix-cache")
    ] = False
    tool_call_parser: Annotated[str | None, _alias("--tool-format.", "NAME")] = None
    reasoning_parser: Annotated[str | None, _alias("--reasoning-format.", "NAME")] = None
    # Rarer names and spellings, for which the help has no room.
    attention_backend: _RareName = None
    speculative_draft_model: _RareName = None
    speculative_draft_model_revision: _RareName = None
    speculative_dspark_block_size: _RareCount = None
    speculative_num_steps: _RareCount = None
    speculative_eagle_topk: _RareCount = None
    tensor_parallel_size: Annotated[
        int | None, typer.Option("--tensor-parallel-size", "-tp", hidden=True)
    ] = None
    data_parallel_size: _RareCount = None
    dp: Annotated[int | None, typer.Option("--dp", "-dp", hidden=True)] = None
    watchdog_timeout: Annotated[float | None, typer.Option(hidden=True)] = None

    def resolve(
        self, engine: EngineFlags, serving: ServeFlags, others: list[Meaning]
    ) -> tuple[EngineOptions, ServeFlags]:
        """Adds what these aliases mean to our own flags, along with what `others` mean."""
        meanings = [*self._meanings(self.model_path or engine.model), *others]
        refuse_conflicts((engine, serving), meanings)
        options = with_cpu_variable(apply(engine, meanings).options())
        return replace(options, draft_kind=self._draft_kind(options)), apply(serving, meanings)

    def without_effect(self, ignored: IgnoredFlags) -> dict[str, str]:
        """The reason for each flag and variable of SGLang that is given and does nothing."""
        reasons = self._ignored_aliases()
        reasons |= {flag: (_IGNORED_SWITCHES | _IGNORED_OPTIONS)[flag] for flag in ignored.given}
        if self.given:
            reasons |= {name: why for name, why in _IGNORED_VARIABLES.items() if name in os.environ}
        return reasons

    def _ignored_aliases(self) -> dict[str, str]:
        """The reason for each alias that these values leave without a meaning."""
        reasons = {
            flag: why for flag, why in self._ignored_tree_flags().items() if flag in self.given
        }
        if self.attention_backend not in (None, "intel_amx"):
            reasons["--attention-backend"] = "only intel_amx chooses kernels, as --numerics amx"
        if self.chunked_prefill_size in (-1, 0):
            reasons["--chunked-prefill-size"] = "prefill is always chunked, which changes no output"
        if self.mem_fraction_static is not None and self.max_total_tokens is not None:
            reasons["--mem-fraction-static"] = "--max-total-tokens sets the size of the KV cache"
        return reasons

    def _ignored_tree_flags(self) -> dict[str, str]:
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
        return look_up("--speculative-algorithm", self.speculative_algorithm.upper(), known)

    def _meanings(self, model: str | None) -> Iterator[Meaning]:
        ignored = self._ignored_aliases()
        for alias in self.given:
            value = getattr(self, field_name(alias))
            if type(value) is int:
                check_range(alias, value, *_RANGES.get(alias, (1, math.inf)))
            if alias in _DRAFT_PATHS and _BUILT_IN_DRAFTERS.get(self._algorithm or "") == MTP:
                if value != model:
                    raise CommandError(
                        f"--speculative-algorithm {self._algorithm} means the target's own MTP "
                        f"head here: drop {alias}, or give EAGLE3 with an EAGLE-3 drafter"
                    )
            elif alias not in ignored and (meaning := self._translate(alias, value)):
                yield Meaning(alias, *meaning)

    def _translate(self, alias: str, value: Any) -> tuple[str, object] | None:
        match alias:
            case "--speculative-algorithm":
                drafter = _BUILT_IN_DRAFTERS.get(self._algorithm or "")
                return ("--draft", drafter) if drafter else None
            case _ if alias in _BLOCK_SIZES:
                return "--width", str(value - 1)  # A block's first token is not a draft token.
            case _ if alias in _DRAFT_COUNTS:
                return "--width", str(value)
            case "--speculative-eagle-topk":
                return None
            case "--tp-size" | "--tensor-parallel-size":
                return "--tp", str(value)
            case "--mem-fraction-static":
                return memory_fraction(alias, value)
            case "--attention-backend":
                return "--numerics", "amx"
            case "--disable-radix-cache":
                return "--no-prefix-cache", True
            case "--tool-call-parser":
                return "--tool-format", look_up(alias, value, _TOOL_FORMATS)
            case "--reasoning-parser":
                return "--reasoning-format", look_up(alias, value, _REASONING_FORMATS)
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


def with_cpu_variable(options: EngineOptions) -> EngineOptions:
    """Applies SGLang's variable for the CPUs of each rank, which means --cpu-bind."""
    lists = os.environ.get(_CPU_VARIABLE, "").strip()
    if lists in ("", "all", options.cpu_bind):
        return options
    if options.cpu_bind is not None:
        output.warning(f"{_CPU_VARIABLE} has no effect here: --cpu-bind overrides it")
        return options
    # Errors name the flag, and would puzzle someone who never typed it.
    output.note(f"{_CPU_VARIABLE} sets --cpu-bind {lists}")
    return replace(options, cpu_bind=lists)
