"""Reads prompts files: JSON Lines, a JSON array, or text with a prompt on each line.

A file is JSON if its name says so or if it looks like JSON, and otherwise it is text. A file that
could be either is refused. `prompt_options` interprets the keys of a JSON record.
"""

import base64
import json
import mimetypes
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TextIO, TypeVar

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


@contextmanager
def open_input(path: Path) -> Iterator[BinaryIO]:
    """Opens a file, or standard input for a dash."""
    try:
        with standard_input().buffer if path == STDIN else path.open("rb") as file:
            yield file
    except OSError as error:
        raise CommandError(f"cannot read {_name_of(path)}: {error.strerror}") from error


def standard_input() -> TextIO:
    if sys.stdin is None:
        raise CommandError("cannot read standard input: it is closed")
    if sys.stdin.closed:
        raise CommandError("standard input is wanted twice: give one of the two as a file")
    return sys.stdin


def read_bytes(path: Path) -> bytes:
    with open_input(path) as file:
        return file.read()


def read_text(path: Path) -> str:
    return decode(_name_of(path), read_bytes(path))


def decode(name: str, data: bytes, first_line: int = 1) -> str:
    """Takes UTF-8. Every line end becomes a line feed."""
    try:
        text = _LINE_END.sub("\n", data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines()) + first_line - 1
        raise CommandError(f"{name} line {line}: not UTF-8 text; save it as UTF-8") from error
    if found := _NOT_TEXT.search(text):
        line = text.count("\n", 0, found.start()) + first_line
        raise CommandError(
            f"{name} line {line}: has the control code U+{ord(found[0][0]):04X}; "
            "remove it, or save the file as UTF-8 text"
        )
    return text


def same_file(one: Path | str | None, other: Path | str) -> bool:
    with suppress(OSError):
        return one is not None and os.path.samefile("/dev/stdin" if one == STDIN else one, other)
    return False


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
    return [_read_url(name) if _URL.match(name) else read_bytes(Path(name)) for name in names or ()]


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


def data_url(path: Path) -> str:
    """A picture's file, as HTTP takes it."""
    kind = mimetypes.guess_type(path)[0] or "image/jpeg"
    return f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"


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


def refuse_table(path: Path) -> None:
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise CommandError(f"{path} is a table: save it as JSON Lines, or as a prompt a line")


def read_prompts(path: Path) -> list[Prompt]:
    refuse_table(path)
    name, text = _name_of(path), read_text(path)
    # Spaces at the end of a line are invisible in an editor, and would change the tokens.
    lines = {n: line.rstrip() for n, line in enumerate(text.split("\n"), start=1) if line.strip()}
    if is_json(path, lines.values()):
        prompts = _read_json(name, text, path.parent)
    else:
        refuse_quoted(name, lines.values())
        prompts = [Prompt(line, f"{name} line {n}", line=n) for n, line in lines.items()]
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


def is_json(path: Path, lines: Iterable[str]) -> bool:
    """`lines` are those that are not blank."""
    return path.suffix.lower() in _JSON_SUFFIXES or any(
        _JSON_LINE.match(line) or (index == 0 and _JSON_OPENING.match(line))
        for index, line in enumerate(lines)
    )


def refuse_quoted(name: str, lines: Iterable[str]) -> None:
    if {bool(_QUOTED.fullmatch(line)) for line in lines} == {True}:
        raise CommandError(
            f"{name} has every line in quotes, which may or may not be part of the prompt: "
            'remove them, name the file .jsonl, or write each line as {"prompt": "..."}'
        )


class DataKeys:
    """Gathers the first few keys that are taken for data, for one warning."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def add(self, names: Iterable[str]) -> None:
        self._names = list(dict.fromkeys([*self._names, *names]))[: _MOST_NAMES_SHOWN + 1]

    def warn(self, name: str) -> None:
        if names := self._names:
            shown = ", ".join(names[:_MOST_NAMES_SHOWN] + ["…"] * (len(names) > _MOST_NAMES_SHOWN))
            output.warning(
                f"{name}: these keys are taken for data, and do not reach the model: {shown}"
            )


def _read_json(name: str, text: str, folder: Path) -> list[Prompt]:
    prompts, data_keys = [], DataKeys()
    for line, origin, value in json_values(name, text):
        try:
            record = to_record(value)
            prompts.append(to_prompt(record, origin, line, folder))
        except CommandError as error:
            raise CommandError(f"{origin}: {error}") from error
        except RecursionError as error:
            raise CommandError(f"{origin}: JSON with nesting too deep") from error
        data_keys.add(record.data_keys)
    data_keys.warn(name)
    return prompts


def json_values(name: str, text: str, first_line: int = 1) -> Iterator[tuple[int, str, object]]:
    """Yields each value of JSON Lines, or each item of an array, after its line and its origin."""
    position, end, gap = len(text) - len(text.lstrip()), len(text), _SPACE
    if is_array := text.startswith("[", position):
        _, end = _decode(name, text, position, first_line)
        if rest := text[end:].lstrip():
            line = first_line + text.count("\n", 0, len(text) - len(rest))
            raise CommandError(
                f"{name} line {line}: more follows a JSON array; "
                "give one array, or one object a line"
            )
        # The array is valid. Its items are now decoded one by one, to learn their lines.
        position, end, gap = position + 1, end - 1, _SPACE_AND_COMMAS
    line, counted, item = first_line, 0, 0
    while (skipped := gap.match(text, position)) and (start := skipped.end()) < end:
        value, position = _decode(name, text, start, first_line)
        line, counted, item = line + text.count("\n", counted, start), start, item + 1
        yield line, f"{name} line {line}{f', item {item}' if is_array else ''}", value


def _decode(name: str, text: str, start: int, first_line: int) -> tuple[object, int]:
    def line_at(position: int) -> int:
        return first_line + text.count("\n", 0, position)

    try:
        return json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode(text, start)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + _EXCERPT_CHARACTERS].partition("\n")[0]
        place = repr(found) if found else "the end of the line"
        line, first = line_at(error.pos), line_at(start)
        raise CommandError(
            f"{name} line {line}, column {error.colno}: not valid JSON "
            f"({error.msg.removesuffix(' at')} at {place})"
            + ("" if line == first else f", in the value that starts on line {first}")
        ) from error
    except CommandError as error:
        raise CommandError(f"{name} line {line_at(start)}: {error}") from error
    except (RecursionError, ValueError) as error:
        cause = "nesting too deep" if isinstance(error, RecursionError) else "a number too long"
        raise CommandError(f"{name} line {line_at(start)}: JSON with {cause}") from error


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Refuses a key with two values, of which `json` would silently keep the last."""
    values: dict[str, object] = {}
    for key, value in pairs:
        if values.setdefault(key, value) is not value and values[key] != value:
            raise CommandError(f"has {json.dumps(key, ensure_ascii=False)} twice; keep one")
    return values


def to_record(value: object) -> Record:
    if isinstance(value, str):
        return Record({"prompt": value})
    if not isinstance(value, dict):
        raise CommandError('expected a string or an object, such as {"prompt": "Hi"}')
    record = read_record(value)
    if not record.values.keys() & {"prompt", "messages"}:
        keys = ", ".join(map(json.dumps, value)) or "none"
        raise CommandError(f'needs a value for "prompt" or "messages" (keys: {keys})')
    return record


def to_prompt(record: Record, origin: str, line: int | None, folder: Path) -> Prompt:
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
