"""Text files as editors save them: UTF-8, -16 or -32, with any line ends."""

import json
import re
import sys
from pathlib import Path

from truedraft_cli.errors import CommandError

STDIN = Path("-")

# Not `str.splitlines`, which also splits at U+2028 and others that may stand in a prompt.
# Files joined with `cat` keep a byte order mark at each seam.
_LINE_END = re.compile(r"(?:\r\n|\r|\n)\ufeff?")
# Control codes that not even a terminal's log has, as when UTF-16 or ISO 2022 is read as UTF-8.
_NOT_TEXT = re.compile(r"[\x00-\x06\x10-\x1a\x1c-\x1f]|\x1b\$")
_DOS_END_OF_FILE = re.compile(r"\x1a\s*\Z")
_UNMARKED_UTF_16 = ("utf-16-le", "utf-16-be")


def name_of(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def read_text(path: Path) -> str:
    """Every line end becomes a line feed."""
    name = name_of(path)
    if path == STDIN and sys.stdin is None:
        raise CommandError("cannot read standard input: it is closed")
    try:
        data = sys.stdin.buffer.read() if path == STDIN else path.read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror}") from error
    encoding = json.detect_encoding(data)  # By the byte order mark, or else the first zero bytes
    try:
        text = _LINE_END.sub("\n", data.decode(encoding)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line = len(_LINE_END.split(before))
        expected = error.encoding[: len("utf-16")].upper()
        raise CommandError(f"{name} line {line}: not {expected} text; save it as UTF-8") from error
    text = _DOS_END_OF_FILE.sub("", text)
    if (position := _find_garbage(text, encoding)) is not None:
        line = text.count("\n", 0, position) + 1
        raise CommandError(
            f"{name} line {line}: not a text file, or UTF-16 or -32 that needs a byte order mark; "
            "save it as UTF-8"
        )
    return text


def _find_garbage(text: str, encoding: str) -> int | None:
    if found := _NOT_TEXT.search(text):
        return found.start()
    # A first character such as U+4E00 has its zero byte on the other side, and misleads the guess.
    if encoding in _UNMARKED_UTF_16 and "\n" not in text:
        return None if 2 * sum(map(str.isascii, text)) > len(text) else 0
    return None
