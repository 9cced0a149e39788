"""The output of a batch, which is also all that a run keeps for the next.

Results are appended as they come, and sorted at the end. Each one's `id` has the format's version,
the request's number, the context length, and digests of the server and the request. So the file
itself says whose it is and what is missing. The index of its lines is on disk, to keep memory flat.
"""

import fcntl
import json
import os
import re
import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from truedraft_cli.batch.requests import DIGEST_BYTES, RESPONSES, Request
from truedraft_cli.batch.server import Identity, Reply
from truedraft_cli.output import CommandError

FORMAT_VERSION = 1

_DIGEST = f"[0-9a-f]{{{2 * DIGEST_BYTES}}}"
_NUMBER = "[1-9][0-9]{0,9}"
_ID = re.compile(
    rf"batch_req_v{FORMAT_VERSION}_(?P<number>{_NUMBER})"
    rf"_(?P<context>{_NUMBER})_(?P<server>{_DIGEST})_(?P<request>{_DIGEST})"
)
_OPENING = b'{"id": "batch_req_v%d_' % FORMAT_VERSION
_SLOT = struct.Struct(f"<QQ{DIGEST_BYTES}s?")
_ELSEWHERE = "give another --output, or delete it"
_CHANGED = "so the input or the options have changed: undo that to continue, or give a new --output"


class _Slot(NamedTuple):
    start: int
    length: int
    digest: bytes
    is_answer: bool


@contextmanager
def open_results(path: Path) -> Iterator["Results"]:
    """Locks the file and reads it. Only `begin` and what follows it change the file."""
    is_new = not path.exists()
    if not (is_new or path.is_file()):
        raise CommandError(f"--output must be a file that a later run can continue, not {path}")
    real = path.resolve()  # Sorting replaces the file, and must not replace a link to it.
    with writing(path):
        file = real.open("a+b", buffering=0)
    with file, tempfile.TemporaryFile(dir=real.parent, buffering=0) as index:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = _is_at(file, real)  # A run that has just ended has put another file there.
        except BlockingIOError:
            is_ours = False
        if not is_ours:
            raise CommandError(f"another run is writing {path}")
        try:
            yield Results(path, file, index)
        finally:
            if is_new and _is_at(file, real) and real.stat().st_size == 0:
                real.unlink()


