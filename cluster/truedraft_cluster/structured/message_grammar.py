"""Writes the rules for a reply of addressed messages, which `MessageSplitter` reads."""

from collections.abc import Sequence

from truedraft_cluster.structured.syntax import (
    ANALYSIS,
    CHANNEL,
    COMMENTARY,
    CONTENT_TYPE,
    FINAL,
    FUNCTIONS,
    HARMONY,
    HARMONY_MESSAGES,
    MESSAGE_BODY,
    MESSAGE_START,
    MUSE,
    RECIPIENT,
    SENDER,
    TO_SELF,
    TO_USER,
    Messages,
    Syntax,
)
from truedraft_cluster.structured.tag_grammar import ANY_TEXT, Rules, literal
from truedraft_cluster.structured.tools import Calls


def message_rules(rules: Rules, style: Messages) -> "MessageRules":
    return (_HarmonyRules if style == HARMONY_MESSAGES else MessageRules)(rules, style)


class MessageRules:
    """Muse's, whose headers have only a recipient."""

    def __init__(self, rules: Rules, style: Messages) -> None:
        rules.need_tokens(style.markers)
        self._rules = rules
        self._body = rules.marker(MESSAGE_BODY)
        self._next = f"{rules.marker(style.end)} {rules.marker(MESSAGE_START)} {literal(SENDER)}"

    def addresses(self, syntax: Syntax) -> bool:
        return syntax == MUSE

    def after_reasoning(self, rest: str) -> str:
        return f"({_to(TO_SELF)} {self._body} {ANY_TEXT} {self._next})* {rest}"

    def answer(self, body: str) -> str:
        return f"{_to(TO_USER)} {self._body} {body}"

    def calls(self, calls: Calls, bodies: Sequence[str]) -> str:
        """`bodies` has a call to each tool."""
        pairs = zip(calls.tools, bodies, strict=True)
        each = (f"{_to(tool.name)} {self._body} {body}" for tool, body in pairs)
        call = self._rules.add("call", " | ".join(each))
        return f"{call} ({self._next} {call})*" if calls.parallel else call

    def text_and_calls(self, calls: Calls, rule: str) -> str:
        return f"({self.answer(self._free_text(calls))} ({self._next} {rule})? | {rule})"

    def rest_and_calls(self, calls: Calls, rule: str) -> str:
        """The same, from within the answer's message."""
        return f"{self._free_text(calls)} ({self._next} {rule}){'' if calls.required else '?'}"

    def _free_text(self, calls: Calls) -> str:
        text = ANY_TEXT
        for start in self._rules.if_spelled(calls.syntax.start):
            text = self._rules.add("TEXT", f"{text} & ~({ANY_TEXT} {start} {ANY_TEXT})")
        return text


class _HarmonyRules(MessageRules):
    """The model ends its reply with its first call."""

    def __init__(self, rules: Rules, style: Messages) -> None:
        super().__init__(rules, style)
        content_type = f'(" "? {rules.marker(CONTENT_TYPE)} "json" | " json")?'
        self._typed_body = rules.add("typed_body", f"{content_type} {self._body}")

    def addresses(self, syntax: Syntax) -> bool:
        return syntax == HARMONY

    def after_reasoning(self, rest: str) -> str:
        return f"({self._text(ANALYSIS)})* {rest}"

    def answer(self, body: str) -> str:
        return f"{self._channel(FINAL)} {self._typed_body} {body}"

    def calls(self, calls: Calls, bodies: Sequence[str]) -> str:
        channels = f"{self._channel(COMMENTARY)} | {self._channel(ANALYSIS)}"
        channel = self._rules.add("channel", channels)
        each = []
        for tool, body in zip(calls.tools, bodies, strict=True):
            to = _to(FUNCTIONS + tool.name)
            each.append(f"({to} {channel} | {channel} {to}) {self._typed_body} {body}")
        return self._rules.add("call", " | ".join(each))

    def text_and_calls(self, calls: Calls, rule: str) -> str:
        preamble = f"{self._text(COMMENTARY)} {self.after_reasoning('')}"
        return f"({preamble})* ({self.answer(ANY_TEXT)} | {rule})"

    def _free_text(self, calls: Calls) -> str:
        return ANY_TEXT

    def _channel(self, name: str) -> str:
        return f"{self._rules.marker(CHANNEL)} {literal(name)}"

    def _text(self, channel: str) -> str:
        return f"{self._channel(channel)} {self._body} {ANY_TEXT} {self._next}"


def _to(recipient: str) -> str:
    return literal(f" {RECIPIENT}{recipient}")
