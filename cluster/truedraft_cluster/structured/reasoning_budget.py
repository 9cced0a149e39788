"""Closes a reply's reasoning once it has used up its budget of tokens.

What is forced depends only on the tokens so far, and no round runs past a place where forcing could
begin. So the answer is the same at every width, and after a preemption or a resume.
"""

from collections.abc import Sequence
from dataclasses import replace

from truedraft_cluster.protocol.engine import Reasoning, ReasoningBudget, ReasoningSyntax
from truedraft_cluster.structured.reasoning_parser import splitter_for
from truedraft_cluster.structured.syntax import MarkerFinder

_GRACE_TOKENS = 3
"""As many as an unfinished character can still need."""
_NO_IDS: frozenset[int] = frozenset()


class BudgetTracker:
    """Follows one reply. It reads no tokens of the answer, and none at all without a budget."""

    def __init__(self, budget: ReasoningBudget | None, syntax: ReasoningSyntax | None) -> None:
        self._is_reading = False
        self._closings: Sequence[tuple[int, ...]] = ()
        """What is left of each, once the budget has run out."""
        self._reopening_ids = budget.reopening_ids if budget else _NO_IDS
        if budget and syntax:
            self._budget, self._syntax, self._left = budget, syntax, budget.tokens
            if syntax.start == "open" or not (syntax.start == "none" or syntax.continues):
                self._start_reading(syntax)

    @property
    def forced(self) -> frozenset[int]:
        """The next token must be one of these, if there are any."""
        return frozenset(rest[0] for rest in self._closings) if self._closings else _NO_IDS

    @property
    def pause_ids(self) -> frozenset[int]:
        return _NO_IDS if self._is_reading else self._reopening_ids

    def narrowed(self, width: int) -> int:
        """The most drafts with which a round cannot pass the budget."""
        return max(0, min(width, self._left - 1)) if self._is_reading else width

    def watches(self, token: int) -> bool:
        return self._is_reading or token in self._reopening_ids

    def push(self, token: int, text: str, within_character: bool) -> None:
        """Takes each token that it `watches`, with its text."""
        if not self._is_reading:
            start: Reasoning = "messages" if self._syntax.start == "messages" else "open"
            self._start_reading(replace(self._syntax, start=start, continues=False))
            return
        self._left -= self._splitter.is_open
        answers = [self._splitter.feed(part)[1] for part in self._finder.feed(token, text)]
        # A grammar that allows none of the forced tokens has the last word.
        self._closings = [rest[1:] for rest in self._closings if rest[0] == token and rest[1:]]
        if self._splitter.is_open:
            if not (within_character and self._left > -_GRACE_TOKENS):
                self._close_if_spent()
        elif any(answers) and not self._closings:
            self._is_reading = False

    def _start_reading(self, syntax: ReasoningSyntax) -> None:
        self._is_reading = True
        self._finder = MarkerFinder(syntax.spelled_markers, syntax.marker_tokens)
        self._splitter = splitter_for(syntax)
        if self._splitter.is_open:
            self._close_if_spent()

    def _close_if_spent(self) -> None:
        if self._left <= 0 and not self._closings:
            self._closings = self._budget.closings
