"""A request in progress.

How one request speculates: its width, and the text that lookup searches for it.

Counts how one request's drafts fared.

Keeps slow grammars from stalling the requests that share their rounds.

What a request has produced so far, apart from its ids.
"""

import hashlib
from array import array
from collections import abc
from collections.abc import Mapping
from dataclasses import dataclass

from tokenizers import Tokenizer

from truedraft_cluster.protocol.engine import EngineRequest, Finish, FinishReason, SpecStats
from truedraft_cluster.scheduler.block_manager import BlockManager
from truedraft_cluster.scheduler.block_pool import Prefix
from truedraft_cluster.scheduler.detokenizer import AnswerStops, Detokenizer, StopStrings
from truedraft_workers.protocol.plan import (
    END_OF_PREDICTION,
    LEAD_IN_TOKENS,
    Logprob,
    Scoring,
    Step,
    StepResult,
)
from truedraft_workers.protocol.rank_config import Limits

PREDICTION_WIDTH = 8
"""For a request with a prediction and no width, on a replica whose own width is zero."""


class Drafting:
    def __init__(self, request: EngineRequest, limits: Limits, looks_up: bool) -> None:
        self.width = min(_wanted_width(request, limits), limits.widest)
        self.looks_up = looks_up or bool(request.prediction)
        self._history = ""
        if request.prediction:
            lead = request.prompt_ids[-LEAD_IN_TOKENS:] + request.prediction
            self._history = _as_text(lead) + END_OF_PREDICTION
        self.predicted = len(self._history)

    def history(self, tokens: abc.Sequence[int]) -> str:
        self._history += _as_text(tokens[len(self._history) - self.predicted :])
        return self._history


def _wanted_width(request: EngineRequest, limits: Limits) -> int:
    if request.width is not None:
        return request.width
    return limits.width or (PREDICTION_WIDTH if request.prediction else 0)


def _as_text(tokens: abc.Sequence[int]) -> str:
    return "".join(map(chr, tokens))


GRAMMAR_SHARE = 0.1
"""Of the time that others spend in rounds, what all slow grammars together may add."""
_FREE_MASK_SECONDS = 0.001
"""Ten times the usual mask."""
_GRACE_SECONDS = 0.01
"""A usual grammar has a few slower masks, its first above all."""
_LONE_SECONDS = 0.25
"""What a grammar may add to a round that has no other request. One that arrives waits for it."""
_NARROW_STEPS = 16


@dataclass(eq=False)
class Pace:
    """One sequence's account of the time that its grammar took."""

    owed_seconds: float = 0.0
    narrow_steps: int = 0
    """How many more steps go without drafts, each of which would need a mask."""

    @property
    def rests(self) -> bool:
        """Whether it sits out a round that has other work."""
        return self.owed_seconds > _GRACE_SECONDS

    def count_step(self, too_slow: bool) -> None:
        self.narrow_steps = _NARROW_STEPS if too_slow else max(0, self.narrow_steps - 1)


def settle(paces: abc.Sequence[Pace], ran: Mapping[Pace, StepResult], round_seconds: float) -> None:
    """Charges the grammars that ran, and lets all in debt share what the round earned."""
    if len(paces) == len(ran) == 1 and paces[0] in ran:
        pace = paces[0]
        pace.owed_seconds = 0.0
        pace.count_step(too_slow=_excess_seconds(ran[pace]) > _LONE_SECONDS)
        return
    if all(pace.rests for pace in ran):
        # Nobody else was kept waiting, so debts do not mount up.
        for pace in ran:
            pace.owed_seconds = min(pace.owed_seconds, _GRACE_SECONDS)
    for pace, result in ran.items():
        pace.owed_seconds = max(0.0, pace.owed_seconds + _excess_seconds(result))
    debtors = [pace for pace in paces if pace.owed_seconds]
    other_seconds = max(0.0, round_seconds - sum(each.grammar_seconds for each in ran.values()))
    for pace in debtors:
        earned_seconds = GRAMMAR_SHARE * other_seconds / len(debtors)
        pace.owed_seconds = max(0.0, pace.owed_seconds - earned_seconds)
    for pace in ran:
        pace.count_step(too_slow=pace.rests)