def _is_at(file: BinaryIO, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


class Results:
    def __init__(self, path: Path, file: BinaryIO, index: BinaryIO) -> None:
        self._path, self._file, self._index = path, file, index
        self._server = ""
        self.context_length: int | None = None
        """That of the server that wrote the results so far."""
        self._end = self._count = self._last_answer = 0
        with writing(path), path.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                if not line.isspace():
                    self._read(number, line)
                if line.endswith(b"\n"):
                    self._end += len(line)

    def _read(self, number: int, line: bytes) -> None:
        try:
            result = json.loads(line)
            found, is_answer = _ID.fullmatch(result["id"]), _is_answer(result)
        except (ValueError, LookupError, TypeError, RecursionError):
            # A kill cuts a line short, and a loss of power leaves zeros in place of some.
            if _OPENING.startswith(line[: len(_OPENING)]) or (self._server and b"\0" in line):
                return
            found = None
        if found is None or self._server not in ("", found["server"]):
            is_newer = re.match(rb'\{"id": "batch_req_v(?!%d_)\d+_' % FORMAT_VERSION, line)
            what = "of a newer version" if is_newer else "not a result of this batch"
            raise CommandError(f"{self._path} exists, and line {number} is {what}: {_ELSEWHERE}")
        self._server, self.context_length = found["server"], int(found["context"])
        if line.endswith(b"\n"):
            slot = _Slot(self._end, len(line), bytes.fromhex(found["request"]), is_answer)
            self._note(int(found["number"]), slot)

    def has_answer(self, request: Request) -> bool:
        """Refuses a request whose place has the answer to another. An error counts for nothing."""
        slot = self._slot(request.number)
        if slot.is_answer and slot.digest != request.digest:
            raise CommandError(
                f"{self._path} has the answer to another request in the place of "
                f"{request.origin}, {_CHANGED}"
            )
        return slot.is_answer

    def set_count(self, count: int) -> None:
        """Refuses an answer beyond the input's end. An error there is dropped by the sort."""
        if self._last_answer > count:
            raise CommandError(
                f"{self._path} has an answer to request {self._last_answer}, and the input has "
                f"only {count}, {_CHANGED}"
            )
        self._count = count

    def begin(self, server: Identity) -> None:
        if self._server not in ("", server.digest):
            raise CommandError(
                f"{self._path} was written with another model, or with another name, chat template "
                f"or format for it: {_ELSEWHERE}"
            )
        if self.context_length not in (None, server.context_length):
            raise CommandError(
                f"{self._path} was written with a context of {self.context_length} tokens, not "
                f"{server.context_length}: give the server --context-length {self.context_length}"
            )
        self._server, self.context_length = server.digest, server.context_length
        with writing(self._path):
            self._file.truncate(self._end)

    def add(self, request: Request, reply: Reply | None) -> bool:
        """Returns whether it is an answer. `reply` is None for a request with a problem."""
        name = f"{request.number}_{self.context_length}_{self._server}_{request.digest.hex()}"
        result = _result(f"batch_req_v{FORMAT_VERSION}_{name}", request, reply)
        line, is_answer = f"{json.dumps(result)}\n".encode(), _is_answer(result)
        with writing(self._path):
            try:
                written = 0
                while written < len(line):
                    written += self._file.write(line[written:])
                self._note(request.number, _Slot(self._end, len(line), request.digest, is_answer))
            except OSError:
                self._file.truncate(self._end)
                raise
        self._end += len(line)
        return is_answer

    def sort(self) -> None:
        """Leaves the latest result of each request, in the input's order."""
        real = self._path.resolve()
        if not _is_at(self._file, real):
            raise CommandError(f"{self._path} was moved or replaced during the run")
        # The name is fixed, so that the next run replaces what a killed one left.
        temporary = real.with_name(f".{real.name}.truedraft-sorting")
        with writing(self._path):
            if self._is_sorted():
                os.fsync(self._file)
                return
            try:
                temporary.unlink(missing_ok=True)
                with temporary.open("xb") as file:
                    shutil.copymode(real, temporary)
                    for slot in self._slots():
                        file.write(os.pread(self._file.fileno(), slot.length, slot.start))
                    file.flush()
                    os.fsync(file)
                temporary.replace(real)
            finally:
                temporary.unlink(missing_ok=True)

    def _is_sorted(self) -> bool:
        position = 0
        for slot in self._slots():
            if slot.start != position:
                return False
            position += slot.length
        return position == self._end

    def _slots(self) -> Iterator[_Slot]:
        return map(self._slot, range(1, self._count + 1))

    def _slot(self, number: int) -> _Slot:
        data = os.pread(self._index.fileno(), _SLOT.size, number * _SLOT.size)
        return _Slot(*_SLOT.unpack(data.ljust(_SLOT.size, b"\0")))

    def _note(self, number: int, slot: _Slot) -> None:
        data, position = _SLOT.pack(*slot), number * _SLOT.size
        while data:  # A disk that fills up takes a part, and fails only on the rest.
            written = os.pwrite(self._index.fileno(), data, position)
            data, position = data[written:], position + written
        if slot.is_answer:
            self._last_answer = max(self._last_answer, number)


def _is_answer(result: dict[str, Any]) -> bool:
    return bool(result["response"] and result["response"]["status_code"] == HTTPStatus.OK)


def _result(name: str, request: Request, reply: Reply | None) -> dict[str, Any]:
    result: dict[str, Any] = {"id": name, "custom_id": request.custom_id}
    if len(request.ids) > 1:
        result["ids"] = request.ids
    if reply is None:
        error = {"code": "invalid_line", "message": request.problem}
        return result | {"response": None, "error": error}
    own = f"{request.number}{request.digest.hex()}"
    if reply.status == HTTPStatus.OK:
        _make_repeatable(reply.body, own, request)
    response = {"status_code": reply.status, "request_id": f"req_{own}", "body": reply.body}
    return result | {"response": response, "error": None}


def _make_repeatable(body: dict[str, Any], own: str, request: Request) -> None:
    """Replaces what differs between runs: drawn ids, times, cache hits and counts of drafts."""

    def rename(item: dict[str, Any], suffix: str) -> None:
        item["id"] = re.sub(r"(?<=[-_]).*", suffix, item["id"], count=1)

    rename(body, own)
    for index, item in enumerate(body["output"] if request.route == RESPONSES else ()):
        rename(item, f"{own}_{index}")
    usage = body["usage"]
    for part, names in (
        (body, ("created", "created_at", "completed_at")),
        (usage.get("prompt_tokens_details"), ("cached_tokens",)),
        (usage.get("input_tokens_details"), ("cached_tokens", "cache_write_tokens")),
        (
            usage.get("completion_tokens_details"),
            ("accepted_prediction_tokens", "rejected_prediction_tokens"),
        ),
    ):
        for name in names:
            if part and part.get(name):
                part[name] = 0
