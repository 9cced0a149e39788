"""UTF-8 text from a file or standard input, with any line ends."""

import re
import sys
from pathlib import Path

from truedraft_cli.output import CommandError

STDIN = Path("-")

# Not `str.splitlines`, which also splits at U+2028 and others that may stand in a prompt.
# Files joined with `cat` keep a byte order mark at each seam.
_LINE_END = re.compile(r"(?:\r\n|\r|\n)\ufeff?")
# Control codes that not even a terminal's log has.
_NOT_TEXT = re.compile(r"[\x00-\x06\x10-\x1a\x1c-\x1f]|\x1b\$")


def name_of(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def read_text(path: Path) -> str:
    """Every line end becomes a line feed."""
    name = name_of(path)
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