def _excess_seconds(result: StepResult) -> float:
    """A token whose mask was ready has its allowance too."""
    masks = max(result.grammar_masks, len(result.tokens))
    return result.grammar_seconds - _FREE_MASK_SECONDS * masks


class Acceptance:
    def __init__(self) -> None:
        self._proposed = 0
        self._passes_by_accepted: list[int] = []

    def add_pass(self, proposed: int, accepted: int) -> None:
        self._proposed += proposed
        self._passes_by_accepted += [0] * (accepted + 1 - len(self._passes_by_accepted))
        self._passes_by_accepted[accepted] += 1

    def stats(self, completion_tokens: int) -> SpecStats:
        passes = sum(self._passes_by_accepted)
        accepted = sum(drafts * count for drafts, count in enumerate(self._passes_by_accepted))
        return SpecStats(
            verify_ct=passes,
            num_correct_drafts=accepted,
            num_proposed_drafts=self._proposed,
            accept_rate=accepted / self._proposed if self._proposed else 0.0,
            accept_length=completion_tokens / passes if passes else 0.0,
            correct_drafts_histogram=tuple(self._passes_by_accepted),
        )


class Output:
    def __init__(
        self,
        request: EngineRequest,
        tokenizer: Tokenizer,
        eos_token_ids: frozenset[int],
        arrived_at: float,
    ) -> None:
        self._request = request
        self.stop_ids = request.stop_token_ids | (
            frozenset() if request.ignore_eos else eos_token_ids
        )
        prompt_ids = request.prompt_ids if request.continues_prompt else ()
        self._detokenizer = Detokenizer(tokenizer, request.shown_special_ids, prompt_ids)
        self._stops = (
            AnswerStops(request.stop, request.reasoning)
            if request.stop and request.reasoning
            else StopStrings(request.stop)
        )
        self._matched_stop: str | int | None = None
        self.tokens = 0
        self.reason: FinishReason | None = None

        self.acceptance = Acceptance()
        self.logits_hash = hashlib.sha256()
        self.prompt_logprobs: list[Logprob] = []
        self.cached_tokens = 0
        self.arrived_at = self.first_token_at = self.last_token_at = arrived_at

    @property
    def new_tokens(self) -> int:
        """Those that were not replayed. Timings and speculation figures are about these."""
        return max(0, self.tokens - len(self._request.emitted))

    def push(self, token: int) -> str:
        """The text that a token releases. If it ends the output, that is all the rest."""
        self.tokens += 1
        is_stop = token in self.stop_ids
        text = ""
        if not is_stop:
            text = self._stops.push(self._detokenizer.push(token), self._armed, token)
        is_last = is_stop or self.tokens == self._request.max_tokens
        if is_last and self._stops.matched is None:
            text += self.flush()
        if is_stop or self._stops.matched is not None:
            self.reason, self._matched_stop = "stop", self._stops.matched or token
        elif is_last:
            self.reason = "length"
        return text

    def flush(self) -> str:
        """All text not yet released, up to any stop string in it."""
        return self._stops.push(self._detokenizer.flush(), self._armed) + self._stops.flush()

    def finish(self, reason: FinishReason) -> Finish:
        return Finish(
            reason=reason,
            completion_tokens=self.tokens,
            spec=self.acceptance.stats(self.new_tokens),
            ttft_seconds=self.first_token_at - self.arrived_at,
            decode_seconds=self.last_token_at - self.first_token_at,
            logits_digest=self.logits_hash.hexdigest() if self._request.trace else None,
            cached_tokens=self.cached_tokens,
            matched_stop=self._matched_stop,
        )

    @property
    def _armed(self) -> bool:
        return self.tokens > self._request.min_tokens


