"""What it takes to read another engine's flags as ours."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

import typer

from truedraft_cli.flags.groups import FlagGroup, field_name, flag_group
from truedraft_cli.output import CommandError

_Group = TypeVar("_Group", bound=FlagGroup)
_T = TypeVar("_T")

_CACHE_SIZES = ("--kv-cache-tokens", "--kv-cache-gib", "--memory-fraction")


@dataclass(frozen=True)
class Meaning:
    """The value that another engine's flag, `alias`, gives to our `flag`."""

    alias: str
    flag: str
    value: object


def hidden_flags(name: str, switches: Iterable[str], options: Iterable[str]) -> type[FlagGroup]:
    """A group of flags that the help leaves out. The value of each option is text."""
    return flag_group(
        name,
        {
            field_name(flag): Annotated[kind | None, typer.Option(flag, hidden=True)]
            for kind, flags in ((bool, switches), (str, options))
            for flag in flags
        },
    )


def look_up(alias: str, name: str, known: Mapping[str, _T]) -> _T:
    if name not in known:
        raise CommandError(f"{alias} {name} is not supported: give one of {', '.join(known)}")
    return known[name]


def memory_fraction(alias: str, share: float) -> tuple[str, float]:
    if not 0 < share <= 1:
        raise CommandError(f"{alias} must be above 0 and at most 1, not {share:g}")
    return "--memory-fraction", share


def refuse_conflicts(groups: Iterable[FlagGroup], meanings: list[Meaning]) -> None:
    typed = [
        Meaning(flag, flag, getattr(group, field_name(flag)))
        for group in groups
        for flag in group.given
    ]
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


def apply(group: _Group, meanings: list[Meaning]) -> _Group:
    values: dict[str, Any] = {field_name(each.flag): each.value for each in meanings}
    return replace(group, **{name: values[name] for name in values if hasattr(group, name)})
