"""The grammar of a reply made of addressed messages. `formats/messages.py` reads what it allows."""

from collections.abc import Sequence

from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.formats.syntax import (
    MESSAGE_BODY,
    MESSAGE_END,
    MESSAGE_MARKERS,
    MESSAGE_START,
    RECIPIENT,
    SENDER,
    TO_SELF,
    TO_USER,
)
from truedraft_cluster.frontdoor.formats.tools import Calls
from truedraft_cluster.frontdoor.grammars.rules import ANY_TEXT, Rules, literal


class Messages:
    def __init__(self, rules: Rules) -> None:
        if missing := [marker for marker in MESSAGE_MARKERS if rules.if_spelled(marker)]:
            raise InvalidRequestError(
                "a constraint, or a forced or strict tool call, needs the tokens of the muse "
                f"reasoning format, and this model has no {missing[0]}"
            )
        self._rules = rules
        self._next = f"{rules.marker(MESSAGE_END)} {rules.marker(MESSAGE_START)} {literal(SENDER)}"

    def after_reasoning(self, rest: str) -> str:
        return f"({self._to(TO_SELF, ANY_TEXT)} {self._next})* {rest}"

    def answer(self, body: str) -> str:
        return self._to(TO_USER, body)

    def calls(self, calls: Calls, blocks: Sequence[str]) -> str:
        """`blocks` has a call to each tool."""
        each = (self._to(tool.name, block) for tool, block in zip(calls.tools, blocks, strict=True))
        call = self._rules.add("call", " | ".join(each))
        return f"{call} ({self._next} {call})*" if calls.parallel else call

    def text_and_calls(self, calls: Calls, rule: str) -> str:
        text = ANY_TEXT
        for start in self._rules.if_spelled(calls.syntax.start):
            text = self._rules.add("TEXT", f"{text} & ~({ANY_TEXT} {start} {ANY_TEXT})")
        return f"({self.answer(text)} ({self._next} {rule})? | {rule})"

    def _to(self, recipient: str, body: str) -> str:
        return f"{literal(f' {RECIPIENT}{recipient}')} {self._rules.marker(MESSAGE_BODY)} {body}"
