"""Parses what a client wrote, within limits and without stalling the event loop.

Native parsers hold the GIL from start to end, and can take sixty times the input's size in memory.
So long input is parsed by a child process that runs this module, which must stay quick to import.
It cannot use `frontend/process_pool.py`, whose pools need an event loop: parsing is also called
from threads, and from those pools' own workers.
"""

import ctypes
import gc
import io
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, TypeVar

from truedraft_cluster.protocol.errors import InvalidRequestError, OverloadedError
from truedraft_cluster.protocol.limits import MAX_JSON_ARRAYS, MAX_JSON_VALUES, MAX_NESTING

_LONG_JSON_BYTES = 2**18
_CHILD_MEMORY_BYTES = 512 * 2**20
_PR_SET_PDEATHSIG = 1
_TOO_DEEP = f"is nested more than {MAX_NESTING} deep"

_T = TypeVar("_T")


def parse_json(text: str | bytes, what: str) -> object:
    """Raises `InvalidRequestError`, whose message starts with `what`, such as "the body"."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    return run_parser(_load_json, data, what, in_child=len(data) > _LONG_JSON_BYTES)


def run_parser(parser: Callable[[bytes], _T], data: bytes, what: str, in_child: bool) -> _T:
    """`parser` refuses with a `ValueError` that goes on from `what`, and never quotes the data."""
    try:
        return _run_in_child(parser, data) if in_child else parser(data)
    except ValueError as error:
        raise InvalidRequestError(f"{what} {error}", loggable=f"the input {error}") from None


def _load_json(data: bytes) -> object:
    try:
        value = json.loads(data.decode("utf-8-sig"))
    except UnicodeError:
        raise ValueError("is not valid UTF-8") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        # Python's refusal of a very long integer goes on with advice for the programmer.
        raise ValueError(f"is not valid JSON: {str(error).split('; use sys.')[0]}") from None
    _check_shape(value)
    try:
        # Python reads two things that it refuses to write, and that JSON does not have.
        json.dumps(value, ensure_ascii=False, allow_nan=False, check_circular=False).encode()
    except UnicodeError:
        raise ValueError("has a lone surrogate, which is not a character") from None
    except ValueError:
        raise ValueError("has a value that is not a finite number") from None
    return value


def _check_shape(value: object) -> None:
    level: Iterable[object] = [value]
    values = arrays = 0
    for _ in range(MAX_NESTING + 1):
        containers = [each for each in level if isinstance(each, list | dict)]
        if not containers:
            return
        values += sum(map(len, containers))
        if values > MAX_JSON_VALUES:
            raise ValueError(f"has more than {MAX_JSON_VALUES} values")
        arrays += sum(isinstance(each, list) for each in containers)
        if arrays > MAX_JSON_ARRAYS:
            raise ValueError(f"has more than {MAX_JSON_ARRAYS} arrays")
        level = chain.from_iterable(c.values() if isinstance(c, dict) else c for c in containers)
    raise ValueError(_TOO_DEEP)


class PickleReader(io.BytesIO):
    """The unpickler calls `read` for each 64 KiB, and only in Python can it give up the GIL."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _run_in_child(parser: Callable[[bytes], Any], data: bytes) -> Any:
    command, job = [sys.executable, "-P", "-m", __name__], pickle.dumps((parser, data))
    for _ in range(2):
        # A process group of its own keeps the child out of reach of Ctrl-C.
        child = subprocess.run(command, input=job, capture_output=True, process_group=0)
        if child.returncode == 0:
            value, complaint = pickle.load(PickleReader(child.stdout))
            if complaint:
                raise ValueError(complaint)
            return value
    raise OverloadedError("the process that parses long requests was killed")


def _child_main() -> None:
    die_with_parent()
    gc.disable()
    parser, data = pickle.load(sys.stdin.buffer)
    resource.setrlimit(resource.RLIMIT_DATA, (_CHILD_MEMORY_BYTES, _CHILD_MEMORY_BYTES))
    complaint = None
    try:
        value = parser(data)
        result = pickle.dumps((value, None))
    except ValueError as error:
        complaint = str(error)
    except MemoryError:
        complaint = f"has too many parts to parse in {_CHILD_MEMORY_BYTES >> 20} MiB of memory"
    sys.stdout.buffer.write(pickle.dumps((None, complaint)) if complaint else result)
    sys.stdout.flush()
    os._exit(0)  # Freeing the millions of objects in `value` would only keep the server waiting.


if __name__ == "__main__":
    _child_main()
