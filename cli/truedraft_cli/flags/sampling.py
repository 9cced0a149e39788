"""The flags that say how to answer a prompt, and the SDK requests that they become.

Each entry of `SAMPLING_OPTIONS` is a flag here, with the help and the range that it declares.
"""

import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from truedraft import InvalidRequestError
from truedraft._requests import encode_request
from truedraft_cli.flags.groups import (
    FlagGroup,
    check_range,
    field_name,
    flag_group,
    flag_name,
    parse_object,
)
from truedraft_cli.output import CommandError
from truedraft_cli.prompts import Messages, Prompt, read_text
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS, SamplingOption

PromptsFile = Annotated[
    list[Path] | None,
    typer.Option(help="JSON, or text with a prompt a line. - is standard input.", metavar="FILE"),
]
Images = Annotated[
    list[str] | None,
    typer.Option("--image", help="A picture to show the model. Repeatable.", metavar="FILE|URL"),
]
MaxTokens = Annotated[
    int | None, typer.Option(help="Most tokens in an answer.", min=1, metavar="N")
]
Temperature = Annotated[float, typer.Option(help=SAMPLING_OPTIONS["temperature"].help, metavar="T")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.", metavar="N")]
Raw = Annotated[bool, typer.Option("--raw", help="Skip the chat template.")]
IgnoreEos = Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end of the answer.")]

_SETTINGS_FIELDS = ("max_tokens", "temperature", "seed", "raw", "ignore_eos")
_CHAT_FLAGS = ("chat_template_kwargs", "reasoning_effort", "reasoning_budget")
_CONSTRAINTS = ("json_schema", "json_object", "regex", "choices")


def _flag(help_text: str, metavar: str, **settings: Any) -> Any:
    return typer.Option(help=help_text, metavar=metavar, rich_help_panel="Answer", **settings)


def _numeric_flag(option: SamplingOption) -> Any:
    if option.kind is int:
        return _flag(option.help, "N", min=int(option.low))
    return _flag(option.help, "X")


if TYPE_CHECKING:
    _NumericFlags = FlagGroup
else:
    # Each command declares --temperature itself, because `parity` takes a list of them.
    _NumericFlags = flag_group(
        "_NumericFlags",
        {
            name: Annotated[each.kind | None, _numeric_flag(each)]
            for name, each in SAMPLING_OPTIONS.items()
            if name != "temperature"
        },
    )


@dataclass(frozen=True)
class SamplingFlags(_NumericFlags):
    """Each is named as the SDK's keyword. One that is not given is left to the checkpoint."""

    min_tokens: Annotated[int | None, _flag("Fewest tokens before a stop.", "N", min=0)] = None
    stop: Annotated[list[str] | None, _flag("End before this text. Repeatable.", "TEXT")] = None
    json_schema: Annotated[Path | None, _flag("Answer in JSON of this schema.", "FILE")] = None
    regex: Annotated[str | None, _flag("Answer with text that matches.", "PATTERN")] = None
    reasoning_effort: Annotated[
        str | None, _flag("none, minimal, low, medium, high, xhigh or max.", "LEVEL")
    ] = None
    reasoning_budget: Annotated[
        int | None, _flag("Close the reasoning after this many tokens.", "N", min=0)
    ] = None
    chat_template_kwargs: Annotated[
        str | None, _flag("""For the template, as in '{"enable_thinking": false}'.""", "JSON")
    ] = None

    def keywords(self) -> dict[str, Any]:
        """The SDK's keywords. What no model would accept is refused now, before one loads."""
        if "" in (self.stop or ()):
            raise CommandError("--stop is empty: give the text before which to end")
        if self.json_schema is not None and self.regex is not None:
            raise CommandError("--json-schema cannot go with --regex: an answer has one form")
        keywords = {name: getattr(self, name) for name in map(field_name, self.given)}
        _check_ranges(keywords)
        if self.json_schema is not None:
            schema = read_text(self.json_schema)
            parse_object(schema, str(self.json_schema))
            keywords["json_schema"] = schema
        if (kwargs := self.chat_template_kwargs) is not None:
            keywords["chat_template_kwargs"] = parse_object(kwargs, "--chat-template-kwargs")
        return keywords


def _check_ranges(keywords: dict[str, Any]) -> None:
    for name, option in SAMPLING_OPTIONS.items():
        if name in keywords:
            check_range(flag_name(name), keywords[name], option.low, option.high)


@dataclass(frozen=True)
class Settings:
    """How to answer every prompt of a command. Saved bench reports hold these fields."""

    max_tokens: int | None = None
    temperature: float = 0.0
    seed: int | None = None
    raw: bool = False
    ignore_eos: bool = False
    trace: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    """More of the SDK's keywords."""
    uncached: bool = False
    """Bypasses the prefix cache, as a timing or a comparison must."""

    def __post_init__(self) -> None:
        _check_ranges({"temperature": self.temperature})
        if self.seed is not None and not 0 <= self.seed < 2**64:
            raise CommandError(f"--seed must be from 0 to 2^64 - 1, not {self.seed}")
        for name in _CHAT_FLAGS:
            if self.raw and name in self.options:
                raise CommandError(f"--raw skips the chat template, which {flag_name(name)} needs")
        least = self.options.get("min_tokens", 0)
        if self.max_tokens is not None and least > self.max_tokens:
            raise CommandError(f"--min-tokens {least} is more than --max-tokens {self.max_tokens}")

    def of(self, prompt: Prompt) -> "Settings":
        """The settings for one prompt, whose own options override the flags."""
        own = dict(prompt.options)
        fields = {name: own.pop(name) for name in _SETTINGS_FIELDS if name in own}
        replaced = _CONSTRAINTS if own.keys() & _CONSTRAINTS else ()
        options = {name: value for name, value in self.options.items() if name not in replaced}
        if variables := options.get("chat_template_kwargs"):
            own["chat_template_kwargs"] = variables | own.get("chat_template_kwargs", {})
        return replace(self, **fields, options=options | own)

    def check_options(self, prompts: Iterable[Prompt]) -> None:
        """Refuses a line whose options or messages no server would take."""
        for prompt in prompts:
            if isinstance(prompt.content, str) and not prompt.options:
                continue
            own = dict(prompt.options)
            raw = own.pop("raw", self.raw)
            if not isinstance(prompt.content, str):
                own["messages"] = prompt.content
            elif not raw:
                own["messages"] = []
            try:
                encode_request("generate", None if "messages" in own else "", own)
                self.of(prompt)
            except (CommandError, InvalidRequestError) as error:
                raise CommandError(prompt.locate(error)) from error

    def check(self, prompts: list[Prompt]) -> None:
        """Also refuses a bad prompt, for a command that needs an answer to every one."""
        self.check_options(prompts)
        for prompt in prompts:
            if fault := self.of(prompt).fault(prompt.content):
                raise CommandError(prompt.locate(fault))

    def fault(self, content: str | Messages) -> str | None:
        """What is wrong with a prompt, as far as that shows without a model."""
        if not content:
            return "the prompt is empty"
        if self.raw and not isinstance(content, str):
            return "--raw skips the chat template, which messages and pictures need"
        try:
            json.dumps(content, ensure_ascii=False, default=lambda picture: None).encode()
        except UnicodeEncodeError:
            return "the prompt is not valid Unicode"
        return None

    def request(self, content: str | Messages) -> dict[str, Any]:
        """The arguments of `Client.generate` and `Client.stream`."""
        if fault := self.fault(content):
            raise CommandError(fault)
        if isinstance(content, str) and not self.raw:
            content = [{"role": "user", "content": content}]
        return {
            "prompt" if self.raw else "messages": content,
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "seed": self.seed,
            "ignore_eos": self.ignore_eos,
            "trace": self.trace,
            **self.options,
            **({"cache_salt": fresh_salt()} if self.uncached else {}),
        }


def fresh_salt() -> str:
    return secrets.token_hex(16)
