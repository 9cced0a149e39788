"""The program in which grammars are tried, where a crash or a runaway harms nobody.

It loads the vocabulary from standard input, and forks for each socket that the server passes it.
The fork reads a line with a trial, says that it has started, and answers with a line. Every process
here ends when the server's end of its socket closes.
"""

import contextlib
import json
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

import psutil
from llguidance import LLTokenizer

from truedraft_workers.utils.llguidance import load_vocabulary, new_matcher

STARTED = b"started\n"
MEMORY_BYTES = 2**30

# A quarter of the ranks', so that what would overflow theirs overflows this first.
_STACK_BYTES = 2 * 2**20
_NICENESS = 10
_POLL_SECONDS = 0.02


def _serve(control: socket.socket) -> None:
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The kernel then reaps the forks.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    vocabulary = _load()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _run_trial(connection, vocabulary)
                finally:
                    os._exit(1)


def _load() -> LLTokenizer | str:
    size, eos_token_ids = json.loads(sys.stdin.buffer.readline())
    try:
        return load_vocabulary(sys.stdin.buffer.read().decode(), size, eos_token_ids)
    except ValueError as error:
        return f"llguidance cannot use this model's tokenizer: {error}"


def _run_trial(connection: socket.socket, vocabulary: LLTokenizer | str) -> None:
    connection.setblocking(True)
    grammar, cpu_seconds = json.loads(connection.makefile("rb").readline())
    connection.sendall(STARTED)
    if isinstance(vocabulary, str):
        _answer(connection, {"error": vocabulary})
    _limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + MEMORY_BYTES)
    # In case the loop below cannot get the GIL.
    _limit(resource.RLIMIT_CPU, int(cpu_seconds) + 2)
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(
        target=lambda: _answer(connection, {"error": _find_error(vocabulary, grammar)})
    )
    thread.start()
    # CPU time, so that a busy machine does not make a grammar too slow.
    while thread.is_alive() and not select.select([connection], [], [], _POLL_SECONDS)[0]:
        if time.process_time() > cpu_seconds:
            _answer(connection, {"slow": True})


def _find_error(vocabulary: LLTokenizer, grammar: str) -> str | None:
    matcher = new_matcher(vocabulary, grammar)
    if not matcher.is_error():
        if warnings := matcher.get_grammar_warnings():
            return warnings[0]
        matcher.compute_bitmask()
    return matcher.get_error() or None


def _limit(kind: int, value: int) -> None:
    # It fails where the limit is already lower.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(kind, (value, value))


def _answer(connection: socket.socket, verdict: dict[str, object]) -> NoReturn:
    connection.sendall(json.dumps(verdict).encode() + b"\n")
    os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
