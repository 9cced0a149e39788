"""One sequence's way through its grammar.

The grammars that a rank holds for its sequences.

Threads on which each grammar has one job at a time, so that a slow one cannot fill them all.
"""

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

Guesses = tuple[int, ...]

_FORBIDDEN = b""


class GrammarError(Exception):
    """Why a sequence cannot go on under its grammar."""


class Grammar:
    """The target's matcher computes one mask for each committed token, and nothing else.

    A `deep_copy` of a matcher shares its lexer, with the budget for states and any error. So
    guesses are tried on copies of the `guide`, which must have been compiled apart.
    """

    def __init__(self, matcher: LLMatcher, guide: LLMatcher | None) -> None:
        self._matcher = matcher
        self._guide = guide
        self._seconds = 0.0
        self._mask_count = 0
        self._forget_masks()

    def start(self, emitted: Sequence[int]) -> None:
        """Takes in a resumed request's tokens. Raises `GrammarError`.

        Masks use up budgets, so it computes every one that decoding did.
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
            if self._guide and not self._guide.consume_token(token):
                self._guide = None
        self._forget_masks()

    def mask_after(self, guesses: Guesses) -> bytes | None:
        """None if the grammar forbids the guesses, or cannot tell."""
        return self._look_up(guesses) or None

    def allows(self, guesses: Guesses, token: int) -> bool:
        """True also if it cannot tell."""
        mask = self._look_up(guesses)
        return mask is None or _has(mask, token)

    def forced(self, guesses: Guesses) -> int | None:
        """The token after the guesses, if the grammar allows only one."""
        mask = self.mask_after(guesses) or b""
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
        if self._guide:
            self._guide.compute_bitmask()

    def _forget_masks(self) -> None:
        self._scout: LLMatcher | None = None
        self._scouted: Guesses = ()
        self._masks: dict[Guesses, bytes | None] = {}

    def _look_up(self, guesses: Guesses) -> bytes | None:
        """None if there is no guide to ask."""
        if guesses not in self._masks:
            if guesses and not self.allows(guesses[:-1], guesses[-1]):
                self._masks[guesses] = _FORBIDDEN
            else:
                with self._timed():
                    self._masks[guesses] = self._scout_mask(guesses) if guesses else self._own()
        return self._masks[guesses]

    def _own(self) -> bytes:
        return self._compute(self._matcher) or _FORBIDDEN

    def _scout_mask(self, guesses: Guesses) -> bytes | None:
        if self._guide is None:
            return None
        if self._scout is None or guesses[: len(self._scouted)] != self._scouted:
            self._scout, self._scouted = self._guide.deep_copy(), ()
        further, self._scouted = guesses[len(self._scouted) :], guesses
        if not self._scout.consume_tokens(list(further)):
            return _FORBIDDEN
        mask = self._compute(self._scout)
        if mask is None:
            self._guide = None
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


Job = Callable[[], str | None]


class Turns:
    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "grammar")
        self._lock = threading.Lock()
        self._waiting: dict[str, deque[tuple[Job, Future[str | None]]]] = {}

    def submit(self, grammar: str, job: Job) -> Future[str | None]:
        outcome: Future[str | None] = Future()
        with self._lock:
            if grammar not in self._waiting:
                self._threads.submit(self._take_turn, grammar)
            self._waiting.setdefault(grammar, deque()).append((job, outcome))
        return outcome

    def close(self) -> None:
        """Cancels the jobs that have not started."""
        with self._lock:
            self._threads.shutdown(wait=False, cancel_futures=True)
            waiting, self._waiting = self._waiting, {}
        for jobs in waiting.values():
            for _, outcome in jobs:
                outcome.cancel()

    def _take_turn(self, grammar: str) -> None:
        with self._lock:
            if grammar not in self._waiting:
                return
            job, outcome = self._waiting[grammar].popleft()
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(job())
            except BaseException as error:
                outcome.set_exception(error)
        with self._lock:
            if self._waiting.get(grammar):
                self._threads.submit(self._take_turn, grammar)
            else:
                self._waiting.pop(grammar, None)


COMPILING_THREADS = 4
"""So that an ordinary grammar need not wait for a slow one."""


class GrammarStore:
    """Grammars compile beside the rounds.

    Each sequence's is compiled anew, since copies of a matcher would share their budgets. All that
    matchers then have in common is the vocabulary, which they only read.
    """

    def __init__(self, target: Checkpoint, tokenizer_json: str | None, guesses: bool) -> None:
        """`guesses` says whether any step may have drafts."""
        self._target = target
        self._tokenizer_json = tokenizer_json
        self._guesses = guesses
        self._grammars: dict[str, Grammar] = {}
        self._turns = Turns(COMPILING_THREADS)
        self.vocabulary = lru_cache(1)(self._load_vocabulary)

    def prepare(self, key: str, grammar: str, emitted: Sequence[int] = ()) -> Future[str | None]:
        """Gives why the grammar cannot be used, if so."""
        return self._turns.submit(grammar, partial(self._prepare, key, grammar, emitted))

    def get(self, key: str | None) -> Grammar | None:
        return None if key is None else self._grammars[key]

    def release(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._grammars.pop(key, None)

    def __len__(self) -> int:
        return len(self._grammars)

    def close(self) -> None:
        self._turns.close()

    def _prepare(self, key: str, grammar: str, emitted: Sequence[int]) -> str | None:
        vocabulary = self.vocabulary()
        if isinstance(vocabulary, str):
            return vocabulary
        matcher = new_matcher(vocabulary, grammar)
        if matcher.is_error():
            return f"the grammar does not compile: {' '.join(matcher.get_error().split())}"
        progress = Grammar(matcher, new_matcher(vocabulary, grammar) if self._guesses else None)
        try:
            progress.start(emitted)
        except GrammarError as error:
            return str(error)
        self._grammars[key] = progress
        return None

    def _load_vocabulary(self) -> LLTokenizer | str:
        target = self._target
        try:
            tokenizer = self._tokenizer_json or (target.folder / "tokenizer.json").read_text(
                "utf-8"
            )
            eos_token_ids = target.generation.eos_token_ids
            return load_vocabulary(tokenizer, target.config.vocab_size, eos_token_ids)
        except (OSError, ValueError) as error:
            return f"this model's tokenizer cannot be used with a grammar: {error}"
