"""A request in progress: its tokens, its page tables, and the output that it has produced."""

import hashlib
import uuid
from array import array
from bisect import bisect_right
from collections.abc import Container, Iterable
from dataclasses import replace
from itertools import accumulate
from operator import attrgetter

from tokenizers import Tokenizer

from truedraft_cluster.protocol.engine import EngineRequest, Finish, FinishReason, SpecStats
from truedraft_cluster.scheduler.block_tables import BlockTables
from truedraft_cluster.scheduler.detokenizer import AnswerStops, Detokenizer, StopStrings
from truedraft_cluster.scheduler.grammar_throttle import GrammarThrottle
from truedraft_cluster.structured.reasoning_budget import BudgetTracker
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.protocol.image import Image
from truedraft_workers.protocol.plan import (
    END_OF_PREDICTION,
    LEAD_IN_TOKENS,
    CacheState,
    Logprob,
    Scoring,
    Step,
)
from truedraft_workers.protocol.rank_config import Limits

_PREDICTION_WIDTH = 8
"""The draft width of a request that has a prediction, if nothing else sets one."""
_NO_TOKEN_ID = -1
"""Precedes an image in a page's hash, so that no tokens can spell one."""


class Output:
    """Turns a request's tokens into text, decides when it ends, and keeps its statistics."""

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
        self.budget = BudgetTracker(request.budget, request.reasoning)
        self._matched_stop: str | int | None = None
        self.tokens = 0
        self.reason: FinishReason | None = None

        self._proposed_drafts = 0
        self._passes_by_accepted: list[int] = []
        self.logits_hash = hashlib.sha256()
        self.prompt_logprobs: list[Logprob] = []
        self.cached_tokens = 0
        self.arrived_at = self.first_token_at = self.last_token_at = arrived_at

    @property
    def new_tokens(self) -> int:
        """The tokens that were not replayed, which timings and speculation figures cover."""
        return max(0, self.tokens - len(self._request.emitted))

    def push(self, token: int) -> str:
        """Returns the text that a token releases, which for the last token is all that is left."""
        self.tokens += 1
        is_stop = token in self.stop_ids
        text = ""
        if not is_stop:
            piece = self._detokenizer.push(token)
            if self.budget.watches(token):
                self.budget.push(token, piece, self._detokenizer.within_character)
            text = self._stops.push(piece, self._may_stop, token)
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
        return self._stops.push(self._detokenizer.flush(), self._may_stop) + self._stops.flush()

    def count_pass(self, proposed: int, accepted: int) -> None:
        self._proposed_drafts += proposed
        self._passes_by_accepted += [0] * (accepted + 1 - len(self._passes_by_accepted))
        self._passes_by_accepted[accepted] += 1

    def finish(self, reason: FinishReason) -> Finish:
        return Finish(
            reason=reason,
            completion_tokens=self.tokens,
            spec=self._spec_stats(),
            ttft_seconds=self.first_token_at - self.arrived_at,
            decode_seconds=self.last_token_at - self.first_token_at,
            logits_digest=self.logits_hash.hexdigest() if self._request.trace else None,
            cached_tokens=self.cached_tokens,
            matched_stop=self._matched_stop,
        )

    def _spec_stats(self) -> SpecStats:
        passes, proposed = sum(self._passes_by_accepted), self._proposed_drafts
        accepted = sum(drafts * count for drafts, count in enumerate(self._passes_by_accepted))
        return SpecStats(
            verify_ct=passes,
            num_correct_drafts=accepted,
            num_proposed_drafts=proposed,
            accept_rate=accepted / proposed if proposed else 0.0,
            accept_length=self.new_tokens / passes if passes else 0.0,
            correct_drafts_histogram=tuple(self._passes_by_accepted),
        )

    @property
    def _may_stop(self) -> bool:
        return self.tokens > self._request.min_tokens


