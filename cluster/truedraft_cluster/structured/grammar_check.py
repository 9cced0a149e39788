"""Tries each grammar in another process before the ranks compile it in theirs."""

import asyncio
import contextlib
import hashlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass

from truedraft_cluster.protocol.errors import InvalidRequestError, OverloadedError, UnavailableError
from truedraft_cluster.structured import grammar_trial
from truedraft_cluster.structured.tools import TOOL_SCHEMA

CPU_SECONDS = 5.0
"""To compile a grammar and compute its first mask."""

# A grammar that needs longer than this starts again in a queue of its own, behind its like.
_QUICK_CPU_SECONDS = 0.25
_QUICK_TRIALS = 4
_MAX_QUICK_WAITING = 1024
_MAX_SLOW_WAITING = 8
_PATIENCE_SECONDS = 120.0
_REMEMBERED_VERDICTS = 1024

_POSITION = re.compile(r"(?:at )?(\d+)\(\d+\): ")
_EXCERPT = re.compile(r"\n +\d+ \| |\n<non-verbose/>")


@dataclass(frozen=True, slots=True)
class _Verdict:
    error: str | None = None
    slow: bool = False


class _Lane:
    def __init__(self, cpu_seconds: float, at_once: int, max_waiting: int) -> None:
        self.cpu_seconds = cpu_seconds
        self.turns = asyncio.Semaphore(at_once)
        self.room = at_once + max_waiting


class GrammarChecker:
    """For one event loop. It starts no process until it is first needed."""

    def __init__(
        self,
        tokenizer_json: str,
        vocab_size: int,
        eos_token_ids: Collection[int],
        cpu_seconds: float = CPU_SECONDS,
    ) -> None:
        self._process = _TrialProcess(tokenizer_json, vocab_size, eos_token_ids)
        self._quick = _Lane(_QUICK_CPU_SECONDS, _QUICK_TRIALS, _MAX_QUICK_WAITING)
        self._slow = _Lane(cpu_seconds, 1, _MAX_SLOW_WAITING)
        self._errors: OrderedDict[bytes, str | None] = OrderedDict()
        self._running: dict[bytes, asyncio.Task[str | None]] = {}

    async def check(self, grammar: str) -> None:
        key = hashlib.sha256(grammar.encode()).digest()
        if key in self._errors:
            self._errors.move_to_end(key)
            error = self._errors[key]
        else:
            if key not in self._running:
                task = self._running[key] = asyncio.create_task(self._find_error(grammar))
                task.add_done_callback(lambda _: self._remember(key))
            # Other requests may be waiting for the same verdict.
            error = await asyncio.shield(self._running[key])
        if error is not None:
            param = "tools" if error.startswith(TOOL_SCHEMA) else None
            raise InvalidRequestError(error, param=param)

    def close(self) -> None:
        self._process.close()

    def _remember(self, key: bytes) -> None:
        task = self._running.pop(key)
        if not task.cancelled() and task.exception() is None:
            self._errors[key] = task.result()
            if len(self._errors) > _REMEMBERED_VERDICTS:
                self._errors.popitem(last=False)

    async def _find_error(self, grammar: str) -> str | None:
        for lane in (self._quick, self._slow):
            verdict = await self._queue(grammar, lane)
            if not verdict.slow:
                return verdict.error and _explain(verdict.error, grammar)
        return f"the grammar is too complex: it takes over {self._slow.cpu_seconds:g} s to compile"

    async def _queue(self, grammar: str, lane: _Lane) -> _Verdict:
        if not lane.room:
            raise OverloadedError("too many grammars are waiting to be compiled")
        lane.room -= 1
        try:
            async with lane.turns:
                # The process may have been killed since the last trial. While it dies, it can
                # take one trial and refuse the next.
                for _ in range(3):
                    with contextlib.suppress(OSError):
                        async with asyncio.timeout(_PATIENCE_SECONDS):
                            return await self._try(grammar, lane.cpu_seconds)
        finally:
            lane.room += 1
        raise UnavailableError("the process that checks grammars does not answer")

    async def _try(self, grammar: str, cpu_seconds: float) -> _Verdict:
        connection = await asyncio.to_thread(self._process.connect)
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        try:
            writer.write(json.dumps([grammar, cpu_seconds]).encode() + b"\n")
            if await reader.readline() != grammar_trial.STARTED:
                raise ConnectionError
            line = await reader.readline()
        finally:
            writer.transport.abort()
        if not line:
            return _Verdict("it is too complex: compiling it runs out of stack or memory")
        return _Verdict(**json.loads(line))


class _TrialProcess:
    """Threads may share it."""

    def __init__(self, tokenizer_json: str, size: int, eos_token_ids: Collection[int]) -> None:
        self._input = (json.dumps([size, sorted(eos_token_ids)]), "\n", tokenizer_json)
        self._lock = threading.Lock()
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._closed = False

    def connect(self) -> socket.socket:
        """A socket to a new fork."""
        with self._lock:
            if self._closed:
                raise UnavailableError("the server is stopping")
            if self._child and self._child[0].poll() is not None:
                self._stop()
            self._child = self._child or self._start()
            ours, theirs = socket.socketpair()
            with theirs:
                try:
                    socket.send_fds(self._child[1], [b"."], [theirs.fileno()])
                except OSError:
                    ours.close()
                    self._stop()
                    raise
            return ours

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        with theirs, tempfile.TemporaryFile("w+", encoding="utf-8") as vocabulary:
            vocabulary.writelines(self._input)
            vocabulary.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", grammar_trial.__name__, str(theirs.fileno())],
                stdin=vocabulary,
                stdout=subprocess.DEVNULL,
                # A panic's message may quote the grammar.
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"TOKENIZERS_PARALLELISM": "false", "RUST_BACKTRACE": "0"},
                # Out of reach of Ctrl-C. A session of its own would undo its niceness.
                process_group=0,
            )
        return process, ours

    def _stop(self) -> None:
        if self._child:
            (process, control), self._child = self._child, None
            control.close()
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _explain(error: str, grammar: str) -> str:
    """llguidance's message, about the client's request in place of the grammar made from it."""
    what, cause = "the grammar", _EXCERPT.split(error)[0]
    if position := _POSITION.match(cause):
        cause = cause[position.end() :]
        above = grammar.split("\n")[: int(position[1]) - 1]
        if above and above[-1].startswith("// "):
            what = above[-1].removeprefix("// ")
    if cause == "NoExtensionBias":
        cause = "no text fits it"
    if "grammar.symbols.len()" in cause:
        cause = "it is too large: llguidance holds at most 65,525 symbols"
    # A regex's error comes after two copies of the regex, which may be long.
    cause = cause.rpartition("\nerror: ")[2]
    return f"{what} cannot be used: {cause.removeprefix('failed to compile JSON schema: ')}"
