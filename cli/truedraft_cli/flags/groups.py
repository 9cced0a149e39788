"""Flags that are declared once, as a dataclass, for every command that takes them."""

import functools
import inspect
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, make_dataclass
from typing import Annotated, Any, TypeVar

import typer

from truedraft_cli.output import CommandError

_T = TypeVar("_T")
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


@dataclass(frozen=True, kw_only=True)
class FlagGroup:
    """Options as typed. Each field but `given` is a flag."""

    given: tuple[str, ...] = ()
    """The flags that were on the command line, even if with their default values."""


def flag_group(name: str, annotations: Mapping[str, object]) -> type[FlagGroup]:
    """Makes a group from a table of its fields' annotations. Each default is None."""
    declared = [(field, annotation, None) for field, annotation in annotations.items()]
    return make_dataclass(name, declared, bases=(FlagGroup,), frozen=True)


def flag_name(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def usual_spelling(flag: str) -> str:
    """vLLM takes --max_model_len for --max-model-len, and many launch lines spell it so."""
    return flag.replace("_", "-")


def field_name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spreads each `FlagGroup` parameter of a command into flags: Typer reads only signatures.

    A parameter of the command replaces the flag of the same name. One that is named `context`
    gets Typer's context.
    """
    declared = inspect.signature(command).parameters
    groups = {name: each.annotation for name, each in declared.items() if _is_group(each)}
    own = {name: each for name, each in declared.items() if name not in (*groups, "context")}
    spread = {name: [f for f in _flags(groups[name]) if f.name not in own] for name in groups}

    @functools.wraps(command)
    def wrapper(context: typer.Context, **values: Any) -> None:
        for name, flags in spread.items():
            given = tuple(flag_name(flag.name) for flag in flags if was_typed(context, flag.name))
            values[name] = groups[name](given=given, **{f.name: values.pop(f.name) for f in flags})
        if "context" in declared:
            values["context"] = context
        command(**values)

    parameters = [
        inspect.Parameter("context", _KEYWORD, annotation=typer.Context),
        *(parameter.replace(kind=_KEYWORD) for parameter in own.values()),
        *(flag for flags in spread.values() for flag in flags),
    ]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return wrapper


def with_model_argument(command: Callable[..., None]) -> Callable[..., None]:
    """Lets MODEL stand for `--model`, in a command that `with_flag_groups` has made."""

    @functools.wraps(command)
    def wrapper(context: typer.Context, model_argument: str | None, **values: Any) -> None:
        if model_argument is not None:
            if values["model"] not in (None, model_argument):
                raise CommandError(
                    f"both {model_argument!r} and --model {values['model']} name a model; keep one"
                )
            values["model"] = model_argument
            source = context.get_parameter_source("model_argument")
            assert source is not None
            context.set_parameter_source("model", source)
        command(context=context, **values)

    annotation = Annotated[str | None, typer.Argument(help="The same as --model.", metavar="MODEL")]
    argument = inspect.Parameter("model_argument", _KEYWORD, default=None, annotation=annotation)
    parameters = [*inspect.signature(command).parameters.values(), argument]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return wrapper


def _is_group(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.annotation, type) and issubclass(parameter.annotation, FlagGroup)


def _flags(group: type[FlagGroup]) -> list[inspect.Parameter]:
    return [
        inspect.Parameter(field.name, _KEYWORD, default=field.default, annotation=field.type)
        for field in fields(group)
        if field.name != "given"
    ]


def was_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def parse_list(flag: str, text: str, parse: Callable[[str], _T]) -> list[_T]:
    """Reads a flag whose value is a list with commas."""
    try:
        return list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))
    except ValueError as error:
        raise CommandError(f"{flag} must be numbers such as 1,2, not {text!r}") from error


def parse_object(text: str, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{what} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CommandError(f"{what} must be a JSON object")
    return value


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def check_range(flag: str, value: float, least: float, most: float, unit: str = "") -> None:
    if not least <= value <= most:
        wanted = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        shown = value if isinstance(value, int) else f"{value:g}"
        raise CommandError(f"{flag} must be {wanted}{unit}, not {shown}")