class Sequence:
    """Its tokens and output outlive a preemption. Its pages do only if the cache keeps them."""

    def __init__(
        self,
        request: EngineRequest,
        tables: BlockTables,
        output: Output,
        limits: Limits,
        looks_up: bool,
        shares_images: bool = True,
    ) -> None:
        self.request = request
        self.tables = tables
        self.output = output
        self.tokens = array("i", request.prompt_ids)
        self.grammar_key: str | None = None
        self.throttle = GrammarThrottle()
        self.admitted = False
        self.prefilled = False
        """Whether the target has processed every token but the newest, and chose that one."""
        self.ended = False

        usual_width = limits.width or (_PREDICTION_WIDTH if request.prediction else 0)
        self._width = min(usual_width if request.width is None else request.width, limits.widest)
        self._looks_up = looks_up or bool(request.prediction)
        self._history = prediction_text(request)
        self._predicted = len(self._history)
        self._page_keys: list[bytes] = []
        # The salt is hashed to a fixed length, so that none can spell another salt plus tokens.
        salt = hashlib.sha256(request.cache_salt.encode(errors="surrogatepass"))
        self._prefix_hash = hashlib.sha256(salt.digest())
        self._image_salt = salt.digest() if shares_images else uuid.uuid4().bytes
        self._rope_shifts = [0, *accumulate(image.rope_shift for image in request.images)]
        self._whole_images = bool(limits.whole_image)

    @property
    def processed(self) -> int:
        return self.tables.target.length

    @property
    def width(self) -> int:
        return 0 if self.throttle.undrafted_steps else self.output.budget.narrowed(self._width)

    @property
    def peak_positions(self) -> int:
        """The most positions that it can ever cache. The last token is never processed."""
        return len(self.request.prompt_ids) + self.request.max_tokens - 1

    @property
    def may_grow(self) -> bool:
        return self.tables.target.capacity_tokens < self.peak_positions

    @property
    def skippable_positions(self) -> int:
        """The longest usable cache hit, which stops short of positions whose logits are needed."""
        scored = len(self.output.prompt_logprobs)
        if self.request.prompt_logprobs is not None and scored < len(self.request.prompt_ids) - 1:
            return scored
        return len(self.tokens) - 1

    def append(self, token: int, digest: bytes) -> str:
        """Adds a token of output, new or replayed, and returns the text that it releases."""
        self.output.logits_hash.update(digest)
        self.tokens.append(token)
        return self.output.push(token)

    def page_keys(self) -> list[bytes]:
        """Each full page's prefix-cache key: a hash of the salt and all inputs up to its end."""
        for page in range(len(self._page_keys), len(self.tokens) // PAGE_TOKENS):
            start, end = page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS
            for image in self._images_in(start, end):
                self._prefix_hash.update(array("i", (_NO_TOKEN_ID, image.start)))
                self._prefix_hash.update(image.digest)
            self._prefix_hash.update(self.tokens[start:end])
            self._page_keys.append(self._prefix_hash.digest())
        return self._page_keys

    def reusable_keys(self) -> list[bytes]:
        """The keys of the pages that a cache hit may supply."""
        return self.page_keys()[: self.skippable_positions // PAGE_TOKENS]

    @property
    def next_image(self) -> Image | None:
        """The first that the target has not wholly processed."""
        images, index = self.request.images, self._images_before(self.processed)
        return images[index] if index < len(images) else None

    def image_key(self, image: Image) -> bytes:
        return self._image_salt + image.digest

    def chunk_end(self, budget: int, encoded: Container[bytes]) -> int:
        """A chunk of prefill has at most one image, and all the rest of one that must be whole.

        It stops before an image that is not `encoded` yet, and so may be empty.
        """
        end = min(len(self.tokens), self.processed + budget)
        if states := self.tables.recurrent:
            end = states.chunk_end(end)
        if not (images := self._images_in(self.processed, end)):
            return end
        if self.image_key(images[0]) not in encoded:
            return max(self.processed, images[0].start)
        if len(images) > 1:
            return images[1].start
        return max(end, images[0].end) if self._whole_images else end

    def step(self, end: int, width: int, target: CacheState, draft: CacheState | None) -> Step:
        """Describes a round's work on the tokens below `end` to the ranks."""
        request = self.request
        start = min(target.length, (draft or target).length)
        samples = end == len(self.tokens)
        looks_up = self._looks_up and width > 0
        if looks_up:
            self._history += _as_text(self.tokens[len(self._history) - self._predicted :])
        image = next(iter(self._images_in(target.length, end)), None)
        if shift := self._rope_shifts[self._images_before(target.length)]:
            target = replace(target, rope_shift=shift)
        return Step(
            tokens=tuple(self.tokens[start:end]),
            end=end,
            target=target,
            draft=draft,
            samples=samples,
            width=width,
            sampling=request.sampling,
            trace=request.trace,
            history=self._history if looks_up else "",
            predicted=self._predicted if looks_up else 0,
            stop_ids=self.output.stop_ids,
            draftable=request.max_tokens - self.output.tokens - 1 if self._width else 0,
            stops_from=len(request.prompt_ids) + request.min_tokens if request.min_tokens else 0,
            forced=self.output.budget.forced,
            pause_ids=self.output.budget.pause_ids,
            prompt_length=len(request.prompt_ids),
            seen=self.tokens.tobytes() if samples and request.sampling.penalizes else b"",
            grammar=self.grammar_key,
            logprobs=request.logprobs,
            scoring=self._scoring(end),
            image=replace(image, pixels=b"") if image else None,
            image_key=self.image_key(image) if image else b"",
        )

    def _images_before(self, position: int) -> int:
        return bisect_right(self.request.images, position, key=attrgetter("end"))

    def _images_in(self, start: int, end: int) -> tuple[Image, ...]:
        images = self.request.images
        begun = bisect_right(images, end - 1, key=attrgetter("start"))
        return images[self._images_before(start) : begun]

    def _scoring(self, end: int) -> Scoring | None:
        if (top := self.request.prompt_logprobs) is None:
            return None
        start = len(self.output.prompt_logprobs) + 1
        tokens = self.request.prompt_ids[start : end + 1]
        return Scoring(start, tokens, top) if tokens else None


def prediction_text(request: EngineRequest) -> str:
    """What stands before the committed tokens in `Step.history`."""
    if not request.prediction:
        return ""
    return _as_text(request.prompt_ids[-LEAD_IN_TOKENS:] + request.prediction) + END_OF_PREDICTION


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))
