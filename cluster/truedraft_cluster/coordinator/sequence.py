"""A request in progress."""

import hashlib

from truedraft_cluster.coordinator.acceptance import Acceptance
from truedraft_cluster.coordinator.detokenizer import Detokenizer
from truedraft_cluster.coordinator.pages import PagePool, PageTable
from truedraft_cluster.messages import Request
from truedraft_workers.plan import Step


class Sequence:
    """Its tokens and output outlive a preemption. Its pages do not."""

    def __init__(
        self,
        request: Request,
        pools: dict[str, PagePool],
        detokenizer: Detokenizer,
        arrived_at: float,
        stop_ids: frozenset[int],
        looks_up: bool,
    ) -> None:
        self.request = request
        self.tokens = list(request.prompt_ids)
        self.stop_ids = stop_ids
        self._looks_up = looks_up
        self._history = ""
        self.tables = {kind: PageTable(pool) for kind, pool in pools.items()}
        self.prefilled = False
        """Whether the target has processed every token but the newest, and chose that one."""
        self.ended = False

        self.detokenizer = detokenizer
        self.acceptance = Acceptance()
        self.logits_hash = hashlib.sha256()

        self.arrived_at = arrived_at
        self.admitted_at: float | None = None
        self.first_token_at = self.last_token_at = arrived_at

    @property
    def completion_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt_ids)

    @property
    def remaining_tokens(self) -> int:
        return self.request.max_tokens - self.completion_tokens

    @property
    def peak_positions(self) -> int:
        """The most positions that it can ever cache. The last token is never processed."""
        return len(self.request.prompt_ids) + self.request.max_tokens - 1

    @property
    def may_grow(self) -> bool:
        return any(table.capacity_tokens < self.peak_positions for table in self.tables.values())

    @property
    def reachable_positions(self) -> int:
        """How many positions it could cover without taking a page from another sequence."""
        return min(table.reachable_tokens for table in self.tables.values())

    def cover(self, positions: int) -> None:
        for table in self.tables.values():
            table.resize(positions)

    def release(self) -> None:
        self.cover(0)
        self.prefilled = False

    def keep(self, target_length: int, draft_length: int) -> None:
        """Takes the valid lengths after a round, and gives back the pages of rejected drafts."""
        lengths = {"target": target_length, "draft": draft_length}
        for kind, table in self.tables.items():
            table.length = lengths[kind]
            table.resize(min(table.capacity_tokens, len(self.tokens)))

    def step(self, end: int, width: int) -> Step:
        start = min(table.length for table in self.tables.values())
        draft = self.tables.get("draft")
        looks_up = self._looks_up and width > 0
        if looks_up:
            self._history += "".join(map(chr, self.tokens[len(self._history) :]))
        return Step(
            tokens=tuple(self.tokens[start:end]),
            end=end,
            target=self.tables["target"].state(),
            draft=draft.state() if draft else None,
            samples=end == len(self.tokens),
            width=width,
            sampling=self.request.sampling,
            trace=self.request.trace,
            history=self._history if looks_up else "",
            stop_ids=self.stop_ids,
            guessable=self.remaining_tokens - 1,
        )
