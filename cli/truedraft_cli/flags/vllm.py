"""Lets `serve` run a launch line of vLLM.

Each of its common flags means one of ours, is ignored with a warning, or is refused with advice.
Those that SGLang has too, such as `--port`, are in `sglang`.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from truedraft_cli.flags.aliases import Meaning, hidden_flags, look_up, memory_fraction
from truedraft_cli.flags.groups import FlagGroup, check_range, field_name, parse_object
from truedraft_cli.output import CommandError
from truedraft_cluster.config import LOOKUP, MTP

_SPECULATION = "--speculative-config"
_RENAMED = {
    "--max-num-seqs": "--max-running-requests",
    "--ssl-certfile": "--tls-cert",
    "--ssl-keyfile": "--tls-key",
    "--no-enable-prefix-caching": "--no-prefix-cache",
    "--enable-log-requests": "--log-requests",
}
_SPECULATION_FLAGS = {"model": "--draft", "revision": "--draft-revision"}
# None stands for a checkpoint, which itself says what kind it is.
_METHODS = {
    "ngram": LOOKUP,
    "suffix": LOOKUP,
    "mtp": MTP,
    **dict.fromkeys(("draft_model", "eagle3", "dflash", "dspark")),
}
_MULTIPLES = {"": 1, "k": 1000, "K": 2**10, "m": 1000**2, "M": 2**20}

_CHUNKED = "prefill is always chunked, which changes no output"
_IGNORED_SWITCHES = {
    "--enable-auto-tool-choice": "tool calls are always parsed",
    "--enable-prefix-caching": "prefixes are cached unless you give --no-prefix-cache",
    "--enable-chunked-prefill": _CHUNKED,
    "--no-enable-chunked-prefill": _CHUNKED,
    "--enable-prompt-tokens-details": "cached tokens are always reported",
    "--enable-expert-parallel": "every expert is split over the ranks",
    "--enforce-eager": "nothing is compiled at the start",
    "--async-scheduling": "scheduling never overlaps a pass",
    "--disable-log-requests": "requests are logged only with --log-requests",
    "--disable-custom-all-reduce": "ranks never reduce, and --transport says how they gather",
}
_IGNORED_OPTIONS = {
    "--seed": "each request has its own seed",
    "--block-size": "the page size is fixed",
    "--swap-space": "a preempted request is computed again",
    "--distributed-executor-backend": "ranks always run on Ray",
    "--uvicorn-log-level": "the log has warnings, errors and the line of --log-interval",
}

_ONE_ADAPTER = "--lora merges one adapter, for all requests"
_EDIT = "edit {} in a copy of the checkpoint"
_REFUSED_SWITCHES = {"--enable-lora": _ONE_ADAPTER}
_REFUSED_OPTIONS = {
    "--lora-modules": _ONE_ADAPTER,
    "--quantization": "a quantized checkpoint needs no flag, and --quantize converts any other",
    "--kv-cache-dtype": "--kv-dtype int8 halves the KV cache",
    "--pipeline-parallel-size": "--tp splits a model, also over hosts",
    "--tokenizer": "the tokenizer is the checkpoint's",
    "--tokenizer-mode": "the tokenizer is the checkpoint's",
    "--load-format": "the format is read from the checkpoint's files",
    "--hf-overrides": _EDIT.format("config.json"),
    "--rope-scaling": _EDIT.format("config.json"),
    "--generation-config": _EDIT.format("generation_config.json"),
    "--override-generation-config": _EDIT.format("generation_config.json"),
    "--default-chat-template-kwargs": "send chat_template_kwargs, or give --chat-template",
    "--limit-mm-per-prompt": "--max-image-tokens limits a picture, and --mmproj none takes none",
    "--download-dir": "set HF_HUB_CACHE",
    "--hf-token": "set HF_TOKEN",
    "--config": "give the options as flags",
}
_NEUTRAL_VALUES = ("auto", "1")

if TYPE_CHECKING:
    _HiddenFlags = FlagGroup
else:
    _HiddenFlags = hidden_flags(
        "_HiddenFlags", _IGNORED_SWITCHES | _REFUSED_SWITCHES, _IGNORED_OPTIONS | _REFUSED_OPTIONS
    )


def _alias(help_text: str, metavar: str, *names: str) -> Any:
    panel = "vLLM's flags (those without a meaning here get a warning)"
    return typer.Option(*names, help=help_text, metavar=metavar, rich_help_panel=panel)


def _rare(*names: str) -> Any:
    return typer.Option(*names, hidden=True)


@dataclass(frozen=True)
class VllmAliases(_HiddenFlags):
    max_model_len: Annotated[str | None, _alias("--context-length.", "N")] = None
    max_num_seqs: Annotated[int | None, _alias("--max-running-requests.", "N")] = None
    max_num_batched_tokens: Annotated[str | None, _alias("--prefill-chunk.", "N")] = None
    gpu_memory_utilization: Annotated[float | None, _alias("--memory-fraction.", "SHARE")] = None
    speculative_config: Annotated[str | None, _alias("--draft and --width.", "JSON")] = None
    # Rarer names and spellings, for which the help has no room.
    speculative_config_method: Annotated[str | None, _rare(f"{_SPECULATION}.method")] = None
    speculative_config_model: Annotated[str | None, _rare(f"{_SPECULATION}.model")] = None
    speculative_config_num_speculative_tokens: Annotated[
        int | None, _rare(f"{_SPECULATION}.num-speculative-tokens")
    ] = None
    ssl_certfile: Annotated[Path | None, _rare()] = None
    ssl_keyfile: Annotated[Path | None, _rare()] = None
    no_enable_prefix_caching: Annotated[bool, _rare("--no-enable-prefix-caching")] = False
    enable_log_requests: Annotated[bool, _rare("--enable-log-requests")] = False
    disable_log_stats: Annotated[bool, _rare("--disable-log-stats")] = False

    def meanings(self) -> list[Meaning]:
        translated = ((alias, self._translate(alias)) for alias in self.given)
        own = [Meaning(alias, *meaning) for alias, meaning in translated if meaning]
        return [*own, *(Meaning(_SPECULATION, *each) for each in self._drafter())]

    def without_effect(self) -> dict[str, str]:
        """The reason for each flag, or key of the speculative config, that does nothing."""
        ignored = _IGNORED_SWITCHES | _IGNORED_OPTIONS
        used = ("method", "num_speculative_tokens", *_SPECULATION_FLAGS)
        return {flag: ignored[flag] for flag in self.given if flag in ignored} | {
            f"{_SPECULATION}.{key}": "drafting tunes itself, and cannot change the output"
            for key in self._speculation()
            if key not in used
        }

    def _translate(self, alias: str) -> tuple[str, object] | None:
        value = getattr(self, field_name(alias))
        if advice := (_REFUSED_SWITCHES | _REFUSED_OPTIONS).get(alias):
            if value not in _NEUTRAL_VALUES:
                raise CommandError(f"{alias} is not supported: {advice}")
            return None
        match alias:
            case "--max-model-len" if value not in ("auto", "-1"):
                return "--context-length", _tokens(alias, value)
            case "--max-num-batched-tokens":
                return "--prefill-chunk", _tokens(alias, value)
            case "--gpu-memory-utilization":
                return memory_fraction(alias, value)
            case "--disable-log-stats":
                return "--log-interval", 0
            case "--max-num-seqs":
                check_range(alias, value, 1, math.inf)
        return (_RENAMED[alias], value) if alias in _RENAMED else None

    def _speculation(self) -> dict[str, Any]:
        text = self.speculative_config
        config = {} if text is None else parse_object(text, _SPECULATION)
        for flag in self.given:
            if flag.startswith(f"{_SPECULATION}-"):
                key = field_name(flag.removeprefix(f"{_SPECULATION}-"))
                config[key] = getattr(self, field_name(flag))
        return {key: value for key, value in config.items() if value is not None}

    def _drafter(self) -> Iterator[tuple[str, str]]:
        config = self._speculation()
        # vLLM also names MTP by the model's family, as in `deepseek_mtp`.
        method = re.sub(r"^\w+_mtp$", "mtp", str(config.get("method", "draft_model")))
        if built_in := look_up(f"{_SPECULATION}'s method", method, _METHODS):
            yield "--draft", built_in
        elif "method" in config and "model" not in config:
            raise CommandError(f'{_SPECULATION} needs a "model" for the method {method}')
        else:
            yield from (
                (flag, str(config[k])) for k, flag in _SPECULATION_FLAGS.items() if k in config
            )
        if "num_speculative_tokens" in config:
            yield "--width", str(config["num_speculative_tokens"])


def _tokens(alias: str, text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+(?=[km]))?)([kKmM]?)", text)
    if not found or (count := round(float(found[1]) * _MULTIPLES[found[2]])) < 1:
        raise CommandError(f"{alias} must be a number of tokens such as 4096 or 32K, not {text!r}")
    return count
