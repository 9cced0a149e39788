"""A request in progress."""

from array import array

from truedraft_cluster.coordinator.drafting import Drafting
from truedraft_cluster.coordinator.holdings import Holdings
from truedraft_cluster.coordinator.output import Output
from truedraft_cluster.coordinator.pacing import Pace
from truedraft_cluster.coordinator.prefix import Prefix
from truedraft_cluster.messages import Request
from truedraft_workers.plan import Scoring, Step


class Sequence:
    """Its tokens and output outlive a preemption. Its pages do only if the cache keeps them."""

    def __init__(
        self,
        request: Request,
        holdings: Holdings,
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
