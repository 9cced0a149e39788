"""Reads prompts files: JSON Lines, a JSON array, or text with a prompt on each line.

A file is JSON if its name says so or if it looks like JSON, and otherwise it is text. A file that
could be either is refused. `prompt_options` interprets the keys of a JSON record.
"""

import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from truedraft_cli import output
from truedraft_cli.output import CommandError
from truedraft_cli.prompt_options import Record, read_record

Messages = list[dict[str, Any]]
Picture = str | bytes | Path
"""A URL, a file's bytes, or a file that is read when its prompt is sent."""

_Content = TypeVar("_Content", bound=str | Messages)

STDIN = Path("-")

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_ROLES = ("system", "developer", "user", "assistant", "tool")
# `str.splitlines` would also split at U+2028 and others, which a prompt may hold. Files that were
# joined with `cat` keep a byte order mark at each seam.
_LINE_END = re.compile(r"(?:\r\n|\r|\n)\ufeff?")
# Control codes that not even a terminal's log has.
_NOT_TEXT = re.compile(r"[\x00-\x06\x10-\x1a\x1c-\x1f]|\x1b\$")
# Broken JSON matches these too, so that it gets an error and never reaches the model as a prompt.
_JSON_OPENING = re.compile(r"""\s*(\[[-\d\s,.\[\]]*]$|[\[{][\s\[{]*(["'“]|$))""")
_JSON_LINE = re.compile(
    r"""[\s\[]*(\{(.*,)?\s*\W?|")(prompt|messages)\W?\s*:"""  # a record's key
    r"""|\s*([\[{]|\[\s*".*"\s*])\s*$""",  # a bracket alone, or an array of strings
    re.IGNORECASE,
)
_SPACE = re.compile(r"\s*")
_SPACE_AND_COMMAS = re.compile(r"[\s,]*")
_QUOTED = re.compile(r'\s*"(?:[^"\\]|\\.|"")*+",?')
_RECORD = re.compile(r'[\s\[]*\{\s*+[^\n]*?"(prompt|messages)"\s*:', re.IGNORECASE)
_URL = re.compile(r"https?://|data:", re.IGNORECASE)
_FETCH_SECONDS = 30
_MOST_NAMES_SHOWN = 10
_EXCERPT_CHARACTERS = 20


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    origin: str = ""
    """Where it came from, such as `prompts.jsonl line 3`."""
    answer: str | None = None
    """The right answer, if the file gives one."""
    line: int | None = None
    ids: dict[str, Any] = field(default_factory=dict)
    """`id` and keys such as `task_id`, which go back with the answer."""
    options: dict[str, Any] = field(default_factory=dict)
    """The SDK's keywords and `raw`, where the line has its own."""
    model: str | None = None

    def locate(self, problem: object) -> str:
        return f"{self.origin}: {problem}" if self.origin else str(problem)


def read_text(path: Path) -> str:
    """Reads UTF-8 from a file or standard input. Every line end becomes a line feed."""
    name = _name_of(path)
    if path == STDIN and sys.stdin is None:
        raise CommandError("cannot read standard input: it is closed")
    try:
        data = sys.stdin.buffer.read() if path == STDIN else path.read_bytes()
        text = _LINE_END.sub("\n", data.decode("utf-8-sig"))
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise CommandError(f"{name} line {line}: not UTF-8 text; save it as UTF-8") from error
    if found := _NOT_TEXT.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise CommandError(
            f"{name} line {line}: has the control code U+{ord(found[0][0]):04X}; "
            "remove it, or save the file as UTF-8 text"
        )
    return text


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


def read_pictures(names: Iterable[str] | None) -> list[Picture]:
    """Reads those of `--image` at once, since one may be a pipe."""
    try:
        return [
            _read_url(name) if _URL.match(name) else Path(name).read_bytes() for name in names or ()
        ]
    except OSError as error:
        raise CommandError(f"cannot read --image {error.filename}: {error.strerror}") from error


def _read_url(url: str) -> Picture:
    """A server fetches only from hosts that it allows, and the one that we start allows none."""
    import httpx2  # Other commands start faster without it.

    if url.lower().startswith("data:"):
        return url
    try:
        response = httpx2.get(url, follow_redirects=True, timeout=_FETCH_SECONDS)
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        raise CommandError(f"cannot fetch --image {url}: {error}") from error
    if not response.is_success:
        raise CommandError(f"cannot fetch --image {url}: the status is {response.status_code}")
    return response.content


def with_pictures(content: _Content, pictures: Sequence[Picture]) -> _Content | Messages:
    """Puts them at the start of the user's last message."""
    if not pictures:
        return content
    turns = [{"role": "user", "content": content}] if isinstance(content, str) else list(content)
    last = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    if last is None:
        raise CommandError("pictures need a message from the user")
    said = turns[last].get("content", "")
    parts: list[object] = [{"type": "image_url", "image_url": {"url": each}} for each in pictures]
    parts += said if isinstance(said, list) else [{"type": "text", "text": said}]
    turns[last] = turns[last] | {"content": parts}
    return turns


def only_file(paths: list[Path]) -> Path:
    """Refuses a repeated --prompts, of which Typer would silently keep the last."""
    if len(paths) > 1:
        raise CommandError("--prompts is given twice: join the files, or run once for each")
    return paths[0]


