"""Reads JSON that a client wrote.

Python's parser holds the GIL from start to end, which would stop the event loop. So long JSON is
parsed by a child process that runs this module, and comes back in pieces.
"""

import ctypes
import io
import json
import math
import os
import pickle
import re
import signal
import subprocess
import sys
from itertools import accumulate
from typing import NoReturn

from truedraft_cluster.protocol.errors import InvalidRequestError, OverloadedError
from truedraft_cluster.protocol.limits import MAX_JSON_ARRAYS, MAX_JSON_VALUES, MAX_NESTING

_LONG = 2**18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = dict(zip(b"[{]},", (1, 1, -1, -1, 0), strict=True))
_LONE_SURROGATE = re.compile(rb"\\ud(?:[89ab]..(?!\\ud[c-f])|[c-f](?<!\\ud[89ab]..\\ud.))")
_PR_SET_PDEATHSIG = 1


def parse_json(text: str | bytes, what: str) -> object:
    """Raises `InvalidRequestError`, whose message starts with `what`, such as "the body"."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    value, fault = _parse_in_child(data) if len(data) > _LONG else _parse(data)
    match fault:
        case None:
            return value
        case "encoding":
            raise InvalidRequestError(f"{what} is not valid UTF-8")
        case "nesting":
            raise InvalidRequestError(f"{what} is nested more than {MAX_NESTING} deep")
        case "values":
            raise InvalidRequestError(f"{what} has more than {MAX_JSON_VALUES} values")
        case "arrays":
            raise InvalidRequestError(f"{what} has more than {MAX_JSON_ARRAYS} arrays")
        case "surrogate":
            raise InvalidRequestError(f"{what} has a lone surrogate, which is not a character")
    raise InvalidRequestError(f"{what} is not valid JSON: {value}")


def _parse(data: bytes) -> tuple[object, str | None]:
    """The value, or else the kind of fault."""
    try:
        decoded = data.decode("utf-8-sig")
    except UnicodeError:
        return None, "encoding"
    # Every quote that is left bounds a string, and every backslash starts an escape.
    unescaped = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    marks = b"".join(unescaped.translate(None, _NOT_STRUCTURE).split(b'"')[::2])
    if MAX_NESTING + 1 in accumulate(map(_DEPTH_STEPS.__getitem__, marks)):
        return None, "nesting"
    if len(marks.translate(None, b"]}")) > MAX_JSON_VALUES:
        return None, "values"
    if marks.count(b"[") > MAX_JSON_ARRAYS:
        return None, "arrays"
    if _LONE_SURROGATE.search(unescaped.lower()):
        return None, "surrogate"
    try:
        return json.loads(decoded, parse_float=_finite, parse_constant=_refuse_number), None
    except ValueError as error:
        # Python's refusal of a very long integer goes on with advice for the programmer.
        return str(error).split("; use sys.")[0], "syntax"


def _finite(literal: str) -> float:
    number = float(literal)
    return number if math.isfinite(number) else _refuse_number(literal)


def _refuse_number(literal: str) -> NoReturn:
    raise ValueError(f"{literal[:32]} is not a finite number")


class _Frames(io.BytesIO):
    """The unpickler calls `read` for each 64 KiB, and only in Python can it give up the GIL."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size)


def _parse_in_child(data: bytes) -> tuple[object, str | None]:
    for _ in range(2):
        # In a group of its own, out of reach of Ctrl-C.
        command = [sys.executable, "-P", "-m", __name__]
        child = subprocess.run(command, input=data, capture_output=True, process_group=0)
        if child.returncode == 0:
            value, fault = pickle.load(_Frames(child.stdout))
            return value, fault
    raise OverloadedError("the process that parses long JSON was killed")


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    pickle.dump(_parse(sys.stdin.buffer.read()), sys.stdout.buffer)
    sys.stdout.flush()
    os._exit(0)  # Freeing millions of values would only keep the server waiting.
