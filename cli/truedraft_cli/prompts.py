"""Prompts, and the files that hold them: JSON Lines, a JSON array, or text with a prompt a line."""

import json
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truedraft_cli import output
from truedraft_cli.json_values import Pairs, plain, read_values
from truedraft_cli.output import CommandError
from truedraft_cli.prompt_options import Record, read_record
from truedraft_cli.text_files import STDIN, name_of, read_text

Messages = list[dict[str, Any]]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_JSON_OPENING = re.compile(r"""\s*(\[[-\d\s,.\[\]]*]$|[\[{][\s\[{]*(["'“]|$))""")
_JSON_LINE = re.compile(
    r"""[\s\[]*(\{(.*,)?\s*\W?|")(prompt|messages)\W?\s*:"""  # a record's key
    r"""|\s*([\[{]|\[\s*".*"\s*])\s*$""",  # a bracket alone, or an array of strings
    re.IGNORECASE,
)
_QUOTED = re.compile(r'\s*"(?:[^"\\]|\\.|"")*+",?')
_RECORD = re.compile(r'[\s\[]*\{\s*+[^\n]*?"(prompt|messages)"\s*:', re.IGNORECASE)
_MOST_NAMES_SHOWN = 10


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    origin: str = ""
    """Where it came from, such as `prompts.jsonl line 3`."""
    answer: str | None = None
    """The right answer, if the file gives one."""
    line: int | None = None
    ids: dict[str, Any] = field(default_factory=dict)
    """`id` and its likes, which go back with the answer."""
    options: dict[str, Any] = field(default_factory=dict)
    """The SDK's keywords and `raw`, where the line has its own."""
    model: str | None = None

    def locate(self, problem: object) -> str:
        return f"{self.origin}: {problem}" if self.origin else str(problem)


def typed_text(argument: str) -> str:
    """A command's PROMPT. A dash stands for all of standard input, less its last line end."""
    if argument.lower().endswith((*_JSON_SUFFIXES, ".txt")) and os.path.isfile(argument):
        raise CommandError(
            f"{argument} is a file, and would be taken for the prompt's text: give it to "
            "generate --prompts, or send it to standard input with - as the PROMPT"
        )
    if argument != "-":
        return argument
    text = read_text(STDIN)
    if _RECORD.match(text):
        raise CommandError("standard input holds a prompts file: give generate --prompts -")
    return text.removesuffix("\n")


def only_file(paths: list[Path]) -> Path:
    """Typer would otherwise keep the last of several, and say nothing."""
    if len(paths) > 1:
        raise CommandError("--prompts is given twice: join the files, or run once for each")
    return paths[0]


def read_prompts(path: Path) -> list[Prompt]:
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise CommandError(f"{path} is a table: save it as JSON Lines, or as a prompt a line")
    name, text = name_of(path), read_text(path)
    # Spaces at the end of a line are invisible in an editor, and would change the tokens.
    lines = {n: line.rstrip() for n, line in enumerate(text.split("\n"), start=1) if line.strip()}
    if path.suffix.lower() in _JSON_SUFFIXES or _meant_as_json(list(lines.values())):
        prompts = _read_json(name, text)
    else:
        prompts = [Prompt(line, f"{name} line {n}", line=n) for n, line in lines.items()]
        if lines and all(map(_QUOTED.fullmatch, lines.values())):
            raise CommandError(
                f"{name} has every line in quotes, which may or may not be part of the prompt: "
                'remove them, name the file .jsonl, or write each line as {"prompt": "..."}'
            )
    if not prompts:
        raise CommandError(f"{name} holds no prompts")
    return prompts


def refuse_options(prompts: Iterable[Prompt], where: str, but: Collection[str] = ()) -> None:
    for prompt in prompts:
        if names := [name for name in prompt.options if name not in but]:
            raise CommandError(prompt.locate(f'"{names[0]}" cannot be honoured {where}; remove it'))


def refuse_other_models(prompts: Iterable[Prompt], *names: str | None) -> None:
    for prompt in prompts:
        if prompt.model is not None and prompt.model not in names:
            asked = json.dumps(prompt.model, ensure_ascii=False)
            raise CommandError(
                prompt.locate(
                    f'"model" is {asked}, and the model here is {names[0]}; '
                    "remove it, or rename it if it is data"
                )
            )


def _meant_as_json(lines: list[str]) -> bool:
    """Goes by looks and not by parsing, so that broken JSON is never taken for plain text."""
    return any(map(_JSON_OPENING.match, lines[:1])) or any(map(_JSON_LINE.match, lines))


def _read_json(name: str, text: str) -> list[Prompt]:
    prompts = []
    passed_over: dict[str, None] = {}
    for line, origin, value in read_values(name, text):
        try:
            record = _record(value)
            prompts.append(_prompt(record, origin, line))
        except CommandError as error:
            raise CommandError(f"{origin}: {error}") from error
        except RecursionError as error:
            raise CommandError(f"{origin}: JSON with nesting too deep") from error
        passed_over |= dict.fromkeys(record.passed_over)
    if names := list(passed_over):
        shown = ", ".join(names[:_MOST_NAMES_SHOWN] + ["…"] * (len(names) > _MOST_NAMES_SHOWN))
        output.warning(
            f"{name}: these keys are taken for data, and do not reach the model: {shown}"
        )
    return prompts


def _record(value: object) -> Record:
    if isinstance(value, str):
        return Record({"prompt": value})
    if not isinstance(value, Pairs):
        raise CommandError('expected a string or an object, such as {"prompt": "Hi"}')
    record = read_record(value)
    if not record.values.keys() & {"prompt", "messages"}:
        keys = ", ".join(json.dumps(key) for key, _ in value) or "none"
        raise CommandError(f'needs a value for "prompt" or "messages" (keys: {keys})')
    return record


def _prompt(record: Record, origin: str, line: int) -> Prompt:
    options = dict(record.values)
    prompt, messages, system, answer, model = (
        options.pop(key, None) for key in ("prompt", "messages", "system", "answer", "model")
    )
    content = _content(prompt, messages)
    if system is not None and content:
        turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
        opening = {"role": "system", "content": system}
        content = turns if turns[0] == opening else [opening, *turns]
    scored = None if answer is None else str(answer)
    return Prompt(content, origin, scored, line, record.ids, options, model)


def _content(prompt: object, messages: object) -> str | Messages:
    if prompt is not None and messages is not None:
        raise CommandError('has both "prompt" and "messages"; keep one')
    if isinstance(prompt, str):
        return prompt
    if prompt is not None:
        raise CommandError('"prompt" must be a string; a chat goes in "messages"')
    if not isinstance(messages, list):
        raise CommandError('"messages" must be a list')
    return [_message(each, f"message {n}") for n, each in enumerate(messages, start=1)]


def _message(value: object, name: str) -> dict[str, Any]:
    message: dict[str, Any] = {}
    for written, item in value if isinstance(value, Pairs) else ():
        key = written.strip().lower()
        if key in message:
            raise CommandError(f'{name}: has "{key}" twice; keep one')
        if item is not None:
            message[key] = plain(item)
    role = message.get("role")
    if not (isinstance(role, str) and message.keys() & {"content", "tool_calls"}):
        raise CommandError(f'{name} must have a "role" and a "content"')
    usual = role.strip().lower()
    return message | {"role": usual if usual in _ROLES else role}
