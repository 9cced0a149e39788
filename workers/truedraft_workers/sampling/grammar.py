"""Grammar masks for structured output, for committed tokens and for drafts."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial

from llguidance import LLMatcher, LLTokenizer

from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.utils.llguidance import load_vocabulary, new_matcher

DraftPath = tuple[int, ...]
"""The draft tokens on one path from the last committed token."""
_Job = Callable[[], str | None]

_COMPILING_THREADS = 4
"""There are several, so that an ordinary grammar need not wait for a slow one."""
_FORBIDDEN = b""


class GrammarError(Exception):
    """Why a sequence cannot go on under its grammar."""


class Grammar:
    """One sequence's state in its grammar.

    A `deep_copy` of a matcher shares its lexer, including the budget for states and any error. So
    that drafts cannot change when that budget runs out, `matcher` sees only committed tokens, and
    drafts are tried on copies of `draft_matcher`, which must have been compiled separately.
    """

    def __init__(self, matcher: LLMatcher, draft_matcher: LLMatcher | None) -> None:
        self._matcher = matcher
        self._draft_matcher = draft_matcher
        self._seconds = 0.0
        self._mask_count = 0
        self._forget_masks()

    def start(self, emitted: Sequence[int]) -> None:
        """Replays the tokens of a resumed request. Raises `GrammarError`.

        Masks use up llguidance's budgets, so it computes every mask that decoding did.
        """
        for index, token in enumerate(emitted):
            self._prepare_masks()
            if not _has(self.mask(), token):
                raise GrammarError(f"the grammar forbids emitted token {token}, at index {index}")
            self.commit(token)
        # The first mask has a larger budget than the others, and must not be spent in a round.
        self._prepare_masks()
        self.take_work()

    def mask(self) -> bytes:
        """A bit for each token that may come next. Raises `GrammarError`."""
        mask = self._look_up(())
        if not mask:
            cause = self._matcher.get_error().partition("\n")[0]
            raise GrammarError(f"the grammar is too complex to go on: {cause}")
        return mask

    def commit(self, token: int) -> None:
        with self._timed():
            self._matcher.consume_token(token)
            if self._draft_matcher and not self._draft_matcher.consume_token(token):
                self._draft_matcher = None
        self._forget_masks()

    def mask_after(self, drafts: DraftPath) -> bytes | None:
        """None if the grammar forbids the drafts, or cannot tell."""
        return self._look_up(drafts) or None

    def allows(self, drafts: DraftPath, token: int) -> bool:
        """Also true if the grammar cannot tell."""
        mask = self._look_up(drafts)
        return mask is None or _has(mask, token)

    def forced(self, drafts: DraftPath) -> int | None:
        """The token after the drafts, if the grammar allows only one."""
        mask = self.mask_after(drafts) or b""
        if mask.count(0) != len(mask) - 1:
            return None
        rest = mask.lstrip(b"\0")
        first = 8 * (len(mask) - len(rest))
        return first + rest[0].bit_length() - 1 if rest[0].bit_count() == 1 else None

    def take_work(self) -> tuple[int, float]:
        """The masks computed and the seconds spent since the last call."""
        work = self._mask_count, self._seconds
        self._mask_count, self._seconds = 0, 0.0
        return work

    def _prepare_masks(self) -> None:
        self._look_up(())
        if self._draft_matcher:
            self._draft_matcher.compute_bitmask()

    def _forget_masks(self) -> None:
        self._copy: LLMatcher | None = None
        self._copy_path: DraftPath = ()
        self._masks: dict[DraftPath, bytes | None] = {}

    def _look_up(self, drafts: DraftPath) -> bytes | None:
        """None if the draft matcher is missing or has run out of budget."""
        if drafts not in self._masks:
            if drafts and not self.allows(drafts[:-1], drafts[-1]):
                self._masks[drafts] = _FORBIDDEN
            else:
                with self._timed():
                    self._masks[drafts] = self._draft_mask(drafts) if drafts else self._next_mask()
        return self._masks[drafts]

    def _next_mask(self) -> bytes:
        return self._compute(self._matcher) or _FORBIDDEN

    def _draft_mask(self, drafts: DraftPath) -> bytes | None:
        if self._draft_matcher is None:
            return None
        if self._copy is None or drafts[: len(self._copy_path)] != self._copy_path:
            self._copy, self._copy_path = self._draft_matcher.deep_copy(), ()
        further, self._copy_path = drafts[len(self._copy_path) :], drafts
        if not self._copy.consume_tokens(list(further)):
            return _FORBIDDEN
        mask = self._compute(self._copy)
        if mask is None:
            self._draft_matcher = None
        return mask

    def _compute(self, matcher: LLMatcher) -> bytes | None:
        self._mask_count += 1
        mask = matcher.compute_bitmask()
        return None if matcher.is_error() else mask

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - started


def _has(mask: bytes, token: int) -> bool:
    return 0 <= token < 8 * len(mask) and bool(mask[token // 8] >> token % 8 & 1)


class _FairExecutor:
    """Runs one job at a time for each grammar, so that a slow grammar cannot fill all threads."""

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "grammar")
        self._lock = threading.Lock()
        self._waiting: dict[str, deque[tuple[_Job, Future[str | None]]]] = {}

    def submit(self, grammar: str, job: _Job) -> Future[str | None]:
        future: Future[str | None] = Future()
        with self._lock:
            if grammar not in self._waiting:
                self._threads.submit(self._run_next, grammar)
            self._waiting.setdefault(grammar, deque()).append((job, future))
        return future

    def close(self) -> None:
        """Cancels the jobs that have not started."""
        with self._lock:
            self._threads.shutdown(wait=False, cancel_futures=True)
            waiting, self._waiting = self._waiting, {}
        for jobs in waiting.values():
            for _, future in jobs:
                future.cancel()

    def _run_next(self, grammar: str) -> None:
        with self._lock:
            if grammar not in self._waiting:
                return
            job, future = self._waiting[grammar].popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
        with self._lock:
            if self._waiting.get(grammar):
                self._threads.submit(self._run_next, grammar)
            else:
                self._waiting.pop(grammar, None)


class GrammarStore:
    """A rank's grammars, which compile in the background while rounds go on.

    Each sequence's grammar is compiled anew, since copies of a matcher would share their budgets.
    Matchers then share only the vocabulary, which they never change.
    """

    def __init__(self, target: Checkpoint, tokenizer_json: str | None, has_drafts: bool) -> None:
        self._target = target
        self._tokenizer_json = tokenizer_json
        self._has_drafts = has_drafts
        self._grammars: dict[str, Grammar] = {}
        self._executor = _FairExecutor(_COMPILING_THREADS)
        self.vocabulary = lru_cache(1)(self._load_vocabulary)

    def prepare(self, key: str, grammar: str, emitted: Sequence[int] = ()) -> Future[str | None]:
        """The future's result is why the grammar cannot be used, or None."""
        return self._executor.submit(grammar, partial(self._prepare, key, grammar, emitted))

    def get(self, key: str | None) -> Grammar | None:
        return None if key is None else self._grammars[key]

    def release(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._grammars.pop(key, None)

    def __len__(self) -> int:
        return len(self._grammars)

    def close(self) -> None:
        self._executor.close()

    def _prepare(self, key: str, grammar: str, emitted: Sequence[int]) -> str | None:
        vocabulary = self.vocabulary()
        if isinstance(vocabulary, str):
            return vocabulary
        matcher = new_matcher(vocabulary, grammar)
        if matcher.is_error():
            return f"the grammar does not compile: {' '.join(matcher.get_error().split())}"
        state = Grammar(matcher, new_matcher(vocabulary, grammar) if self._has_drafts else None)
        try:
            state.start(emitted)
        except GrammarError as error:
            return str(error)
        self._grammars[key] = state
        return None

    def _load_vocabulary(self) -> LLTokenizer | str:
        target = self._target
        try:
            path = target.folder / "tokenizer.json"
            tokenizer = self._tokenizer_json or path.read_text("utf-8")
            eos_token_ids = target.generation.eos_token_ids
            return load_vocabulary(tokenizer, target.config.vocab_size, eos_token_ids)
        except (OSError, ValueError) as error:
            return f"this model's tokenizer cannot be used with a grammar: {error}"
