"""Compiles each grammar in a worker process before the ranks compile it in theirs.

A grammar can crash llguidance or keep it busy for minutes, which in a rank would stop the replica.
"""

import asyncio
import hashlib
import os
import re
import resource
import threading
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
from llguidance import LLTokenizer

from truedraft_cluster.frontend.process_pool import (
    FAST_CPU_SECONDS,
    FAST_WORKERS,
    CrashError,
    ForkServer,
    OverLimitError,
    ProcessPool,
)
from truedraft_cluster.protocol.errors import InvalidRequestError, OverloadedError
from truedraft_cluster.protocol.limits import MAX_GRAMMAR_SECONDS
from truedraft_cluster.structured.tools import TOOL_SCHEMA
from truedraft_workers.utils.llguidance import load_vocabulary, new_matcher

_MAX_FAST_JOBS = FAST_WORKERS + 1024
_MAX_SLOW_JOBS = 1 + 8
_CACHED_RESULTS = 1024
_MEMORY_BYTES = 2**30
# A quarter of the ranks' stack, so that what would overflow theirs overflows this first.
_STACK_BYTES = 2 * 2**20
_NICENESS = 10

_POSITION = re.compile(r"(?:at )?(\d+)\(\d+\): ")
_EXCERPT = re.compile(r"\n +\d+ \| |\n<non-verbose/>")


class GrammarChecker:
    """Lives on one event loop. It starts no process until the first grammar comes."""

    def __init__(
        self,
        tokenizer_json: str,
        vocab_size: int,
        eos_token_ids: Collection[int],
        cpu_seconds: float = MAX_GRAMMAR_SECONDS,
    ) -> None:
        self._server = ForkServer(partial(_load, tokenizer_json, vocab_size, eos_token_ids))
        self._pools = (
            (ProcessPool(self._server, FAST_WORKERS, FAST_CPU_SECONDS), _MAX_FAST_JOBS),
            (ProcessPool(self._server, 1, cpu_seconds), _MAX_SLOW_JOBS),
        )
        self._cpu_seconds = cpu_seconds
        self._errors: OrderedDict[bytes, str | None] = OrderedDict()
        self._running: dict[bytes, asyncio.Task[str | None]] = {}

    async def check(self, grammar: str) -> None:
        """Raises `InvalidRequestError` unless the grammar compiles and has a first mask."""
        key = hashlib.sha256(grammar.encode()).digest()
        if key in self._errors:
            self._errors.move_to_end(key)
            error = self._errors[key]
        else:
            if key not in self._running:
                task = self._running[key] = asyncio.create_task(self._find_error(grammar))
                task.add_done_callback(lambda _: self._remember(key))
            # Other requests may be waiting for the same result.
            error = await asyncio.shield(self._running[key])
        if error is not None:
            raise InvalidRequestError(
                error, param="tools" if error.startswith(TOOL_SCHEMA) else None
            )

    def close(self) -> None:
        self._server.close()

    def _remember(self, key: bytes) -> None:
        task = self._running.pop(key)
        if not task.cancelled() and task.exception() is None:
            self._errors[key] = task.result()
            if len(self._errors) > _CACHED_RESULTS:
                self._errors.popitem(last=False)

    async def _find_error(self, grammar: str) -> str | None:
        for pool, max_jobs in self._pools:
            if pool.jobs >= max_jobs:
                raise OverloadedError("too many grammars are waiting to be compiled")
            with suppress(OverLimitError):
                try:
                    error = await pool.run(_compile_within_limits, grammar)
                except CrashError:
                    error = "it is too complex: compiling it runs out of stack or memory"
                return error and _explain(error, grammar)
        return f"the grammar is too complex: it takes over {self._cpu_seconds:g} s to compile"


def _explain(error: str, grammar: str) -> str:
    """Rewords llguidance's message to be about the request, not the grammar made from it."""
    if "doesn't satisfy the grammar" in error:
        return (
            "the JSON that the last message begins cannot be continued: it must fit the schema, "
            'on one line, with ", " and ": " as separators'
        )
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


# The rest runs in the child processes.


def _load(tokenizer_json: str, size: int, eos_token_ids: Collection[int]) -> LLTokenizer | str:
    os.nice(_NICENESS)
    try:
        return load_vocabulary(tokenizer_json, size, eos_token_ids)
    except ValueError as error:
        return f"llguidance cannot use this model's tokenizer: {error}"


def _compile_within_limits(vocabulary: LLTokenizer | str, grammar: str) -> str | None:
    if isinstance(vocabulary, str):
        return vocabulary
    most = psutil.Process().memory_info().vms + _MEMORY_BYTES
    with suppress(ValueError, OSError):  # The limit is already lower.
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    threading.stack_size(_STACK_BYTES)
    return ThreadPoolExecutor(1).submit(_compile, vocabulary, grammar).result()


def _compile(vocabulary: LLTokenizer, grammar: str) -> str | None:
    matcher = new_matcher(vocabulary, grammar)
    if not matcher.is_error():
        if warnings := matcher.get_grammar_warnings():
            return warnings[0]
        matcher.compute_bitmask()
    return matcher.get_error() or None
