"""Lays out `--help`."""

from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

_COMMON = (
    *("--output", "--model", "--server", "--draft", "--prompts", "--out", "--system"),
    *("--host", "--http-port", "--api-key", "--served-model-name"),
    *("--max-tokens", "--temperature", "--reasoning-effort", "--concurrency"),
    *("--context-length", "--quantize", "--tp", "--cache-dir", "--verify"),
)


class Root(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_switch_types(super().get_params(ctx))


class Command(TyperCommand):
    """Shows first the options that most people need."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _without_switch_types(super().get_params(ctx))

    def format_help(self, ctx: Any, formatter: Any) -> None:
        options = [each for each in self.params if isinstance(each, TyperOption)]
        common = [each for flag in _COMMON for each in options if flag == each.opts[0]]
        for option in options:
            if option in common:
                option.rich_help_panel = None
            elif common:
                option.rich_help_panel = option.rich_help_panel or "More options"
        self.params = [*common, *(each for each in self.params if each not in common)]
        super().format_help(ctx, formatter)


def _without_switch_types(parameters: list[Any]) -> list[Any]:
    """Typer would show `<bool>` after a switch, as if it took a value."""
    for each in parameters:
        if isinstance(each, TyperOption) and each.is_flag:
            each.metavar = ""
    return parameters
