"""Prompts, and the files that hold them: JSON Lines, or plain text with a prompt a line."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from truedraft_cli.errors import CommandError

Messages = list[dict[str, str]]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
# Not `str.splitlines`, which also splits at U+2028 and others that may stand in a JSON string.
_LINE_END = re.compile(r"\r\n|\r|\n")
_JSON_OPENING = re.compile(r"""\s*[\[{][\s{]*(["'“]|$)""")
_RECORD_KEY = re.compile(r"""[\s\[]*(\{(.*,)?\s*\W?|")(prompt|messages)\W?\s*:""", re.IGNORECASE)


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    origin: str = ""
    """Where it came from, such as `prompts.jsonl line 3`."""
    answer: str | None = None
    """The right answer, if the file gives one."""

    def locate(self, problem: object) -> str:
        return f"{self.origin}: {problem}" if self.origin else str(problem)


def read_prompts(path: Path) -> list[Prompt]:
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise CommandError(f"{path} is a table: save it as JSON Lines, or as a prompt a line")
    lines = {
        f"{path} line {number}": line
        for number, line in enumerate(_read_lines(path), start=1)
        if line.strip()
    }
    if not lines:
        raise CommandError(f"{path} holds no prompts")
    if path.suffix.lower() in _JSON_SUFFIXES or _meant_as_json(list(lines.values())):
        return [_parse_record(line, origin) for origin, line in lines.items()]
    # Spaces at the end of a line are invisible in an editor, and would change the tokens.
    return [Prompt(line.rstrip(), origin) for origin, line in lines.items()]


def _read_lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    encoding = json.detect_encoding(data)  # UTF-8, -16 or -32, with or without a byte order mark
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(error.object[: error.start].decode(encoding, "replace")))
        raise CommandError(f"{path} line {number}: not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise CommandError(f"{path} is not a text file; save it as UTF-8")
    # Files joined with `cat` keep a byte order mark at each seam.
    return [line.removeprefix("\ufeff") for line in _LINE_END.split(text)]


def _meant_as_json(lines: list[str]) -> bool:
    """Goes by looks and not by parsing, so that broken JSON is never taken for plain text."""
    return bool(_JSON_OPENING.match(lines[0])) or any(map(_RECORD_KEY.match, lines))


def _parse_record(line: str, origin: str) -> Prompt:
    if line.lstrip().startswith("["):
        raise CommandError(f"{origin}: a JSON array; JSON Lines has one whole object a line")
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise CommandError(
            f"{origin}, column {error.colno}: not valid JSON ({error.msg.removesuffix(' at')}); "
            "JSON Lines has one whole object a line"
        ) from error
    if not isinstance(record, dict):
        raise CommandError(f'{origin}: expected one object a line, such as {{"prompt": "Hello"}}')
    answer = record.get("answer")
    return Prompt(_content(record, origin), origin, None if answer is None else str(answer))


def _content(record: dict[str, object], origin: str) -> str | Messages:
    # Tables exported as JSON Lines give every row both keys, one of them null.
    prompt, messages = record.get("prompt"), record.get("messages")
    if prompt is None and messages is None:
        keys = ", ".join(map(json.dumps, record)) or "none"
        raise CommandError(f'{origin}: needs a value for "prompt" or "messages" (keys: {keys})')
    if prompt is not None and messages is not None:
        raise CommandError(f'{origin}: has both "prompt" and "messages"; keep one')
    if messages is not None:
        return _check_messages(messages, origin)
    if not isinstance(prompt, str):
        raise CommandError(f'{origin}: "prompt" must be a string; a chat goes in "messages"')
    return prompt


def _check_messages(messages: object, origin: str) -> Messages:
    if not isinstance(messages, list):
        raise CommandError(f'{origin}: "messages" must be a list')
    for number, message in enumerate(messages, start=1):
        if not (
            isinstance(message, dict)
            and message.keys() == {"role", "content"}
            and all(isinstance(value, str) for value in message.values())
        ):
            raise CommandError(
                f'{origin}: message {number} must have just the strings "role" and "content"'
            )
    return messages