class Sequence:
    """Its tokens and output outlive a preemption. Its pages do only if the cache keeps them."""

    def __init__(
        self,
        request: EngineRequest,
        holdings: BlockManager,
        output: Output,
        drafting: Drafting,
        prefix_cache: bool,
    ) -> None:
        self.request = request
        self.output = output
        self.tokens = array("i", request.prompt_ids)
        self.holdings = holdings
        self._drafting = drafting
        self._prefix = Prefix(request.cache_salt, self.tokens) if prefix_cache else None
        self.grammar_key: str | None = None
        self.pace = Pace()
        self.admitted = False
        self.prefilled = False
        """Whether the target has processed every token but the newest, and chose that one."""
        self.ended = False

    @property
    def processed(self) -> int:
        return self.holdings.target.length

    @property
    def width(self) -> int:
        return 0 if self.pace.narrow_steps else self._drafting.width

    @property
    def peak_positions(self) -> int:
        """The most positions that it can ever cache. The last token is never processed."""
        return len(self.request.prompt_ids) + self.request.max_tokens - 1

    @property
    def may_grow(self) -> bool:
        return self.holdings.target.capacity_tokens < self.peak_positions

    @property
    def reachable_positions(self) -> int:
        """How many positions it could cover without taking a page from another sequence."""
        return min(table.reachable_tokens for table in self.holdings.tables.values())

    def append(self, token: int, digest: bytes) -> str:
        """Adds a token of output, new or replayed, and returns the text that it releases."""
        self.output.logits_hash.update(digest)
        self.tokens.append(token)
        return self.output.push(token)

    def reuse_pages(self) -> None:
        """Starts from as much of its prefix as the cache has."""
        if self._prefix:
            self.holdings.start_from_cache(self._prefix.keys(0, self._skippable_positions))

    def keys_until(self, end: int) -> list[bytes]:
        """Of the pages that it would publish by processing the positions below `end`."""
        return self._prefix.keys(self.processed, end) if self._prefix else []

    def could_reuse(self, keys: set[bytes]) -> bool:
        """Whether a page is among these that it could then do without computing."""
        return not keys.isdisjoint(self.keys_until(self._skippable_positions))

    def cover(self, positions: int) -> None:
        self.holdings.resize(positions)

    def release(self) -> None:
        self.cover(0)
        self.prefilled = False

    def keep(self, target_length: int, draft_length: int) -> None:
        keys = self._prefix.all_keys() if self._prefix else ()
        self.holdings.settle(target_length, draft_length, len(self.tokens), keys)

    def step(self, end: int, width: int) -> Step:
        request, drafting = self.request, self._drafting
        target, draft = self.holdings.prepare(end + width)
        start = min(target.length, (draft or target).length)
        samples = end == len(self.tokens)
        looks_up = drafting.looks_up and width > 0
        return Step(
            tokens=tuple(self.tokens[start:end]),
            end=end,
            target=target,
            draft=draft,
            samples=samples,
            width=width,
            sampling=request.sampling,
            trace=request.trace,
            history=drafting.history(self.tokens) if looks_up else "",
            predicted=drafting.predicted if looks_up else 0,
            stop_ids=self.output.stop_ids,
            guessable=request.max_tokens - self.output.tokens - 1 if drafting.width else 0,
            stops_from=len(request.prompt_ids) + request.min_tokens if request.min_tokens else 0,
            prompt_length=len(request.prompt_ids),
            seen=self.tokens.tobytes() if samples and request.sampling.penalizes else b"",
            grammar=self.grammar_key,
            logprobs=request.logprobs,
            scoring=self._scoring(end),
        )

    @property
    def _skippable_positions(self) -> int:
        """It needs the logits of its last position, and of those before any token to score."""
        scored = len(self.output.prompt_logprobs)
        if self.request.prompt_logprobs is not None and scored < len(self.request.prompt_ids) - 1:
            return scored
        return len(self.tokens) - 1

    def _scoring(self, end: int) -> Scoring | None:
        if (top := self.request.prompt_logprobs) is None:
            return None
        start = len(self.output.prompt_logprobs) + 1
        tokens = self.request.prompt_ids[start : end + 1]
        return Scoring(start, tokens, top) if tokens else None