def read_prompts(path: Path) -> list[Prompt]:
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise CommandError(f"{path} is a table: save it as JSON Lines, or as a prompt a line")
    name, text = _name_of(path), read_text(path)
    # Spaces at the end of a line are invisible in an editor, and would change the tokens.
    lines = {n: line.rstrip() for n, line in enumerate(text.split("\n"), start=1) if line.strip()}
    is_json = path.suffix.lower() in _JSON_SUFFIXES or _looks_like_json(list(lines.values()))
    prompts = _read_json(name, text, path.parent) if is_json else _read_lines(name, lines)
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


def _name_of(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def _looks_like_json(lines: list[str]) -> bool:
    return any(map(_JSON_OPENING.match, lines[:1])) or any(map(_JSON_LINE.match, lines))


def _read_lines(name: str, lines: dict[int, str]) -> list[Prompt]:
    if lines and all(map(_QUOTED.fullmatch, lines.values())):
        raise CommandError(
            f"{name} has every line in quotes, which may or may not be part of the prompt: "
            'remove them, name the file .jsonl, or write each line as {"prompt": "..."}'
        )
    return [Prompt(line, f"{name} line {number}", line=number) for number, line in lines.items()]


def _read_json(name: str, text: str, folder: Path) -> list[Prompt]:
    prompts = []
    data_keys: dict[str, None] = {}
    for line, origin, value in _json_values(name, text):
        try:
            record = _record(value)
            prompts.append(_prompt(record, origin, line, folder))
        except CommandError as error:
            raise CommandError(f"{origin}: {error}") from error
        except RecursionError as error:
            raise CommandError(f"{origin}: JSON with nesting too deep") from error
        data_keys |= dict.fromkeys(record.data_keys)
    if names := list(data_keys):
        shown = ", ".join(names[:_MOST_NAMES_SHOWN] + ["…"] * (len(names) > _MOST_NAMES_SHOWN))
        output.warning(
            f"{name}: these keys are taken for data, and do not reach the model: {shown}"
        )
    return prompts


def _json_values(name: str, text: str) -> Iterator[tuple[int, str, object]]:
    """Yields each value of JSON Lines, or each item of an array, after its line and its origin."""
    position, end, gap = len(text) - len(text.lstrip()), len(text), _SPACE
    if is_array := text.startswith("[", position):
        _, end = _decode(name, text, position)
        if rest := text[end:].lstrip():
            raise CommandError(
                f"{name} line {_line_at(text, len(text) - len(rest))}: more follows a JSON array; "
                "give one array, or one object a line"
            )
        # The array is valid. Its items are now decoded one by one, to learn their lines.
        position, end, gap = position + 1, end - 1, _SPACE_AND_COMMAS
    line, counted, item = 1, 0, 0
    while (skipped := gap.match(text, position)) and (start := skipped.end()) < end:
        value, position = _decode(name, text, start)
        line, counted, item = line + text.count("\n", counted, start), start, item + 1
        yield line, f"{name} line {line}{f', item {item}' if is_array else ''}", value


def _decode(name: str, text: str, start: int) -> tuple[object, int]:
    try:
        return json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode(text, start)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + _EXCERPT_CHARACTERS].partition("\n")[0]
        place, first = repr(found) if found else "the end of the line", _line_at(text, start)
        raise CommandError(
            f"{name} line {error.lineno}, column {error.colno}: not valid JSON "
            f"({error.msg.removesuffix(' at')} at {place})"
            + ("" if error.lineno == first else f", in the value that starts on line {first}")
        ) from error
    except CommandError as error:
        raise CommandError(f"{name} line {_line_at(text, start)}: {error}") from error
    except (RecursionError, ValueError) as error:
        cause = "nesting too deep" if isinstance(error, RecursionError) else "a number too long"
        raise CommandError(f"{name} line {_line_at(text, start)}: JSON with {cause}") from error


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Refuses a key with two values, of which `json` would silently keep the last."""
    values: dict[str, object] = {}
    for key, value in pairs:
        if values.setdefault(key, value) is not value and values[key] != value:
            raise CommandError(f"has {json.dumps(key, ensure_ascii=False)} twice; keep one")
    return values


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _record(value: object) -> Record:
    if isinstance(value, str):
        return Record({"prompt": value})
    if not isinstance(value, dict):
        raise CommandError('expected a string or an object, such as {"prompt": "Hi"}')
    record = read_record(value)
    if not record.values.keys() & {"prompt", "messages"}:
        keys = ", ".join(map(json.dumps, value)) or "none"
        raise CommandError(f'needs a value for "prompt" or "messages" (keys: {keys})')
    return record


def _prompt(record: Record, origin: str, line: int, folder: Path) -> Prompt:
    options = dict(record.values)
    prompt, messages, system, answer, model = (
        options.pop(key, None) for key in ("prompt", "messages", "system", "answer", "model")
    )
    pictures = [name if _URL.match(name) else folder / name for name in options.pop("images", ())]
    content = with_pictures(_content(prompt, messages), pictures)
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
    for written, item in value.items() if isinstance(value, dict) else ():
        key = written.strip().lower()
        if key in message:
            raise CommandError(f'{name}: has "{key}" twice; keep one')
        if item is not None:
            message[key] = item
    role = message.get("role")
    if not (isinstance(role, str) and message.keys() & {"content", "tool_calls"}):
        raise CommandError(f'{name} must have a "role" and a "content"')
    usual = role.strip().lower()
    return message | {"role": usual if usual in _ROLES else role}
